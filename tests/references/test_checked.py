"""The checked reference, and the errors that a reference gives to distances."""

import numpy as np
import pytest
from filelock import FileLock

from bdlrun.data.references.reference import ChainValues
from bdlrun.errors import UsageError
from bdlrun.experiment.references import own as own_reference
from bdlrun.experiment.references.cached_run import CachedRun
from bdlrun.experiment.references.rounds import Round
from bdlrun.metrics.diagnostics import as_reference, chain_diagnostics
from bdlrun.metrics.verdict import reference_warnings
from bdlrun.runs import chain_errors
from tests.commands import QUICK, SHORT_HMC
from tests.references.known_answers import badly_scaled, linear, two_modes

ONE_RUN = "reference_checked.runs=1"


def test_an_easy_problem_is_trusted_and_as_close_as_it_says(tmp_path):
    reference, error = linear(0).checked(tmp_path, "reference_checked.budget=1200000")
    quality = reference.quality
    assert quality["reference_trusted"] == 1
    assert error < 2 * quality["reference_error"] <= 2 * quality["reference_tolerance"]
    assert quality["reference_passes"] < 600_000  # it stopped before the budget was spent


@pytest.mark.parametrize("make", [badly_scaled, two_modes])
def test_a_poor_one_owns_up(make, tmp_path):
    keys = "reference_checked.budget=10000", "reference_hmc.leapfrog_steps=8"
    reference, error = make(0).checked(tmp_path, *keys)
    assert reference.quality["reference_trusted"] == 0
    assert (
        reference.quality["reference_tolerance"] < error < 2 * reference.quality["reference_error"]
    )


def test_a_larger_budget_goes_on_from_the_rounds_that_exist(tmp_path):
    def runs():
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/*/metrics.json")}

    def made(budget=9000):
        keys = [f"reference_checked.budget={budget}", ONE_RUN]
        keys += ["reference_hmc.leapfrog_steps=20", "reference_hmc.warmup=4"]
        return badly_scaled(0).checked(tmp_path, *keys)[0]

    first, before = made(), runs()
    np.testing.assert_array_equal(made().values, first.values)
    assert runs() == before
    assert 0.8 * 9000 < first.quality["reference_passes"] < 1.02 * 9000
    longer = made(12_000)
    assert before.items() < runs().items()
    assert len(runs()) <= len(before) + 4
    assert longer.identity != first.identity


def test_a_job_takes_other_runs_while_one_is_busy(tmp_path, monkeypatch):
    keys = "reference=checked", "reference_checked.runs=2", f"data_dir={tmp_path}"
    runs = own_reference.OwnReference.of(*linear(0).assembled(*keys)).first_runs
    (busy := runs[0].folder.path).mkdir(parents=True)
    (lock := FileLock(busy / ".lock")).acquire()
    make, waited_after = CachedRun.make, []

    def release_when_waited_for(run, label, wait=True):
        if wait and lock.is_locked:
            waited_after.append(len(list(tmp_path.glob("*/*/metrics.json"))))
            lock.release()
        return make(run, label, wait)

    monkeypatch.setattr(CachedRun, "make", release_when_waited_for)
    assert len(Round.make(runs).runs) == 4
    assert waited_after == [3]


def test_too_small_a_budget_names_one_that_works(tmp_path):
    with pytest.raises(UsageError, match="two rounds") as refusal:
        linear(0).checked(tmp_path, ONE_RUN, "reference_checked.budget=10")
    remedy = str(refusal.value).split()[-3]
    assert linear(0).checked(tmp_path, ONE_RUN, remedy)[0].quality["reference_trusted"] == 0


def test_a_run_says_what_is_known_of_its_reference_and_a_pool_keeps_it(bdlrun):
    keys = (*QUICK, "model.hidden=[]", "reference=checked", "reference_hmc.leapfrog_steps=3")
    keys += (ONE_RUN, "reference_checked.budget=2300")
    first, second = (bdlrun(*keys, f"seed={seed}") for seed in (0, 1))
    names = ("total_variation_mcse", "agreement_mcse", "reference_nll", "reference_ece")
    assert all(first.metrics[name] > 0 for name in (*names, "reference_error"))
    assert first.out.count("The reference is") == 1
    assert "Raise reference_checked.budget" in first.out
    pool = bdlrun("pool", first.folder, second.folder, "--out", "pool").metrics
    assert pool["reference_error"] == first.metrics["reference_error"]
    assert pool["total_variation_mcse"] > 0


def test_the_cost_is_told_before_a_long_wait_and_when_declining(bdlrun, monkeypatch):
    assert "will take about" not in bdlrun(*QUICK, *SHORT_HMC).err
    monkeypatch.setattr(own_reference, "_LONG_WAIT_SECONDS", 0)
    said = bdlrun(*QUICK, *SHORT_HMC, "prior.variance=0.3").err
    assert -1 < said.find("will take about") < said.find("HMC reference on")
    declined = bdlrun(*QUICK, "reference_hmc.iterations=100000000").out
    assert "on two CPU cores. Use reference=hmc" in declined


