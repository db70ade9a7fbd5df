"""The record of a run, which is the content of its `run.json`."""

import platform
from collections.abc import Iterable
from dataclasses import asdict
from datetime import UTC, datetime
from importlib import import_module
from typing import Any

import torch

from bdlrun.backends import processes
from bdlrun.core.remarks import Remark
from bdlrun.data import Dataset
from bdlrun.problem import Problem
from bdlrun.runs.formats import FORMAT_VERSION
from bdlrun.runs.identity import Identity, array_digest, digest, problem_part, unusual_keys
from bdlrun.settings.conf_folder import method_class
from bdlrun.version import __version__


def new_record(problem: Problem, dataset: Dataset, identity: Identity) -> dict[str, Any]:
    """Returns what is known of a run before it begins."""
    return {
        "format_version": FORMAT_VERSION,
        "status": "running",
        "id": digest(identity),
        "problem_id": digest(problem_part(identity)),
        "identity": identity,
        # Tables are made without torch, so they cannot ask the method's class for its defaults.
        "unusual_keys": unusual_keys(identity),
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
    """Says where and how this process works on the run."""
    # The versions come from the modules, since Triton's distribution often has another name.
    libraries = ["torch", "numpy", "numba"]
    if execution.startswith("triton"):
        libraries.append("triton")
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    versions = {name: str(import_module(name).__version__) for name in libraries}
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "device": str(device),
        "hardware": hardware,
        "threads": torch.get_num_threads(),
        "processes": processes.count(),
        "execution": execution,
        "versions": {"bdlrun": __version__, "python": platform.python_version()} | versions,
    }


def version_warnings(kind: str, versions: Iterable[int]) -> list[Remark]:
    """Warns if any of these versions of the method, which made a run's draws, is out of date."""
    today = method_class(kind).version
    if (oldest := min(versions)) >= today:
        return []
    text = (
        f"Some or all of these draws are from version {oldest} of method={kind}, whose results "
        f"differ from those of today's version {today}. Run afresh before you publish them."
    )
    return [Remark("earlier_version", text)]
