"""The running predictive against the same figures from all draws at once."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from scipy import special, stats

from bdlrun.data import Reference
from bdlrun.likelihoods import Categorical, Gaussian
from bdlrun.metrics.predictions import ClassPredictions, ValuePredictions
from bdlrun.metrics.predictive import RunningPredictive
from bdlrun.metrics.scorers import scorer_for
from bdlrun.metrics.verdict import reference_warnings
from bdlrun.preprocessing.scaling import Scaling
from bdlrun.runs.assessment import Assessment
from bdlrun.runs.evaluator import Evaluator
from bdlrun.runs.serialise import to_bytes
from bdlrun.settings import EvaluationSettings
from tests.problems import make_problem, random_dataset


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def assessing(dataset, reference=None):
    likelihood = (
        Categorical().for_targets(len(dataset.class_names))
        if dataset.class_names
        else Gaussian(noise_std=None)
    )
    scorer = scorer_for(likelihood, dataset.preprocessor.target_scaling, dataset.class_names)
    return Assessment(scorer, dataset, reference, EvaluationSettings(), 0)


def streamed(likelihood, outputs, targets=None, starts=(0,)):
    chains, draws, rows, _ = outputs.shape
    scorer = scorer_for(likelihood, Scaling(), ())
    running = RunningPredictive.empty(
        scorer, rows, targets is not None, chains, draws, list(starts)
    )
    targets = None if targets is None else torch.tensor(targets)
    for first in range(0, draws, 7):
        part = torch.tensor(outputs[:, first : first + 7])
        labels = np.indices(part.shape[:2]).reshape(2, -1) + np.array([[0], [first]])
        running.add(scorer, part.flatten(0, 1), targets, *labels.tolist())
    return partial(running.predictions, scorer)


def test_probabilities_are_averaged_by_chain_and_by_window(rng):
    logits = 3 * rng.normal(size=(4, 20, 6, 3))
    probs, predict = (
        special.softmax(logits, -1),
        streamed(Categorical().for_targets(3), logits, starts=(0, 5, 17)),
    )
    whole = predict(rng)
    np.testing.assert_allclose(whole.probs, probs.mean((0, 1)))
    divergences = stats.entropy(probs, probs.mean((0, 1)), axis=-1)
    np.testing.assert_allclose(whole.model_uncertainty, divergences.mean((0, 1)))
    np.testing.assert_allclose(whole.uncertainty, stats.entropy(whole.probs, axis=1))
    np.testing.assert_allclose(predict(rng, start=5).probs, probs[:, 5:].mean((0, 1)))
    np.testing.assert_allclose(predict(rng, [2, 3]).probs, probs[2:].mean((0, 1)))


def test_regression_scores_are_those_of_the_mixture_in_the_targets_units(rng):
    outputs, standard = rng.normal(size=(2, 30, 200, 2)), rng.normal(0, 2, 200)
    standard[0] = 500  # every density underflows here
    predictions = streamed(Gaussian(noise_std=None), outputs, standard)(rng)
    flat, targets = outputs.reshape(60, 200, 2), 10 + 3 * standard
    parts = stats.norm(10 + 3 * flat[..., 0], 3 * (np.logaddexp(0, flat[..., 1]) + 1e-6))
    scorer = scorer_for(Gaussian(noise_std=None), Scaling(np.array(10.0), np.array(3.0)), ())
    found = scorer.against_targets(predictions, targets, EvaluationSettings())
    assert found["nll"] == pytest.approx(
        -special.logsumexp(parts.logpdf(targets), 0, b=1 / 60).mean()
    )
    assert found["rmse"] == pytest.approx(np.sqrt(np.square(parts.mean().mean(0) - targets).mean()))
    assert found["coverage"] == np.mean(np.abs(parts.cdf(targets).mean(0) - 0.5) <= 0.45)
    many = parts.rvs((50, 60, 200), rng).reshape(3000, 200)
    crps = np.abs(many - targets).mean() - np.abs(many - rng.permutation(many)).mean() / 2
    assert found["crps"] == pytest.approx(crps, rel=0.005)
    assert scorer.uncertainties(predictions) == pytest.approx(
        {
            "variance": parts.var().mean() + parts.mean().var(0).mean(),
            "data_variance": parts.var().mean(),
            "model_variance": parts.mean().var(0).mean(),
        }
    )


def test_each_sample_has_its_own_noise_and_all_parts_of_a_long_chain_are_sampled(rng):
    means = np.zeros((2, 1500, 3, 1))
    means[1, 750:] = 100
    samples = streamed(Gaussian(noise_std=2.0), means)(rng).samples
    np.testing.assert_allclose((samples > 50).mean(1), 0.25, atol=0.005)
    assert stats.kstest(samples[samples < 50] / 2, "norm").pvalue > 0.001


@pytest.mark.parametrize("classes", [3, 0])
def test_nothing_grows_with_the_number_of_draws(classes):
    dataset = random_dataset(classes=classes)
    evaluator = Evaluator(make_problem(dataset), dataset, assessing(dataset).scorer)
    few, many = (len(to_bytes(evaluator.init(2, draws, True, []))) for draws in (2**11, 2**30))
    assert many == pytest.approx(few, abs=100)


def test_reference_samples_are_compared_in_standardised_units(rng):
    dataset = random_dataset(classes=0).with_preprocessor(
        target_scaling=Scaling(np.array(5.0), np.array(4.0))
    )
    samples = rng.normal(size=(12, 100))
    reference = Reference(label="", identity="", values=5 + 4 * (samples + 0.5))
    found = assessing(dataset, reference).against_reference(ValuePredictions.from_samples(samples))
    assert found == pytest.approx({"w1": 0.5, "w2": 0.5})


def test_groups_of_rows_are_scored_apart_and_a_short_reference_covers_the_first_rows():
    dataset = replace(random_dataset(classes=2), test_groups={"a": slice(0, 5), "b": slice(5, 12)})
    reference = Reference(label="", identity="", values=np.repeat(np.eye(2), 5, axis=0))
    found = assessing(dataset, reference).against_reference(
        ClassPredictions(np.tile([1.0, 0], (12, 1)))
    )
    assert (found["agreement"], found["a_agreement"], found["b_agreement"]) == (0.5, 1, 0)


def test_the_floor_is_the_mean_distance_between_halves_of_the_chains(rng):
    problem = make_problem(random_dataset())
    assessment = assessing(problem.dataset)
    evaluator = Evaluator(problem, problem.dataset, assessment.scorer)
    theta = torch.tensor(rng.normal(size=(4, problem.size))).float()
    state = evaluator.init(4, 1, True, [])
    evaluator.add(state, theta, [0, 1, 2, 3], [0] * 4)
    probs = problem.network.outputs(theta, torch.tensor(problem.dataset.test.inputs)).softmax(-1)
    halvings = (([0, 1], [2, 3]), ([0, 2], [1, 3]), ([0, 3], [1, 2]))
    gaps = torch.stack([probs[first].mean(0) - probs[second].mean(0) for first, second in halvings])
    expected = gaps.abs().sum(2).mean().item() / 2
    assert assessment.final_metrics(state)["floor_total_variation"] == pytest.approx(
        expected, rel=1e-5
    )


@pytest.mark.parametrize(
    ("floor", "rhat", "fault"), [(0.01, 1.0, None), (0.06, 1.0, "floor"), (0.01, 1.5, "R-hat")]
)
def test_a_poor_reference_is_called_so(floor, rhat, fault):
    metrics = {
        "total_variation": 0.1,
        "reference_floor_total_variation": floor,
        "reference_rhat": rhat,
    }
    warnings = reference_warnings(metrics, "total_variation")
    assert [fault in warning.text for warning in warnings] == ([True] if fault else [])
