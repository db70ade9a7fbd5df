"""The content of `run.json`."""

import platform
from dataclasses import asdict
from datetime import UTC, datetime
from importlib import import_module
from typing import Any

import torch

from bdlrun.backends import processes
from bdlrun.data import Dataset
from bdlrun.problem import Problem
from bdlrun.runs.formats import FORMAT_VERSION
from bdlrun.runs.identity import Identity, array_digest, digest, problem_part, unusual_keys
from bdlrun.version import __version__


def new_record(
    problem: Problem, dataset: Dataset, identity: Identity, hmc_version: int
) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "status": "running",
        "id": digest(identity),
        "problem_id": digest(problem_part(identity)),
        "identity": identity,
        # For tables, which do without torch and so without the method's class.
        "unusual_keys": unusual_keys(identity),
        "hmc_version": hmc_version,
        "dataset": dataset.name,
        "task": dataset.task,
        "target_names": list(dataset.target_names),
        "parameters": problem.size,
        "train_rows": problem.rows,
        "test_rows": len(dataset.test) if dataset.has_test_rows else 0,
        "test_inputs_sha256": array_digest(dataset.test.inputs),
        "source_digest": dataset.source_digest,
        "data_files": [asdict(file) for file in dataset.files],
        "attempts": [],
    }


def describe_attempt(device: torch.device, execution: str) -> dict[str, Any]:
    """Where and how one process worked on the run."""
    # From the modules, since a distribution may have another name, as Triton's often does.
    libraries = ["torch", "numpy", "numba"]
    if execution.startswith("triton"):
        libraries.append("triton")
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "device": str(device),
        "hardware": torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else platform.machine(),
        "threads": torch.get_num_threads(),
        "processes": processes.count(),
        "execution": execution,
        "versions": {"bdlrun": __version__, "python": platform.python_version()}
        | {name: str(import_module(name).__version__) for name in libraries},
    }
