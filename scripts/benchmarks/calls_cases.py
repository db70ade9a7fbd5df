"""The calls that `calls.py` measures, and the inputs that it makes up for them."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from bdlrun.settings.conf_folder import choices

# A newcomer makes these calls first. They are measured if no case is named.
FIRST_CALLS = ("default", "own-reference", "readme", "table-medium")
# These are the rows and the columns of the inputs of each size.
_SHAPES = {"small": (200, 5), "medium": (1_000, 20), "large": (20_000, 20)}
_PICTURES = {"small": 100, "large": 2_000}
_TABLE = ("dataset=table", "dataset.path=rows.csv", "dataset.target=y")
_ARRAYS = ("dataset=arrays", "dataset.path=rows.npz")
# With the prior and the noise given, no model is chosen, and the time is the method's own.
_GIVEN_MODEL = ("prior.variance=0.2", "likelihood.noise_std=shared", "reference=none")
# A table for each kind of target has it in `y`, and what else is known of a row in `fact`.
_LIKELIHOOD_KEYS = {
    "mixture": "likelihood=mixture",
    "censored": "dataset.event=fact",
    "noise": "dataset.noise=fact",
    "exposure": "dataset.exposure=fact",
}

_READ_ROWS = """
import numpy as np
table = np.loadtxt("rows.csv", delimiter=",", skiprows=1, dtype=np.float32)
y, x = table[:, 0], table[:, 1:]
"""
_SAMPLE = """
import bdlrun, torch
from torch import nn
torch.manual_seed(0)
network = nn.Sequential(nn.Linear(x.shape[1], 50), nn.Tanh(), nn.Linear(50, 1))
bdlrun.sample(network, (x, y)).predictive(torch.from_numpy(x)).stddev
"""
_ESTIMATOR = """
from bdlrun.sklearn import {name}
{name}(random_state=0).fit(x, y).predict(x)
"""
_PIXELS = """
import bdlrun, torch
from torch import nn
torch.manual_seed(0)
pictures = torch.randn({pictures}, 1, 12, 12)
classes = (nn.functional.avg_pool2d(pictures, 3, 1, 1)[:, 0] > 0).long()
network = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.GELU(), nn.Conv2d(8, 2, 1))
bdlrun.sample(network, (pictures, classes)).predictive(pictures).probs
"""


@dataclass(frozen=True)
class Case:
    """A call, as the arguments of `python`, in a folder that holds its input."""

    call: tuple[str, ...]
    write_input: Callable[[Path], None] = lambda folder: None
    # This call is made before, and is not measured.
    earlier_call: tuple[str, ...] = ()

    @property
    def makes_a_run(self) -> bool:
        return "run_dir=run" in self.call


def _run(*overrides: str) -> tuple[str, ...]:
    return "-m", "bdlrun", *overrides, "run_dir=run"


def _signal(inputs: np.ndarray) -> np.ndarray:
    return np.sin(2 * inputs[:, 0]) + inputs[:, 1] * inputs[:, 2] / 2 + inputs[:, 3] / 2


def _write_table(size: str, kind: str, folder: Path, name: str = "rows.csv") -> None:
    rng = np.random.default_rng(0)
    inputs = rng.standard_normal(_SHAPES[size])
    signal, noise = _signal(inputs), rng.standard_normal(len(inputs))
    scales, follow_up = rng.uniform(0.1, 1, len(inputs)), rng.exponential(3, len(inputs))
    lifetimes = np.exp(signal / 2 + 0.3 * noise)
    columns = {
        "quantity": [signal + 0.3 * noise],
        "classes": [np.digitize(signal + 0.3 * noise, [-0.5, 0.5])],
        "mixture": [signal + rng.choice([-1, 1], len(inputs)) + 0.2 * noise],
        "censored": [np.minimum(lifetimes, follow_up), lifetimes < follow_up],
        "noise": [signal + scales * noise, scales],
        "exposure": [rng.poisson(10 * scales * np.exp(signal / 2)), 10 * scales],
    }[kind]
    names = [*("y", "fact")[: len(columns)], *(f"x{number}" for number in range(inputs.shape[1]))]
    table = np.column_stack([*columns, inputs])
    np.savetxt(folder / name, table, "%.5g", ",", header=",".join(names), comments="")


def _write_old_and_new_rows(size: str, folder: Path) -> None:
    _write_table("medium", "quantity", folder)
    _write_table(size, "quantity", folder, "new.csv")


def _write_many_test_rows(test_rows: int, folder: Path) -> None:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((500 + test_rows, 10), np.float32)
    y = _signal(x) + 0.1 * rng.standard_normal(len(x))
    np.savez(folder / "rows.npz", x_train=x[:500], y_train=y[:500], x_test=x[500:], y_test=y[500:])


def _write_many_classes(folder: Path) -> None:
    rng, y = np.random.default_rng(0), np.arange(2000) % 200
    x = rng.standard_normal((200, 32))[y] + rng.standard_normal((len(y), 32))
    np.savez(folder / "rows.npz", x=x, y=y)


def _readme_example() -> str:
    """Gives the README's first block of Python, with a seed so that each call has the same rows."""
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    example = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)[0]
    return f"import torch\ntorch.manual_seed(0)\n{example}"


