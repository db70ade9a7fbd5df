"""A researcher's own methods, as the manual writes them."""

import json
import re
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import bdlrun as api
from bdlrun.errors import UsageError
from bdlrun.methods import MCLMC
from bdlrun.runs.files import read_csv
from bdlrun.runs.result import Result
from tests.problems import LinearRegression, all_draws

DOCS = Path(__file__).parents[2] / "docs"
PROBLEM = ["dataset=noisy_xor", "dataset.train_size=60", "reference=none"]
QUIET = [*PROBLEM, "report.enabled=false"]


@pytest.fixture
def own(bdlrun):
    """Writes the manual's files, and gives their classes by name."""
    classes = {}
    for page in ("own-code.md", "examples.md", "architecture.md"):
        for code in re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL):
            if "bdlrun.methods" in code:
                (path := Path(re.match(r"# file: (\S+)", code)[1])).write_text(code)
                classes |= runpy.run_path(str(path))
    return classes


def test_the_manuals_mala_matches_the_posterior_and_langevin_with_its_step_does_not(own):
    linear, keys = LinearRegression.make(), {"step_size": 0.1, "chains": 32, "burn_in": 50}
    exact, biased = (
        all_draws(own[n](steps=400, **keys).bind(linear.problem, 0))[0]
        for n in ("MALA", "Langevin")
    )
    assert linear.worst_error(exact) < 4 < 6 < linear.worst_error(biased)


def test_a_subclass_of_method_runs_resumes_and_reports(bdlrun, own, monkeypatch):
    code = Path("ascent.py").read_text()
    stop = """
        if state["steps"] == 3 and os.environ.pop("STOP", None):
            raise KeyboardInterrupt"""
    Path("ascent.py").write_text(
        "import os\n" + code.replace("step(self, state):", f"step(self, state):{stop}")
    )
    keys = [
        "method=custom",
        "method.module=ascent.py:Ascent",
        "method.budget=24",
        "checkpoint_seconds=0",
    ]
    monkeypatch.setenv("STOP", "1")
    assert bdlrun(*keys, *PROBLEM, "run_dir=stopped").status == 130
    resumed, unbroken = bdlrun("resume", "stopped", "--trust-code"), bdlrun(*keys, *QUIET)
    assert "Resuming at step 3 of 6" in resumed.err
    np.testing.assert_equal(
        *(Result.load(each.folder).predictions() for each in (resumed, unbroken))
    )
    assert resumed.metrics["passes"] == 24
    assert "Ascent on noisy_xor" in Path("stopped/report.html").read_text()


def test_several_files_are_compared_under_their_own_names(bdlrun, own):
    Path("both.py").write_text(Path("mala.py").read_text() + Path("langevin.py").read_text())
    Path("broken.py").write_text("def init(problem, chains): 1 / 0\nstep = init")
    names = "mala.py,both.py:Langevin,ascent.py,broken.py,mclmc"
    outcome = bdlrun(
        "compare",
        *PROBLEM,
        "--methods",
        names,
        "+method.options.step_size=0.002",
        "--budget",
        "20",
        "--seeds",
        "2",
        "--out",
        "out",
    )
    summary = pd.read_csv("out/summary.csv").set_index("method")
    assert summary.passes.to_dict() == dict.fromkeys(["mala", "Langevin", "ascent", "mclmc"], 20)
    assert {row["method"] for row in read_csv(Path("out/curves.csv"))} == {*summary.index}
    assert "broken: Your init failed" in outcome.out
    steps = pd.read_csv("out/table.csv").set_index("method")["method.options.step_size"]
    assert steps.dropna().to_dict() == {"mala": 0.002, "Langevin": 0.002}
    outcome = bdlrun("method=custom", "method.module=both.py", *QUIET)
    assert (outcome.status, "several methods, MALA, Langevin" in outcome.err) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("method=mala.py method.step_size=1", "+method.options.step_size=VALUE"),
        ("method=mala.py +method.options.stepsize=1", "Its fields are steps,"),
        ("method=mala.py method.burn_in=1000", "lower method.burn_in"),
        ("compare --methods mala.py +method.options.stepsize=1", "None of your methods"),
        ("method=langevin.py prior=custom prior.factory=box.py:box", "outside the prior's bounds"),
    ],
)
def test_a_mistake_is_explained(bdlrun, own, arguments, words):
    Path("box.py").write_text("import torch\ndef box(): return torch.distributions.Uniform(0, 1)")
    outcome = bdlrun(*arguments.split(), *QUIET)
    assert (outcome.status, words in outcome.err) == (2, True), outcome.err


def test_objects_are_compared_at_one_budget_and_told_apart(own):
    methods = [own["MALA"](), own["MALA"](step_size=0.01), own["Langevin"](), MCLMC(), "map"]
    compared = api.compare(*PROBLEM, methods=methods, budget=20, seeds=1)
    assert not compared.failures
    assert sorted(row["method"] for row in compared.summary) == [
        "Langevin",
        "MALA options.step_size=0.001",
        "MALA options.step_size=0.01",
        "map",
        "mclmc",
    ]
    assert sorted(run.metrics["passes"] for run in compared.results) == [18, 20, 20, 20, 20]
    assert 0 < compared.results[1].metrics["acceptance_rate"] <= 1


def test_a_run_of_an_object_is_found_again_and_resumes_only_with_it(own):
    method = own["Langevin"](steps=6)
    assert "__slotnames__" not in vars(type(method))  # which the first run leaves there
    first = api.run(*QUIET, method=method)
    assert api.run(*QUIET, method=own["Langevin"](steps=6)).folder == first.folder
    assert api.run(*QUIET, method=own["Langevin"](steps=6, step_size=0.01)).folder != first.folder
    assert torch.equal(
        api.load(first).theta, api.load(api.run(*QUIET, "restart=true", method=method)).theta
    )
    (first.folder / "run.json").write_text(json.dumps(first.record | {"status": "stopped"}))
    with pytest.raises(UsageError, match="method="):
        api.resume(first.folder)
    assert api.resume(first.folder, method=method).metrics["nll"] == first.metrics["nll"]
    with pytest.raises(UsageError, match="given as an argument too"):
        api.run(*QUIET, "method.steps=3", method=method)
