"""What has to survive an upgrade: the identity of a run, and the formats that runs are stored in.

A run's identity is the settings that its results depend on, and digests of its inputs. A setting
that the first release did not have counts only when it is off its default. So adding one changes
no id, provided that its default does what was done before.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import MISSING, asdict, fields, is_dataclass
from typing import Any

import numpy as np

from bdlrun.settings import Config, ProblemSettings
from bdlrun.settings.checks import flatten
from bdlrun.support.large_arrays import row_blocks

Identity = dict[str, Any]

# Raise this, and add an upgrade and a test fixture, with any change to what a run stores.
FORMAT_VERSION = 2

# The settings that always count, by the class that declares them. Never add to this table.
_FIRST_KEYS = {
    "Config": "dataset model method prior likelihood seed evaluation posterior",
    "DatasetSettings": "kind seed train_size validation augment",
    "UciSettings": "name split fold",
    "ArraysSettings": "test_share task standardize",
    "TableSettings": "target ignore categories numbers missing split gap_column sheet test_sheet "
    "decimal max_categories",
    "ModelSettings": "kind",
    "MlpSettings": "hidden activation",
    "CustomModelSettings": "factory options",
    "PriorSettings": "variance",
    "LikelihoodSettings": "noise_std",
    "EvaluationSettings": "ece_bins confident_share confidence_level interval chain_lengths",
    "PosteriorSettings": "max_bytes",
    "MethodSettings": "kind",
    "AdamSettings": "lr final_lr beta1 beta2",
    "MinibatchSettings": "batch_size optimizer group_size compile",
    "MapSettings": "epochs holdout",
    "DeepEnsembleSettings": "budget",
    "AeSettings": "perturb_targets",
    "SaeSettings": "chains short_epochs short_optimizer step_std",
    "SghmcSettings": "budget chains map_epochs burn_in cycle_epochs lr friction damping "
    "temperature",
    "HmcSettings": "iterations warmup chains leapfrog_steps jitter step_size target_acceptance "
    "adapt_mass",
    "GibbsSettings": "sweeps burn_in thin chains batch_size stratify scale_likelihood blocking "
    "block_size proposal_variance adapt adapt_per target_acceptance start map_epochs "
    "keep_rejected engine",
    "CustomMethodSettings": "module steps burn_in chains is_mcmc options",
}
# They say where and how a run is made, or name an input whose digest counts instead.
_NEVER_COUNTED = {
    *("dataset.path", "dataset.test_path", "reference", "reference_hmc", "ood", "continue_from"),
    *("dataset.layout", "model.weights", "reference_checked", "shifts"),
    *("report", "device", "spread_gpus", "threads", "checkpoint_seconds", "restart"),
    *("data_dir", "output_dir", "run_dir"),
}
_PROBLEM_KEYS = {
    "data",
    "model_code",
    "model_digest",
    "prior_digest",
    "likelihood_digest",
    *(each.name for each in fields(ProblemSettings)),
}


def settings_identity(config: Config, with_defaults: bool = False) -> Identity:
    """`with_defaults` gives all the settings that results depend on, for people to read."""
    return {key: _canonical(value) for key, value in _counted(config, "", with_defaults)}


def problem_part(identity: Identity) -> Identity:
    return {key: value for key, value in identity.items() if key.split(".")[0] in _PROBLEM_KEYS}


def digest(identity: Identity) -> str:
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:12]


def array_digest(values: np.ndarray) -> str:
    hasher = hashlib.sha256()
    for rows in row_blocks(len(values)):
        hasher.update(np.ascontiguousarray(values[rows]).data)
    return hasher.hexdigest()


def rows_digest(rows: Any) -> str:
    """Of a `Split` with targets."""
    return hashlib.sha256(
        (array_digest(rows.inputs) + array_digest(rows.targets)).encode()
    ).hexdigest()


def differences(theirs: Identity, ours: Identity) -> list[str]:
    """A line for each key that differs."""
    keys = [key for key in theirs | ours if theirs.get(key) != ours.get(key)]
    lines = [f"{key}: {_brief(theirs, key)} there, {_brief(ours, key)} here" for key in keys]
    others = [line for line in lines if not line.startswith(("model_code", "model_digest"))]
    return others + ["the network: its code or its weights differ"] * (others != lines)


def _brief(identity: Identity, key: str) -> str:
    text = json.dumps(identity[key]) if key in identity else "not set"
    return text if len(text) <= 40 else text[:37] + "..."


def _counted(settings: Any, prefix: str, with_defaults: bool) -> Iterator[tuple[str, Any]]:
    classes = [cls for cls in type(settings).__mro__ if is_dataclass(cls)]
    first = " ".join(_FIRST_KEYS.get(cls.__name__, "") for cls in classes).split()
    # A base's default stands, so that a subclass which changes it is told apart.
    declared = {each.name: each for cls in classes for each in fields(cls)}
    for name, value in asdict(settings).items():
        key, field, usual = prefix + name, declared[name], {}
        if key in _NEVER_COUNTED:
            continue
        if name in first and is_dataclass(getattr(settings, name)):
            yield from _counted(getattr(settings, name), f"{key}.", with_defaults)
            continue
        if name not in first and not with_defaults:
            default: Any = (
                field.default if field.default_factory is MISSING else field.default_factory()
            )
            usual = dict(
                flatten({key: asdict(default) if is_dataclass(type(default)) else default})
            )
        yield from ((k, v) for k, v in flatten({key: value}) if v != usual.get(k, MISSING))


def _canonical(value: Any) -> Any:
    """So that 10 and 10.0, or a tuple and a list, are the same setting."""
    if isinstance(value, list | tuple):
        return [_canonical(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


# Format 1 stored remarks as bare sentences. How each began, with its source and code.
_SENTENCES_OF_FORMAT_1 = {
    r"No reference:": ("reference", "no_reference"),
    r"No score for chain lengths": ("run", "chain_lengths"),
    r"All [\d,]+ draws count in the metrics": ("run", "thinned"),
    r"The reference is too poor": ("run", "poor_reference"),
    r"The chains are too short": ("run", "no_rhat"),
    r"The (chains|parts of the chain) disagree": ("run", "high_rhat"),
    r"The draws are worth only": ("run", "low_ess"),
    r"This is a pool of runs": ("method", "pool"),
    r"Each sweep used": ("method", "target"),
    r"At temperature": ("method", "tempered"),
    r"A chain's anchors span": ("method", "anchor_span"),
    r"\d+ of \d+ HMC trajectories": ("method", "divergences"),
    r"HMC chain": ("method", "stuck_chains"),
    r"method\.keep_rejected=true": ("method", "invalid_sampler"),
    r"[\d,]+ proposals were not finite": ("method", "non_finite_proposals"),
    r"\d+ of \d+ blocks": ("method", "stuck_blocks"),
    r"\d+% of the proposals": ("method", "timid_proposals"),
}


def upgraded_record(record: dict[str, Any]) -> dict[str, Any]:
    """The content of a `run.json` of any version, as today's. The file is left as it is."""
    if record["format_version"] == 1 and record["status"] == "finished":
        record["remarks"] = []
        for level in ("note", "warning"):
            for text in record[f"{level}s"]:
                known = (v for start, v in _SENTENCES_OF_FORMAT_1.items() if re.match(start, text))
                source, code = next(known, ("data", "description"))
                if text in record.get("reference_notes", ()):
                    source, code = "reference", "caveat"
                record["remarks"].append(
                    {"level": level, "source": source, "code": code, "text": text}
                )
    return record


def upgraded_checkpoint(state: dict[str, Any], version: int) -> dict[str, Any]:
    if version == 1 and state["method"]:
        for part in (state["method"], *state["method"].values()):
            if isinstance(part, dict) and "best_objective" in part and "link" in part:
                part["index"] = part.pop("link")
    return state
