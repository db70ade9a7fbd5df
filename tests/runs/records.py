"""Finished runs with chosen settings and metrics, written without running anything."""

import json
from dataclasses import asdict

from bdlrun.checks import flatten
from bdlrun.runs.identity import unusual_keys
from bdlrun.runs.result import Result
from bdlrun.settings.schemas import config_from

_GROUPS = ("dataset", "model", "prior", "likelihood", "method", "evaluation", "posterior")


def write_run(folder, metrics, method="sae", seed=0, settings=None, **record):
    """`settings` are dotted keys of the run's identity."""
    config = asdict(config_from({"method": {"kind": method}}))
    identity = dict(flatten({group: config[group] for group in _GROUPS}))
    identity |= {"seed": seed, "data": "d" * 64, "method_version": 1, "reference": "hmc:1"}
    identity |= settings or {}
    values = {
        "format_version": 1,  # whose remarks are bare sentences
        "status": "finished",
        "id": folder.name,
        "problem_id": "0",
        "identity": identity,
        "unusual_keys": unusual_keys(identity),
        "dataset": "digits",
        "parameters": 10,
        "attempts": [{"hardware": "x86_64", "threads": 1}],
        "reference": "our own HMC",
        "notes": [],
        "warnings": [],
    }
    folder.mkdir(parents=True)
    (folder / "run.json").write_text(json.dumps(values | record))
    (folder / "metrics.json").write_text(json.dumps({"draws": 10, "seconds": 2.0} | metrics))
    return Result.load(folder) if "status" not in record else None
