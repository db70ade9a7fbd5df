from dataclasses import replace

import numpy as np
import pytest
import torch

from bdlrun.core.devices import thread_limit
from bdlrun.errors import UsageError
from bdlrun.methods import Gibbs
from bdlrun.methods.mcmc.gibbs import choice
from bdlrun.settings import MlpSettings
from tests.problems import LinearRegression, all_draws, make_problem, random_dataset, small_problem


@pytest.fixture(scope="module")
def problem():
    return make_problem(
        random_dataset((30,), rows=200), MlpSettings(hidden=[6, 5], activation="tanh")
    )


def report_of(problem, **settings):
    method = Gibbs(arrival="none", **settings).bind(problem, 0)
    return method.report(all_draws(method)[1])


def column(report, table, name):
    return [row[name] for row in report.tables[table]]


@pytest.mark.parametrize("per", ["layer", "block"])
def test_tuning_reaches_the_target_and_stops_with_the_burn_in(problem, per):
    tuned = {"burn_in": 400, "adapt_per": per, "target_acceptance": 0.4}
    short, long = (report_of(problem, sweeps=sweeps, **tuned) for sweeps in (401, 700))
    variances = column(long, "blocks", "proposal_variance")
    assert column(short, "blocks", "proposal_variance") == variances
    assert len(set(variances)) == (3 if per == "layer" else len(variances))
    np.testing.assert_allclose(column(long, "acceptance", "acceptance_rate"), 0.4, atol=0.08)


def test_without_tuning_the_given_variances_are_used(problem):
    report = report_of(problem, sweeps=200, adapt=False, proposal_variance=[1e-8, 1e3, 1e-8])
    assert column(report, "acceptance", "proposal_variance") == [1e-8, 1e3, 1e-8]
    assert column(report, "acceptance", "acceptance_rate") == pytest.approx([1, 0, 1], abs=0.01)
    assert "in layer 2, are stuck" in report.warnings[0].text


def test_acceptance_counts_the_moves_after_burn_in(problem):
    method = Gibbs(sweeps=60, burn_in=0, blocking="layers").bind(problem, 0)
    draws, state = all_draws(method)
    moves = np.diff(np.c_[method.init().theta[:, 0], draws[:, :, 0]]) != 0
    assert column(method.report(state), "acceptance", "acceptance_rate")[0] == pytest.approx(
        moves.mean()
    )


def test_one_block_for_everything_accepts_nothing_at_a_step_that_suits_small_blocks(problem):
    steps = {"sweeps": 400, "adapt": False, "proposal_variance": 0.1, "start": "map"}
    assert report_of(problem, blocking="all", **steps).metrics["acceptance_rate"] == 0
    assert report_of(problem, **steps).metrics["acceptance_rate"] > 0.1


def test_thinning_keeps_every_nth_sweep_of_the_same_chain(problem):
    settings = Gibbs(sweeps=50, burn_in=9, batch_size=50)
    full, thinned = (all_draws(replace(settings, thin=n).bind(problem, 0))[0] for n in (1, 4))
    assert np.array_equal(thinned, full[:, 3::4])


def test_threads_and_further_chains_do_not_change_a_chain(problem):
    draws = []
    for threads, chains in ((1, 2), (2, 12)):
        with thread_limit(threads):
            settings = Gibbs(sweeps=8, chains=chains, adapt=False)
            draws.append(all_draws(settings.bind(problem, 0))[0])
    assert np.array_equal(draws[0], draws[1][:2])


def test_a_scaled_batch_likelihood_narrows_the_target():
    linear = LinearRegression.make(rows=200)
    settings = Gibbs(sweeps=1000, chains=8, batch_size=40, block_size=1)
    unscaled, scaled = (
        all_draws(replace(settings, scale_likelihood=s).bind(linear.problem, 0))[0].var(1).mean()
        for s in (False, True)
    )
    assert unscaled > 1.3 * scaled > np.diag(linear.covariance).mean()


def test_the_starts_are_a_prior_draw_an_initialisation_and_a_fit(problem):
    fits = {}
    for start in ("prior", "init", "map"):
        settings = Gibbs(sweeps=1, start=start, proposal_variance=1e-12)
        theta = torch.from_numpy(all_draws(settings.bind(problem, 0))[0][:, 0])
        fits[start] = problem.log_likelihood(theta, problem.inputs, problem.targets).mean()
    assert fits["prior"] < fits["init"] < fits["map"]


def test_keep_rejected_is_labelled_in_every_output(problem):
    report = report_of(problem, sweeps=4, keep_rejected=True)
    assert report.metrics["valid_sampler"] == 0
    assert "not a valid sampler" in report.warnings[0].text
    assert {*column(report, "acceptance", "note"), *column(report, "blocks", "note")} == {
        "not a valid sampler"
    }


def test_non_finite_proposals_are_counted():
    problem = make_problem(random_dataset(classes=0), MlpSettings(hidden=[]), noise_std=1.0)
    report = report_of(problem, sweeps=10, adapt=False, proposal_variance=1e60)
    assert report.metrics == {"acceptance_rate": 0, "non_finite_proposals": 20}


def test_a_slow_sweep_is_announced_before_it_starts(monkeypatch):
    monkeypatch.setattr(choice, "_SLOW_SWEEP_SECONDS", 0)
    (warning,) = Gibbs().bind(small_problem("resnet20"), 0).plan.warnings
    assert all(part in warning for part in ("blocks and will take", "model=mlp", "method.blocking"))


def test_impossible_settings_are_refused(problem):
    with pytest.raises(UsageError, match="2 values, but the model has 3 layers"):
        Gibbs(proposal_variance=[1, 2]).bind(problem, 0)
    with pytest.raises(UsageError, match="needs a plain MLP"):
        Gibbs(engine="compiled").bind(small_problem("lenet"), 0)
