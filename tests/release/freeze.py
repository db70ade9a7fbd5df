"""How tests/fixtures/release-0.1.0 was made. It runs on commit 1deb6dd only, in an empty folder.

Never make the fixtures again: they stand for what users have stored.
"""

import json
import re
import shutil
import signal
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import cases
import numpy as np

import bdlrun
from bdlrun import assembly, experiment
from bdlrun.cli.composition import compose_config
from bdlrun.cli.main import main
from bdlrun.errors import StoppedError
from tests.steps import after_each_step


def write_inputs(checkout):
    rng = np.random.default_rng(0)
    x, pictures = rng.normal(size=(44, 2)), rng.integers(256, size=(44, 4, 4), dtype=np.uint8)
    sets = {
        "classes": (x, (x[:, 0] > 0).astype(int) + (x[:, 1] > 0)),
        "values": (x, 100 + 30 * np.sin(x[:, 0]) + rng.normal(size=44)),
        "pictures": (pictures, (pictures[:, 0, 0] > 128).astype(int)),
    }
    for name, (inputs, y) in sets.items():
        np.savez(name, x_train=inputs[:41], y_train=y[:41], x_test=inputs[41:], y_test=y[41:])
    rows = [
        f"{60 + 9 * a:.1f},{('north', 'south')[int(b > 0)]},{200 + 40 * a + 9 * b:.1f}"
        for a, b in x
    ]
    Path("houses.csv").write_text("\n".join(["area,side,price", *rows, ""]))
    Path("examples").mkdir()
    for page in ("README.md", "docs/own-code.md", "docs/own-data.md", "docs/report.md"):
        for code in re.findall(r"```python\n(.*?)```", (checkout / page).read_text(), re.DOTALL):
            file = re.match(r"# file: (.+)", code)
            Path(file[1] if file else f"examples/{Path(page).stem.lower()}.py").write_text(code)


@contextmanager
def stopped_in(step):
    steps = []

    def counted(_, taken):
        steps.append(taken)
        if len(steps) == step:
            signal.raise_signal(signal.SIGINT)

    with after_each_step(counted), suppress(StoppedError, KeyboardInterrupt):
        yield


def freeze(make, step):
    """With a step to stop in, what the unbroken run gives is kept beside the interrupted one."""
    result = make("output_dir=unbroken") if step else make()
    if step:
        with stopped_in(step):
            make()
    means = result.predictions().get("probs", result.predictions().get("mean"))
    return {"folder": result.folder.name, "metrics": result.metrics, "means": means.tolist()}


def command(overrides):
    return lambda *more: bdlrun.run(*cases.COMMON, *overrides, *more)


def id_of(overrides):
    config = compose_config(overrides)
    subject = assembly.assemble(config)
    reference = experiment.reference_for(config, subject).identity
    return assembly.folder_for(config, subject, reference).path.name


if __name__ == "__main__":
    write_inputs(Path(sys.argv[1]))
    runs = {name: freeze(command(c), step) for name, (c, step) in cases.INTERRUPTED.items()}
    runs |= {name: freeze(command(c), None) for name, c in cases.FINISHED.items()}
    for name, (*_, step) in cases.FITS.items():
        runs[name] = freeze(lambda *more, name=name: cases.fit(name, *more), step)
    members = [f"outputs/{runs[name]['folder']}" for name in ("first_chains", "second_chains")]
    assert main(["pool", *members, "--out", "outputs/pool"]) == 0
    ids = {" ".join(overrides): id_of(overrides) for overrides in cases.PINNED}
    Path("expected.json").write_text(json.dumps({"runs": runs, "ids": ids}, indent=1) + "\n")
    shutil.rmtree("unbroken")
    for path in (*Path().rglob(".lock"), *Path().rglob("run.log")):
        path.unlink()
