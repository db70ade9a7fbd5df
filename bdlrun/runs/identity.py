"""What makes two runs the same run, and two problems the same problem."""

import hashlib
import json
from dataclasses import asdict
from typing import Any

import numpy as np

from bdlrun.data.dataset import Dataset
from bdlrun.methods import entry_for
from bdlrun.settings import Config
from bdlrun.settings.schemas import flatten

Identity = dict[str, Any]

# The content of a user's files counts, not where they lie.
_PATH_KEYS = ("dataset.path", "dataset.test_path")


def problem_identity(config: Config, dataset: Dataset) -> Identity:
    return _settings(config, "dataset", "model", "prior", "likelihood") | {
        "data": dataset.fingerprint
    }


def run_identity(config: Config, problem: Identity, **others: str | None) -> Identity:
    """`others` are digests of further inputs, such as the reference."""
    own = _settings(config, "method", "seed", "evaluation", "posterior")
    return problem | own | {"method_version": entry_for(config.method).version} | others


def digest(identity: Identity) -> str:
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:12]


def array_digest(values: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(values).data).hexdigest()


def differences(theirs: Identity, ours: Identity) -> list[str]:
    """A line for each key that differs."""
    keys = [key for key in theirs | ours if theirs.get(key) != ours.get(key)]
    return [f"{key}: {_brief(theirs, key)} there, {_brief(ours, key)} here" for key in keys]


def _brief(identity: Identity, key: str) -> str:
    text = json.dumps(identity[key]) if key in identity else "absent"
    return text if len(text) <= 40 else text[:37] + "..."


def _settings(config: Config, *names: str) -> Identity:
    values = asdict(config)
    flat = dict(flatten({name: values[name] for name in names}))
    return {key: _canonical(value) for key, value in flat.items() if key not in _PATH_KEYS}


def _canonical(value: Any) -> Any:
    """So that 10 and 10.0, or a tuple and a list, are the same setting."""
    if isinstance(value, list | tuple):
        return [_canonical(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
