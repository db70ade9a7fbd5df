"""Whole commands in which the method is cheap, and the test rows or the classes are many."""

import subprocess
import sys
import tempfile
import time

import numpy as np
from harness import show, show_hardware

from bdlrun.runs.result import Result


def timed(name: str, arrays: dict[str, np.ndarray], *overrides: str) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as folder:
        np.savez(f"{folder}/rows.npz", **arrays)
        keys = ["dataset=arrays", f"dataset.path={folder}/rows.npz", "reference=none", "device=cpu"]
        keys += ["prior.variance=0.2", "likelihood.noise_std=null"]
        command = [sys.executable, "-m", "bdlrun", *keys, *overrides, f"run_dir={folder}/run"]
        started = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        seconds, metrics = time.perf_counter() - started, Result.load(f"{folder}/run").metrics
    return {
        "case": name,
        "draws": metrics["draws"],
        "nll": metrics["nll"],
        "seconds of the method": metrics["seconds"],
        "seconds in all": seconds,
    }


def regression(test_rows: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((500 + test_rows, 10), np.float32)
    y = np.sin(x[:, 0]) + 0.1 * rng.standard_normal(len(x))
    return {"x_train": x[:500], "y_train": y[:500], "x_test": x[500:], "y_test": y[500:]}


def classification(classes: int, rows: int = 2000) -> dict[str, np.ndarray]:
    rng, y = np.random.default_rng(0), np.arange(rows) % classes
    return {"x": rng.standard_normal((classes, 32))[y] + rng.standard_normal((rows, 32)), "y": y}


if __name__ == "__main__":
    show_hardware()
    rows = [
        timed("50,000 test rows, sae", regression(50_000), "method=sae"),
        timed("50,000 test rows, mclmc", regression(50_000), "method=mclmc"),
        timed(
            "200 classes, laplace",
            classification(200),
            "method=laplace",
            "dataset.task=classification",
        ),
    ]
    show("From the start of the command to its report", rows)
