import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import bdlrun as api
from bdlrun.runs.result import Result
from bdlrun.settings.conf_folder import method_class
from tests.networks.given import Applying
from tests.problems import BRIEF, make_problem, random_dataset

ROOT = Path(__file__).parents[1]
SMALL = ("dataset.train_size=30", "reference=none", "report.enabled=false")
MAP = ("method=map", "method.epochs=1", *SMALL)
RECURRENT = """
from pathlib import Path
from torch import nn

Path("imported").touch()

class Reader(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.lstm, self.head = nn.LSTM(8, 4, batch_first=True), nn.Linear(4, outputs)

    def forward(self, images):
        return self.head(self.lstm(images[:, 0])[0][:, -1])
"""


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def write_examples():
    for code in blocks("docs/own-code.md", "python"):
        Path(re.match(r"# file: (\S+)", code)[1]).write_text(code)


def test_the_manuals_model_and_method_learn(bdlrun):
    write_examples()
    commands = blocks("docs/own-code.md", "sh")
    assert len(commands) == 2
    for command in commands:
        assert bdlrun(*shlex.split(command)[1:]).metrics["accuracy"] > 0.9


def test_the_readmes_python_runs(bdlrun):
    names = {}
    for code in blocks("README.md", "python"):
        exec(code, names)
    assert names["predictive"].mean[0] == pytest.approx(np.sin(1), abs=0.1)
    near, far = names["predictive"].stddev
    assert far > 2 * near


@pytest.mark.parametrize("method", BRIEF)
def test_a_model_that_cannot_be_batched_works_with_every_method(bdlrun, method):
    Path("mine.py").write_text(RECURRENT)
    keys = vars(method_class(method)(**BRIEF[method]))
    doubled = {"group_size": 2, "chains": 2, "budget": 2 * keys.get("budget", 0)}
    own = BRIEF[method] | {key: value for key, value in doubled.items() if key in keys}
    short = [f"method.{key}={value}" for key, value in own.items()]
    outcome = bdlrun(
        "model=custom", "model.factory=mine.Reader", f"method={method}", *short, *SMALL
    )
    assert np.isfinite(outcome.metrics["nll"])


def test_a_stored_run_imports_its_code_only_when_told_to(bdlrun):
    Path("mine.py").write_text(RECURRENT)
    own = ("model=custom", "model.factory=mine.py:Reader")
    folder = bdlrun(*own, "method=ae", "method.budget=1", "method.epochs=1", *SMALL).folder
    np.save("rows.npy", np.zeros((2, 1, 8, 8), np.uint8))
    Path("imported").unlink()
    for command in (
        ["predict", folder, "rows.npy"],
        ["score", folder],
        [f"continue_from={folder}", "method.budget=2"],
    ):
        outcome = bdlrun(*command)
        assert (outcome.status, "mine.py:Reader" in outcome.err) == (2, True)
    assert bdlrun("table", folder).status == 0
    assert not Path("imported").exists()
    assert bdlrun("predict", folder, "rows.npy", "--trust-code").status == 0
    assert bdlrun("score", folder, own[1], "reference=none").status == 0


def test_a_custom_method_continues_as_if_unbroken(bdlrun):
    write_examples()
    own = ("method=custom", "method.module=langevin.py", "+method.options.step_size=1e-3", *SMALL)
    whole, half = (bdlrun(*own, "method.chains=2", f"method.steps={n}").folder for n in (10, 5))
    longer = bdlrun(
        f"continue_from={half}", own[1], "method.steps=10", "report.enabled=false"
    ).folder
    np.testing.assert_allclose(
        *(Result.load(f).predictions()["probs"] for f in (whole, longer)), rtol=1e-12
    )
    assert [Result.load(f).metrics["passes"] for f in (whole, longer)] == [20, 20]


@pytest.mark.parametrize(
    ("code", "arguments", "message"),
    [
        ("", "model=custom", "needs model.factory"),
        ("", "model=custom model.factory=mine.py", "names no function"),
        ("", "model=custom model.factory=other.py:f", "does not exist"),
        ("", "model=custom model.factory=no_such_package.f", "No module named"),
        ("", "model=custom model.factory=mine.f", "defines no function 'f'"),
        ("def f(: pass", "model=custom model.factory=mine.f", "SyntaxError"),
        ("def f():\n 1 / 0", "model=custom model.factory=mine.f", "mine.py, line 2: ZeroDivision"),
        ("def f(): return 3", "model=custom model.factory=mine.f", "must be an nn.Module"),
        ("def f(: pass", "method=custom method.module=mine.py", "SyntaxError"),
        ("def init(p, c): pass", "method=custom method.module=mine.py", "no function 'step'"),
        ("init = step = lambda p, s: s", "method=custom method.module=mine.py", "(state, theta)"),
    ],
)
def test_mistakes_in_own_code_are_explained(bdlrun, code, arguments, message):
    Path("mine.py").write_text(code)
    outcome = bdlrun(*arguments.split(), *SMALL)
    assert (outcome.status, message in outcome.err) == (2, True), outcome.err


def test_gibbs_keeps_no_input_that_a_later_stage_overwrites():
    residual = nn.Sequential(Applying(lambda x: x.add_(1)), nn.Linear(4, 3))
    network = make_problem(random_dataset(), nn.Sequential(nn.Linear(5, 4), residual)).network
    assert network.stages == [network.whole]


def test_fit_leaves_the_module_alone_and_tells_modules_apart(bdlrun):
    inputs = torch.linspace(-1, 1, 80).view(40, 2)
    labels, results = (inputs[:, 0] > 0).long(), []
    frozen = nn.Linear(2, 3).requires_grad_(False)
    for function in (torch.sin, torch.sin, torch.cos):
        module = nn.Sequential(frozen, Applying(function), nn.Linear(3, 2))
        before = module[2].weight.clone()
        results.append(api.fit(module, inputs, labels, *MAP[:2], *SMALL[1:], test=(inputs, labels)))
        probs = api.load(results[-1], module=module).predict(inputs.numpy()).probs
        np.testing.assert_allclose(probs, results[-1].predictions()["probs"], rtol=1e-5)
        assert torch.equal(module[2].weight, before)
        assert module[2].weight.requires_grad
    assert results[0].record["parameters"] == 8
    assert results[0].folder == results[1].folder != results[2].folder


def test_run_is_the_command(bdlrun):
    assert api.run(*MAP).folder.absolute() == bdlrun(*MAP).folder


def test_a_run_is_continued_from_python_with_its_own_settings(bdlrun):
    short = bdlrun("method=gibbs", "method.sweeps=8", *SMALL).folder
    longer = api.run(f"continue_from={short}", "method.sweeps=16", "report.enabled=false")
    assert longer.metrics["draws"] == 2 * 14


def test_runs_of_an_own_method_can_be_pooled(bdlrun):
    Path("still.py").write_text(
        "import torch\n"
        "def init(problem, chains): return torch.randn(chains, problem.size)\n"
        "def step(problem, state): return state, state\n"
    )
    own = ("method=custom", "method.module=still.py", "method.steps=3", *SMALL)
    runs = [bdlrun(*own, f"seed={seed}").folder for seed in (0, 1)]
    assert bdlrun("pool", *runs, "--out", "pooled").metrics["draws"] == 6
