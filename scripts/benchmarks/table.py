"""How long `bdlrun table` takes over many run folders, from a cold start to the last file."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import seconds_of, show, show_hardware

from bdlrun.cli.composition import compose_config
from bdlrun.experiment import run

_SEEDS = 10


def fill(folder: Path, count: int) -> None:
    """Copies of one real run, relabelled as ten seeds each of different chain lengths."""
    overrides = ["dataset=noisy_xor", "dataset.train_size=50", "method=gibbs", "method.sweeps=40"]
    overrides += ["reference=hmc", "reference_hmc.iterations=20", "report.enabled=false"]
    real = run(compose_config([*overrides, f"data_dir={folder}", f"output_dir={folder / 'real'}"]))
    for number in range(count):
        copy = shutil.copytree(real.folder, folder / "runs" / str(number))
        length, seed = divmod(number, _SEEDS)
        identity = real.record["identity"] | {"seed": seed, "method.sweeps": 40 + length}
        (copy / "run.json").write_text(json.dumps(real.record | {"identity": identity}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    count = parser.parse_args().runs
    show_hardware()
    with tempfile.TemporaryDirectory() as name:
        fill(folder := Path(name), count)

        def table(*options: str) -> None:
            command = [sys.executable, "-m", "bdlrun", "table", str(folder / "runs"), *options]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

        times = seconds_of(table, lambda: table("--out", str(folder / "out")), rounds=3)
    outputs = ("terminal", "terminal, files and plot")
    rows = [{"output": o, "seconds": seconds} for o, seconds in zip(outputs, times, strict=True)]
    show(f"bdlrun table over {count:,} runs", rows)


if __name__ == "__main__":
    main()