def _cases() -> dict[str, Case]:
    cases = {"default": Case(_run()), "readme": Case(("-c", _readme_example()))}
    # The default job's reference is shipped. This one makes it, as any other problem must.
    cases["own-reference"] = Case(_run("reference=hmc"))
    for size in _SHAPES:
        quantities, classes = (
            partial(_write_table, size, kind) for kind in ("quantity", "classes")
        )
        cases[f"table-{size}"] = Case(_run(*_TABLE), quantities)
        cases[f"classes-{size}"] = Case(_run(*_TABLE, "dataset.task=classification"), classes)
        cases[f"sample-{size}"] = Case(("-c", _READ_ROWS + _SAMPLE), quantities)
        for name, write in (("Regressor", quantities), ("Classifier", classes)):
            script = _READ_ROWS + _ESTIMATOR.format(name=f"Bayesian{name}")
            cases[f"{name.lower()}-{size}"] = Case(("-c", script), write)

    for size in ("small", "large"):
        for method in sorted(set(choices("method")) - {"custom"}):
            call = _run(*_TABLE, *_GIVEN_MODEL, f"method={method}")
            cases[f"method-{method}-{size}"] = Case(call, partial(_write_table, size, "quantity"))
        for kind, key in _LIKELIHOOD_KEYS.items():
            write = partial(_write_table, size, kind)
            cases[f"likelihood-{kind}-{size}"] = Case(_run(*_TABLE, key), write)
        cases[f"likelihood-pixels-{size}"] = Case(("-c", _PIXELS.format(pictures=_PICTURES[size])))

    predict = "-m", "bdlrun", "predict", "run", "new.csv", "--out", "predictions.csv"
    fit = _run(*_TABLE, *_GIVEN_MODEL, "method=mclmc", "report.enabled=false")
    for size in ("medium", "large"):
        cases[f"predict-{size}"] = Case(predict, partial(_write_old_and_new_rows, size), fit)

    # In these the method is cheap, and the time and the memory go to scoring and storing its draws.
    for test_rows in (20_000, 200_000):
        for method in ("sae", "mclmc"):
            call = _run(*_ARRAYS, *_GIVEN_MODEL, f"method={method}")
            write = partial(_write_many_test_rows, test_rows)
            cases[f"scoring-{method}-{test_rows}"] = Case(call, write)
    laplace = "dataset.task=classification", "prior.variance=0.2", "method=laplace"
    cases["scoring-classes"] = Case(_run(*_ARRAYS, *laplace, "reference=none"), _write_many_classes)
    wide_network = "dataset.train_size=100", "model.hidden=[1000,940]", "reference=none"
    short_fits = "method.epochs=2", "method.short_epochs=1", "method.chains=2"
    for members in (100, 1000):
        call = _run(*wide_network, *short_fits, f"method.budget={members + 2}")
        cases[f"members-{members}"] = Case(call)
    return cases


CASES = _cases()
