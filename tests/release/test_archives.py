"""The runs that archive.py stored with each format resume, predict and tabulate."""

import json
import sys
import tarfile
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bdlrun as api
from bdlrun.checks import flatten
from bdlrun.runs.files import read_csv, read_record, read_settings
from bdlrun.runs.identity import differences
from bdlrun.runs.result import Result
from bdlrun.settings.conf_folder import method_class
from bdlrun.settings.schemas import config_from
from tests.release import archive
from tests.release.conftest import FIXTURES, assert_as_released

STOPPED = [name for name, (_, share) in archive.RUNS.items() if share]
FINISHED = [name for name in archive.RUNS if name not in STOPPED]
# Runs whose remaining steps have changed since, with the version of the method that began them.
# SMC's many resamplings turn another machine's rounding into other particles.
GOES_ON_OTHERWISE = {("sgld_early", 1), ("sgld_late", 1), ("smc_early", 1), ("smc_early", 2)}


@pytest.fixture(params=sorted(FIXTURES.parent.glob("runs-of-format-*")), ids=lambda path: path.name)
def expected(request, bdlrun):
    """Unpacks the runs into the current folder."""
    with tarfile.open(request.param) as runs:
        runs.extractall(filter="data")
    return json.loads(Path("expected.json").read_text())


def resume(name):
    folder = Path("outputs", name)
    python = read_record(folder)["attempts"][0]["versions"]["python"]
    is_upgraded = python.split(".")[1] != str(sys.version_info.minor)
    objects = archive.objects() if name.startswith("fit") else {}
    # Format 2 hashed the vectors of spectral norm, whose last bits differ between machines.
    is_unsure = name == "factory" and read_record(folder)["format_version"] == 2
    return api.resume(folder, trust_code=True, same_code=is_upgraded or is_unsure, **objects)


@pytest.mark.parametrize("name", STOPPED)
def test_a_stopped_run_ends_as_its_release_would_have(expected, name, caplog):
    if name == "auto" and name not in expected:
        pytest.skip("format 2 had no such method")
    caplog.set_level("INFO")
    before, cached = read_record(Path("outputs", name)), sorted(Path("data/references").iterdir())
    result = resume(name)
    assert "Resuming at" in caplog.text
    assert (result.record["id"], result.record["identity"]) == (before["id"], before["identity"])
    assert sorted(Path("data/references").iterdir()) == cached
    if (name, before["identity"]["method_version"]) in GOES_ON_OTHERWISE:
        assert result.predictions()["probs"] == pytest.approx(
            np.array(expected[name]["means"]), abs=0.15
        )
    else:
        assert_as_released(result, expected[name])
    is_older = (
        before["identity"]["method_version"] < method_class(result.config.method.kind).version
    )
    assert ("earlier_version" in dict(result.remarks("warning"))) == is_older


def test_upgraded_settings_leave_nothing_to_todays_defaults(expected):
    for folder in Path("outputs").iterdir():
        settings = read_settings(folder)
        unset = dict(flatten(asdict(config_from(settings)))).keys() - dict(flatten(settings)).keys()
        assert unset <= {"method.usual_budget", "method.usual_epochs", "method.name"}


def test_finished_and_resumed_runs_share_the_rows_of_a_table(bdlrun, expected):
    names = ["finished", "hmc_reference", "visits_finished", "visits", "fit_finished", "fit"]
    for name in names:
        resume(name)
    outcome = bdlrun("table", *(f"outputs/{name}" for name in names), "--out", "table")
    assert outcome.status == 0, outcome.err
    assert [row["seeds"] for row in read_csv(Path("table/table.csv"))] == ["2"] * 3


@pytest.mark.parametrize("name", ["finished", "factory_finished", "fit_finished"])
def test_a_posterior_gives_its_runs_predictions(expected, name):
    module = archive.objects()["module"] if name.startswith("fit") else None
    rows = np.load("values.npz")["x_test"]
    frame = api.load(f"outputs/{name}", module=module, trust_code=True).predict_frame(rows)
    ours = frame.filter(like="prob_") if name.startswith("factory") else frame["prediction"]
    np.testing.assert_allclose(ours, expected[name]["means"], rtol=1e-5)


def test_a_table_with_dates_and_ids_predicts_as_it_did(bdlrun, expected):
    assert bdlrun("predict", "outputs/visits_finished", "visits.csv", "--out", "o.csv").status == 0
    stored = Result.load("outputs/visits_finished").predictions()
    levels, ours = pd.read_csv("visits.csv")["level"], pd.read_csv("o.csv")["prediction"]
    for target, mean in zip(stored["targets"], stored["mean"], strict=True):
        assert np.isclose(ours[np.isclose(levels, target)], mean, rtol=1e-5).any()


def test_a_run_is_scored_and_continued_against_its_own_reference(bdlrun, expected):
    cached = sorted(Path("data/references").iterdir())
    assert bdlrun("score", "outputs/finished", "--out", "s.json").status == 0
    assert json.loads(Path("s.json").read_text())["w1"] == pytest.approx(
        expected["finished"]["metrics"]["w1"]
    )
    longer = bdlrun(
        "continue_from=outputs/finished", "method.iterations=24", "report.enabled=false"
    )
    assert_as_released(Result.load(longer.folder), expected["continued"])
    assert sorted(Path("data/references").iterdir()) == cached


def test_a_run_serves_as_the_reference_of_a_new_one(bdlrun, expected):
    command = " ".join([archive.VALUES, archive.MLP, archive.AE, "report.enabled=false"]).split()
    if not Result.load("outputs/finished").config.learned:
        command += ["prior.variance=0.2", "likelihood.noise_std=null"]
    new = Result.load(bdlrun(*command, "reference=outputs/finished").folder)
    assert new.metrics["w1"] > 0
    assert not [note for note in new.reference_notes if "Not comparable" in note]


def test_a_run_whose_cached_reference_is_gone_gets_a_new_one(bdlrun, expected):
    before = read_record(Path("outputs/hmc_reference"))["identity"]
    result = Result.load(bdlrun("resume", "outputs/hmc_reference", "data_dir=elsewhere").folder)
    assert len(list(Path("elsewhere/references").iterdir())) == 1
    assert all("reference" in line for line in differences(before, result.record["identity"]))
    assert result.metrics["nll"] == pytest.approx(expected["hmc_reference"]["metrics"]["nll"], 2e-3)


def test_another_command_for_its_folder_names_the_one_that_resumes(bdlrun, expected):
    outcome = bdlrun(*archive.CLASSES.split(), "reference=none", "run_dir=outputs/ae_late")
    assert outcome.status == 2
    assert bdlrun(*outcome.err.rpartition(": bdlrun ")[2].split()).folder.name == "ae_late"
