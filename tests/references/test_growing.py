"""The default reference, which grows until it resolves the run's distance, and bounds."""

from pathlib import Path

import numpy as np
import pytest
from torch import nn

from bdlrun import fit
from bdlrun.experiment import computing
from bdlrun.experiment.references.choice import choose_reference
from bdlrun.metrics.resolution import bounds, resolution
from bdlrun.runs.files import read_csv
from bdlrun.runs.result import Result
from tests.commands import QUICK, SHORT_HMC
from tests.references.known_answers import linear


def test_it_grows_as_far_as_the_distance_asks_whatever_is_in_the_cache(tmp_path):
    config, setup = linear(0).assembled(f"data_dir={tmp_path}", "reference_checked.budget=400000")
    config.reference = "hmc"

    def quality_for(distance):
        with computing(config):
            return choose_reference(config, setup).get(lambda _: {"w1": distance}).quality

    far, near, again = quality_for(0.5), quality_for(0.016), quality_for(0.5)
    assert near["reference_error"] < 0.008 < far["reference_error"] < 0.25
    assert far["reference_passes"] < near["reference_passes"] < 300_000
    assert far["reference_trusted"] == near["reference_trusted"] == 1
    assert again == far


def test_an_exact_method_is_at_no_distance_but_for_samples(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 2))
    y = 0.4 * x[:, 0] + rng.normal(size=300)
    keys = ["method=hmc", "likelihood.noise_std=0.9", "prior.variance=1", "reference=checked"]
    keys += ["reference_checked.budget=200000", "reference_checked.runs=1", "report.enabled=false"]
    keys += ["dataset.test_share=0.03", f"output_dir={tmp_path}", f"data_dir={tmp_path}"]
    result = fit(nn.Linear(2, 1), x, y, *keys)
    metrics = result.metrics
    assert metrics["reference_trusted"]
    assert max(metrics["w1"], metrics["total_variation"]) < 0.01 < 0.025 < metrics["w1_by_samples"]
    assert not result.is_scored_by_samples


def test_a_reference_of_one_round_says_what_its_run_would_as_a_reference(bdlrun):
    keys = (*QUICK, "model.hidden=[]", *SHORT_HMC)
    single = bdlrun(*keys).metrics
    (cached,) = Path("data/references").iterdir()
    given = bdlrun(*keys, f"reference={cached}").metrics
    assert "reference_error" not in single
    assert single["reference_floor_total_variation"] > 0
    assert single == pytest.approx(
        given | {name: single[name] for name in ("seconds", "reference_passes")}
    )
    one_chain = bdlrun(*keys, "reference_hmc.chains=1")
    assert "not fully known" in one_chain.out
    assert "resolved" not in one_chain.metrics


def test_the_run_comes_first_and_its_curve_is_judged_afterwards(bdlrun):
    outcome = bdlrun(*QUICK, *SHORT_HMC, "method.budget=20")
    assert -1 < outcome.err.find("sae has finished, with accuracy") < outcome.err.find("HMC ref")
    run = Result.load(outcome.folder)
    reference = str(next(Path(run.config.data_dir or "data").rglob("predictions.npz")).parent)
    given = Result.load(bdlrun(*QUICK, "method.budget=20", f"reference={reference}").folder)
    after, during = ([float(p["total_variation"]) for p in r.table("curve")] for r in (run, given))
    assert len(after) > 3
    assert after == pytest.approx(during, abs=1e-6)


@pytest.mark.parametrize(
    ("metrics", "expected"),
    [
        ({"total_variation": 0.1}, {}),
        ({"total_variation": 0.1, "reference_error": 0.04}, {"resolved": 1}),
        ({"w1": 0.1, "reference_floor_w1": 0.05}, {"resolved": 0, "w1_bound": 0.15}),
        (
            {"w1": 1, "reference_error": 0.1}
            | {"total_variation": 0.1, "reference_error_total_variation": 0.2},
            {"resolved": 1, "total_variation_bound": 0.3},
        ),
    ],
)
def test_a_distance_is_resolved_if_it_is_over_twice_its_error(metrics, expected):
    assert resolution(metrics) == pytest.approx(expected)


def test_a_distance_that_is_not_resolved_is_a_bound_everywhere_and_is_not_ranked(bdlrun):
    keys = ("dataset.train_size=60", "prior.variance=1", *SHORT_HMC, "reference_hmc.chains=2")
    compared = bdlrun(
        "compare", *keys, "--methods", "hmc,map", "--seeds", "2", "--budget", "200", "--out", "c"
    )
    assert "closer than the reference resolves" in compared.out
    rows = {row["method"]: row for row in read_csv(Path("c/table.csv"))}
    assert float(rows["hmc"]["resolved"]) == 0
    assert not [r for r in rows.values() if "total_variation" in r["best"] + r["tied"]]
    bound = f"{float(rows['hmc']['total_variation_bound']):.4f}"
    assert f"< {bound}" in compared.out
    for name in ("table.md", "table.tex", "summary.md", "summary.tex", "report.html"):
        assert bound in Path("c", name).read_text()

    run = Result.load(rows["hmc"]["runs"].split("; ")[0])
    shown = f"{bounds(run.metrics)['total_variation']:.4f}"
    assert f"< {shown}" in bdlrun("score", run.folder).out
    assert f"< {shown}" in bdlrun("resume", run.folder).out
