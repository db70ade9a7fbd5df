"""Peak memory of whole SAE runs with many members, and with many test rows."""

import os
import subprocess
import sys
import tempfile

import numpy as np
from harness import show

from bdlrun.runs.result import Result

RUN = ("method=sae", "dataset=digits", "dataset.train_size=100", "model.hidden=[1000,940]")
MORE = (
    "reference=none",
    "method.epochs=2",
    "method.short_epochs=1",
    "method.chains=2",
    "device=cpu",
)


def peak_of(*overrides: str) -> tuple[Result, float]:
    """The run, whose folder is gone again, and its peak in megabytes."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "bdlrun", *overrides, f"run_dir={folder}"]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        if status:
            sys.exit("The run failed.")
        return Result.load(folder), usage.ru_maxrss / (
            1e6 if sys.platform == "darwin" else 1e6 / 1024
        )


def many_members(members: int) -> dict[str, float]:
    result, peak = peak_of(*RUN, *MORE, f"method.budget={members + 2}")
    parameters = result.record["parameters"]
    return {"members": result.metrics["draws"], "parameters": parameters, "peak MB": peak}


def many_test_rows(rows: int) -> dict[str, float]:
    """SAE on a regression, with its report."""
    with tempfile.TemporaryDirectory() as folder:
        inputs = np.random.default_rng(0).standard_normal((500 + rows, 10), np.float32)
        parts = {"train": inputs[:500], "test": inputs[500:]}
        arrays = {f"x_{name}": x for name, x in parts.items()}
        np.savez(
            f"{folder}/rows.npz", **arrays, **{f"y_{n}": np.sin(x[:, 0]) for n, x in parts.items()}
        )
        own = ("dataset=arrays", f"dataset.path={folder}/rows.npz", "reference=none", "device=cpu")
        result, peak = peak_of(
            *own, "method=sae", "prior.variance=0.2", "likelihood.noise_std=null"
        )
    return {"test rows": rows, "members": result.metrics["draws"], "peak MB": peak}


if __name__ == "__main__":
    if "--rows-only" not in sys.argv:
        show("Peak resident memory", [many_members(members) for members in (100, 1000)])
    show("With many regression test rows", [many_test_rows(rows) for rows in (20_000, 200_000)])
