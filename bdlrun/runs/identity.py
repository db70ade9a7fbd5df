"""A run's identity: all that decides its numbers, under flat keys.

That is every resolved setting, digests of the data and of the user's code, and the method's
version. Its hash is the run's id, which ends the name of its folder.
"""

import hashlib
import json
from dataclasses import asdict, fields
from typing import Any

import numpy as np

from bdlrun.checks import flatten
from bdlrun.core.large_arrays import row_blocks
from bdlrun.core.streams import Stream, for_digest
from bdlrun.settings import Config, ProblemSettings
from bdlrun.settings.conf_folder import method_class

Identity = dict[str, Any]

# Where and how a run is made, and where its files are. They change no number.
CIRCUMSTANCES = (
    *("device", "threads", "checkpoint_seconds", "report", "data_dir"),
    *("dataset.path", "dataset.test_path", "model.weights", "reference", "ood", "shifts"),
    "continue_from",
)
_UNCOUNTED = {
    *CIRCUMSTANCES,
    *("output_dir", "run_dir", "restart", "spread_gpus"),
    # These count through the digests of the data, the network and the reference.
    *("dataset.layout", "dataset.target_scale", "dataset.dates", "dataset.measured"),
    *("dataset.eight_bits", "dataset.verbatim", "model.refresh_state", "evaluation.distances"),
    *("reference_hmc", "reference_checked", "reference_temperature"),
    # This counts through a digest under its own name.
    "learned",
    # These count through the length that they stand in for.
    *("method.usual_budget", "method.usual_epochs"),
}
# What each digest of the user's code is of. Format 1 had `model_code` for `model_digest`.
CODE_DIGESTS = {
    "model_code": "the network",
    "model_digest": "the network",
    "prior_digest": "the prior",
    "prior_values": "the prior",
    "likelihood_digest": "the likelihood",
    "likelihood_values": "the likelihood",
    "method_code": "the method",
}
# Runs before format 3 lack these, so theirs cannot be compared.
LATER_DIGESTS = ("target_classes", "prior_values", "likelihood_values")
_PROBLEM_KEYS = {
    "data",
    "tokenizer",
    *LATER_DIGESTS,
    *(CODE_DIGESTS.keys() - {"method_code"}),
    *(each.name for each in fields(ProblemSettings)),
}


def settings_identity(config: Config) -> Identity:
    return {
        key: _canonical(value)
        for key, value in flatten(asdict(config))
        if not {key, key.partition(".")[0]} & _UNCOUNTED
    }


def unusual_keys(identity: Identity) -> list[str]:
    """The method's settings that are not its general defaults. This imports torch."""
    defaults = dict(flatten(asdict(method_class(identity["method.kind"])()), "method."))
    own = (key for key in identity if key.startswith("method.") and key != "method.name")
    return [key for key in own if identity[key] != defaults.get(key)]


def problem_part(identity: Identity) -> Identity:
    return {key: value for key, value in identity.items() if key.split(".")[0] in _PROBLEM_KEYS}


def digest(identity: Identity) -> str:
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:12]


def array_digest(given: np.ndarray | Stream) -> str:
    hasher, values = hashlib.sha256(), for_digest(given)
    for rows in row_blocks(len(values)):
        hasher.update(np.ascontiguousarray(values[rows]).data)
    return hasher.hexdigest()


def rows_digest(rows: Any) -> str:
    """Of a `Split` with targets."""
    return hashlib.sha256(
        (array_digest(rows.inputs) + array_digest(rows.targets)).encode()
    ).hexdigest()


def differences(theirs: Identity, ours: Identity) -> list[str]:
    """A line for each setting or input that differs."""
    keys = [key for key in theirs | ours if theirs.get(key) != ours.get(key)]
    lines = [
        f"{key}: {_brief(theirs, key)} there, {_brief(ours, key)} here"
        for key in keys
        if key not in CODE_DIGESTS
    ]
    if ("model_code" in theirs) != ("model_code" in ours):
        lines.append("the network: it differs, or the older run stored too little to tell")
        keys = [key for key in keys if not key.startswith("model_")]
    code = dict.fromkeys(CODE_DIGESTS[key] for key in keys if key in CODE_DIGESTS)
    return lines + [f"{name}: its code or its values differ" for name in code]


def _brief(identity: Identity, key: str) -> str:
    text = json.dumps(identity[key]) if key in identity else "not set"
    return text if len(text) <= 40 else text[:37] + "..."


def _canonical(value: Any) -> Any:
    """So that 10 and 10.0, or a tuple and a list, are the same setting."""
    if isinstance(value, list | tuple):
        return [_canonical(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
