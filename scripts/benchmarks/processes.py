"""HMC on 50,000 rows in one process and in two, with one thread each."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import show, show_hardware

KEYS = ["dataset=arrays", "dataset.path=rows.npz", "dataset.train_size=50000", "reference=none"]
KEYS += ["prior.variance=0.2", "likelihood.noise_std=0.5", "threads=1", "device=cpu"]
KEYS += ["method=hmc", "method.leapfrog_steps=20", "report.enabled=false"]
# The width of both hidden layers, and HMC's iterations.
CASES = ((32, 40), (128, 8))


def metrics_of(folder: str, width: int, iterations: int, count: int) -> dict[str, float]:
    run = Path(folder, f"{width}-{count}")
    torchrun = ["torch.distributed.run", "--standalone", f"--nproc-per-node={count}"]
    keys = f"model.hidden=[{width},{width}]", f"method.iterations={iterations}", f"run_dir={run}"
    command = [sys.executable, "-m", *torchrun, "-m", "bdlrun", *KEYS, *keys]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return json.loads((run / "metrics.json").read_text())


def main() -> None:
    show_hardware()
    rng, rows = np.random.default_rng(0), []
    inputs = rng.standard_normal((70_000, 16))
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "rows.npz"), x=inputs, y=rng.normal(np.sin(inputs[:, 0]), 0.3))
        for case in CASES:
            one, two = (metrics_of(folder, *case, count) for count in (1, 2))
            times = {"one process": one["seconds"], "two": two["seconds"]}
            ratio = (one["seconds"] / one["passes"]) / (two["seconds"] / two["passes"])
            rows.append({"width": case[0], **times, "times as fast": ratio})
    show("Seconds", rows)


if __name__ == "__main__":
    main()
