"""HMC on 50,000 rows in one process and in two, with one thread each."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import show, show_hardware

KEYS = ["dataset=arrays", "dataset.path=rows.npz", "dataset.train_size=50000", "reference=none"]
KEYS += ["model.hidden=[32,32]", "prior.variance=0.2", "likelihood.noise_std=0.5", "threads=1"]
KEYS += ["method=hmc", "method.iterations=40", "method.leapfrog_steps=20", "device=cpu"]
KEYS += ["report.enabled=false"]


def main() -> None:
    show_hardware()
    rng, rows = np.random.default_rng(0), []
    inputs = rng.standard_normal((70_000, 16))
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "rows.npz"), x=inputs, y=rng.normal(np.sin(inputs[:, 0]), 0.3))
        for count in (1, 2):
            torchrun = ["torch.distributed.run", "--standalone", f"--nproc-per-node={count}"]
            command = [sys.executable, "-m", *torchrun, "-m", "bdlrun", *KEYS, f"run_dir={count}"]
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
            metrics = json.loads(Path(folder, str(count), "metrics.json").read_text())
            rows.append(
                {"processes": count} | {k: metrics[k] for k in ("seconds", "passes", "nll")}
            )
    show(f"Two are {rows[0]['seconds'] / rows[1]['seconds']:.2f} times as fast", rows)


if __name__ == "__main__":
    main()
