import numpy as np
import pytest
import torch
from scipy import stats

from bdlrun.methods import SAE
from bdlrun.methods.adaptation import anchor_span
from bdlrun.methods.ensembles import sae
from bdlrun.priors import Gaussian
from bdlrun.priors.density import CentredGaussian
from tests.problems import small_problem

# The SAE paper's DermaMNIST settings at 1,000 epochs.
PRIOR, STEP_STD, ANCHORS = CentredGaussian(Gaussian(variance=0.01), torch.zeros(1)), 0.01, 117
true_walk = sae.guided_walk_step


def simulate(step_std=STEP_STD, anchors=ANCHORS):
    return sae.simulated_anchors(
        PRIOR.marginal(20_000), step_std, anchors, np.random.default_rng(0)
    )


def keeps_the_prior(chain):
    return stats.kstest(chain[-1] / PRIOR.std, "norm").pvalue > 0.001


def unguided(prior, anchor, _, step_std, rng):
    return true_walk(prior, anchor, sae.first_directions(len(anchor), rng), step_std, rng)


def joint_decision(prior, anchor, direction, step_std, rng):
    proposed = (
        anchor + direction * torch.from_numpy(rng.standard_normal(len(anchor))).abs() * step_std
    )
    accepted = np.log(rng.random()) < prior.log_ratio(proposed, anchor).sum()
    return (proposed.float(), direction) if accepted else (anchor, -direction)


def never_turning(prior, anchor, direction, step_std, rng):
    return true_walk(prior, anchor, direction, step_std, rng)[0], direction


def test_the_walk_keeps_the_prior_and_spans_it():
    chain = simulate()
    assert keeps_the_prior(chain)
    assert anchor_span.span(PRIOR, chain) == pytest.approx(0.81, abs=0.02)


@pytest.mark.parametrize(("broken", "span"), [(unguided, 0.16), (joint_decision, 0.0)])
def test_lesser_walks_keep_the_prior_but_do_not_span_it(broken, span, monkeypatch):
    monkeypatch.setattr(sae, "guided_walk_step", broken)
    chain = simulate()
    assert keeps_the_prior(chain)
    assert anchor_span.span(PRIOR, chain) == pytest.approx(span, abs=0.02)


def test_a_walk_that_never_turns_loses_the_prior(monkeypatch):
    monkeypatch.setattr(sae, "guided_walk_step", never_turning)
    assert not keeps_the_prior(simulate())


@pytest.mark.parametrize("anchors", [21, 51, 451])
def test_the_automatic_step_is_the_smallest_that_spans_the_prior(anchors):
    step = anchor_span.spanning_step_std(sae.simulated_anchors, PRIOR, anchors)
    assert anchor_span.span(PRIOR, simulate(step, anchors)) == pytest.approx(0.8, abs=0.025)
    for shorter in np.linspace(0.1, 0.85, 4) * step:
        assert anchor_span.span(PRIOR, simulate(shorter, anchors)) < 0.8


@pytest.mark.parametrize(
    ("step_std", "budget", "remedy"),
    [("auto", 40, None), (0.001, 40, "method.step_std=auto"), ("auto", 2, "Raise method.budget")],
)
def test_a_run_warns_before_and_after_training_if_its_anchors_fall_short(step_std, budget, remedy):
    settings = SAE(budget=budget, epochs=1, short_epochs=1, chains=1, step_std=step_std)
    method = settings.bind(small_problem("mlp"), seed=0)
    report = method.report(method.init())
    assert tuple(text for _, text in report.warnings) == method.plan.warnings
    assert (report.metrics["anchor_span"] >= 0.8) == (remedy is None)
    assert [remedy in warning.text for warning in report.warnings] == ([True] if remedy else [])
