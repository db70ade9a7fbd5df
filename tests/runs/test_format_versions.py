"""Run folders that earlier releases wrote must stay usable. Never regenerate a fixture."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from bdlrun.cli.main import main
from bdlrun.errors import UsageError
from bdlrun.runs.files import read_csv
from bdlrun.runs.formats import FORMAT_VERSION
from bdlrun.runs.posterior import RunPosterior
from bdlrun.runs.result import Result
from tests.runs.tiny import run_in

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(params=[1, 2])  # tests/release has the later ones
def stored(request, tmp_path, monkeypatch):
    """The run, with the data and the reference that it names in the current folder."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / f"format-{request.param}", tmp_path / "copy"))
    return Result.load("run")


def test_the_stored_draws_give_the_stored_predictions(stored):
    probs = RunPosterior(stored.folder).predict(np.load("data.npz")["x_test"]).probs
    np.testing.assert_allclose(probs, stored.predictions()["probs"], atol=1e-5)


def test_it_appears_in_a_table(stored):
    assert main(["table", "run", "--out", "table"]) == 0
    assert float(read_csv(Path("table/table.csv"))[0]["nll"]) == stored.metrics["nll"]


def test_it_can_be_continued(stored):
    assert (
        main(["continue_from=run", "method.sweeps=40", "run_dir=more", "report.enabled=false"]) == 0
    )
    assert Result.load("more").metrics["draws"] == stored.metrics["draws"] + 2 * 20


def test_it_can_be_pooled_with_a_new_run(stored):
    new = run_in("new", stored.config, seed=1)
    assert main(["pool", "run", "new", "--out", "pool"]) == 0
    expected = (stored.predictions()["probs"] + new.predictions()["probs"]) / 2
    np.testing.assert_allclose(Result.load("pool").predictions()["probs"], expected)


@pytest.mark.parametrize(
    ("name", "load"), [("run.json", Result.load), ("posterior/posterior.json", RunPosterior)]
)
def test_a_newer_format_is_refused(name, load, stored):
    path = stored.folder / name
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"format_version": FORMAT_VERSION + 1})
    )
    with pytest.raises(UsageError, match=r"format version .* Upgrade bdlrun"):
        load(stored.folder)