def test_a_file_of_predictions_has_an_unknown_error(bdlrun):
    file = bdlrun(*QUICK, "reference=none").folder / "predictions.npz"
    outcome = bdlrun(*QUICK, "seed=1", f"reference={file}")
    assert "own error is unknown" in outcome.out
    assert "total_variation_mcse" not in outcome.metrics


@pytest.fixture(scope="module")
def scorer():
    return two_modes(0).assembled()[1].scorer


def test_the_monte_carlo_error_is_the_spread_over_fresh_references(scorer):
    rng = np.random.default_rng(0)
    truth = rng.uniform(0.3, 0.7, 50)
    ours, distances, errors = np.c_[truth + 0.1, 0.9 - truth], [], []
    for _ in range(300):
        probs = truth + rng.normal(0, 0.02, (8, 1)) + rng.normal(0, 0.02, (8, 50))
        chains = ChainValues(np.stack([probs, 1 - probs], -1), 1)
        distances.append(scorer.distances(ours, chains.values.mean(0))["total_variation"])
        errors.append(chain_errors.monte_carlo_errors(scorer, ours, chains)["total_variation_mcse"])
    assert np.sqrt(np.mean(np.square(errors))) == pytest.approx(np.std(distances), rel=0.15)


@pytest.mark.parametrize("count", [4, 16])
def test_the_error_of_agreement_holds_where_few_rows_are_near_a_tie(scorer, count):
    rng = np.random.default_rng(0)
    truth = np.linspace(0.1, 0.9, 80)
    ours, agreements, errors = np.c_[truth + 0.1, 0.9 - truth], [], []
    for _ in range(150):
        probs = truth + rng.normal(0, 0.01 * count**0.5, (count, 80))
        chains = ChainValues(np.stack([probs, 1 - probs], -1), 1)
        agreements.append(scorer.distances(ours, chains.values.mean(0))["agreement"])
        errors.append(chain_errors.monte_carlo_errors(scorer, ours, chains)["agreement_mcse"])
    assert min(errors) > 0
    assert np.sqrt(np.mean(np.square(errors))) == pytest.approx(np.std(agreements), rel=0.2)
    assert np.mean(np.abs(agreements - np.mean(agreements)) <= 2 * np.array(errors)) > 0.85


@pytest.mark.parametrize(("chains", "count"), [(2, 1), (3, 3), (4, 3), (6, 10), (16, 20)])
def test_the_halvings_differ_and_each_holds_every_chain(chains, count):
    found = list(chain_errors.halvings(chains))
    assert len({frozenset(map(tuple, pair)) for pair in found}) == count
    assert all(sorted(first + second) == list(range(chains)) for first, second in found)


@pytest.mark.parametrize(("chains", "draws"), [(4, 1000), (64, 30)])
@pytest.mark.parametrize("offset", [0, 0.8])
def test_a_quarter_of_the_chains_off_by_under_a_deviation_is_noticed(chains, draws, offset):
    traces = np.random.default_rng(0).standard_normal((3, chains, draws))
    traces[1, : chains // 4] += offset
    metrics = chain_diagnostics(traces[0], traces)
    assert ("rhat_nested" in metrics) == (chains > 4)
    warnings = reference_warnings(as_reference(metrics) | {"w1": 1.0}, "w1")
    assert len(warnings) == bool(offset)


@pytest.mark.parametrize("fault", ["unequal spreads", "chains apart within each group"])
def test_what_the_nested_rhat_cannot_see_still_faults_a_reference(fault):
    rng = np.random.default_rng(1)
    traces = rng.standard_normal((2, 24, 300))
    if fault == "unequal spreads":
        traces[:, 12:] *= 3
    else:
        traces += np.tile([-0.3, 0.3], 12)[:, None]
    metrics = chain_diagnostics(traces[0], traces)
    assert metrics["rhat_nested"] < 1.01 < metrics["rhat_predictions"]
    (warning,) = reference_warnings(as_reference(metrics), "w1")
    assert f"R-hat {metrics['rhat_predictions']:.3f}" in warning.text


def test_the_nested_rhat_or_a_run_that_did_not_arrive_faults_a_reference_too():
    sound = {"rhat_predictions": 1.002, "rhat_nested": 1.001, "ess_predictions": 900, "arrived": 1}
    assert not reference_warnings(as_reference(sound), "w1")
    for change, words in (({"rhat_nested": 1.02}, "1.020"), ({"arrived": 0}, "did not arrive")):
        assert words in reference_warnings(as_reference(sound | change), "w1")[0].text


def test_the_badly_scaled_problem_is_solved(tmp_path):
    # Its predictive has a deviation of about 15.
    keys = "reference_checked.budget=400000", "reference_checked.tolerance=0.3"
    reference, error = badly_scaled(0).checked(tmp_path, *keys)
    assert reference.quality["reference_trusted"] == 1
    assert error < 2 * reference.quality["reference_error"]
