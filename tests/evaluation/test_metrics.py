import numpy as np
import pytest
from scipy import stats
from sklearn import calibration, metrics

from bdlrun.likelihoods import Categorical
from bdlrun.metrics import classification, regression
from bdlrun.metrics.diagnostics import chain_diagnostics, convergence_warnings
from bdlrun.metrics.predictions import ClassPredictions
from bdlrun.metrics.scorers import scorer_for
from bdlrun.preprocessing.scaling import Scaling
from bdlrun.runs.assessment import out_of_distribution


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def binary(confidence):
    return np.c_[confidence, 1 - np.array(confidence)]


def test_class_scores_match_scikit_learn(rng):
    probs, labels = rng.dirichlet([0.5] * 4, 500), rng.integers(4, size=500)
    assert classification.negative_log_likelihood(probs, labels) == pytest.approx(
        metrics.log_loss(labels, probs)
    )
    per_class = [metrics.brier_score_loss(labels == k, probs[:, k]) for k in range(4)]
    assert classification.brier(probs, labels) == pytest.approx(sum(per_class))
    accuracy, confidence = calibration.calibration_curve(
        probs.argmax(1) == labels, probs.max(1), n_bins=15
    )
    rows = np.histogram(probs.max(1), 15, (0, 1))[0]
    expected = np.abs(accuracy - confidence) @ rows[rows > 0] / 500
    assert classification.expected_calibration_error(probs, labels, 15) == pytest.approx(expected)


def test_a_bin_includes_its_upper_edge_and_full_confidence_counts():
    probs, labels = binary([0.55, 0.6, 0.65, 0.95, 1.0]), np.array([0, 1, 0, 0, 1])
    assert classification.reliability(probs, labels, 10)[0].tolist() == [2, 1, 2]
    expected = (abs(1 - 1.15) + abs(1 - 0.65) + abs(1 - 1.95)) / 5
    assert classification.expected_calibration_error(probs, labels, 10) == pytest.approx(expected)


def test_confident_accuracy_does_not_depend_on_the_order_of_ties():
    probs, labels = binary([1.0, 0.9, 0.9, 0.9, 0.6]), np.array([0, 1, 0, 0, 1])
    for order in (slice(None), slice(None, None, -1)):
        assert classification.confident_accuracy(probs[order], labels[order], 0.4) == pytest.approx(
            (1 + 2 / 3) / 2
        )


@pytest.mark.parametrize("hits", [0, 1, 37, 50])
def test_the_lower_bound_is_scipys_exact_one(hits):
    expected = stats.binomtest(hits, 50, alternative="greater").proportion_ci(0.95).low
    assert classification.accuracy_lower_bound(hits, 50, 0.95) == pytest.approx(expected)


def test_agreement_and_total_variation():
    ours, theirs = binary([0.9, 0.4, 1.0]), binary([0.6, 0.7, 1.0])
    assert scorer_for(Categorical().for_targets(2), Scaling(), ()).distances(
        ours, theirs
    ) == pytest.approx({"agreement": 2 / 3, "total_variation": 0.2})


@pytest.mark.parametrize("count", [30, 47])
def test_wasserstein_distances(rng, count):
    ours, theirs = rng.normal(size=(5, 30)), rng.normal(1, 2, (5, count))
    w1, w2 = regression.w1_and_w2(ours, theirs)
    assert w1 == pytest.approx(
        np.mean([stats.wasserstein_distance(*pair) for pair in zip(ours, theirs, strict=True)])
    )
    gaps = np.sort(ours.repeat(count, 1)) - np.sort(theirs.repeat(30, 1))
    assert w2 == pytest.approx(np.sqrt(np.square(gaps).mean(1)).mean())


def test_crps_is_unbiased_even_with_few_samples(rng):
    z = 0.7
    exact = 2 * (z * (2 * stats.norm.cdf(z) - 1) + 2 * stats.norm.pdf(z) - np.pi**-0.5)
    assert regression.crps(
        rng.normal(0, 2, (100_000, 5)), np.full(100_000, 2 * z)
    ) == pytest.approx(exact, rel=0.01)


def test_auroc_counts_the_pairs_in_which_the_foreign_row_is_less_certain():
    familiar = ClassPredictions(binary([0.99, 0.9, 0.6]), np.zeros(3))
    foreign = ClassPredictions(binary([0.8, 0.5]), stats.entropy(binary([0.8, 0.5]), axis=1))
    assert out_of_distribution(familiar, foreign) == pytest.approx(
        {"ood_auroc": 5 / 6, "ood_auroc_model": 0}
    )


def test_diagnostics_tell_mixed_chains_from_others(rng):
    def warnings_for(log_likelihood, predictions):
        return convergence_warnings(
            chain_diagnostics(log_likelihood, predictions), len(log_likelihood)
        )

    mixed = rng.normal(size=(6, 4, 500))
    found = chain_diagnostics(mixed[0], mixed[1:])
    assert found["rhat_predictions"] < 1.01
    assert found["ess_log_likelihood"] == pytest.approx(2000, rel=0.15)
    assert warnings_for(mixed[0], mixed[1:]) == []
    apart = mixed.copy()
    apart[3, 0] += 3
    assert "chains disagree" in warnings_for(apart[0], apart[1:])[0].text
    drifting = mixed[:, :1] + np.linspace(0, 5, 500)
    assert "chain's two halves disagree" in warnings_for(drifting[0], drifting[1:])[0].text
    still = np.broadcast_to(mixed[..., :1], mixed.shape)
    assert "never moved" in warnings_for(still[0], still[1:])[0].text
    assert "too short" in warnings_for(mixed[0, :, :3], mixed[1:, :, :3])[0].text


@pytest.mark.parametrize(("chains", "odd_draw"), [(1, 0), (1, 80), (2, 159)])
def test_a_saturated_row_does_not_make_moving_chains_still(chains, odd_draw):
    """The row differs only in a draw that the split into halves leaves out."""
    traces = np.random.default_rng(0).normal(size=(4, chains, 319))
    traces[1] = 1
    traces[1, 0, odd_draw] = 0.9999999
    found = chain_diagnostics(traces[0], traces[1:])
    assert found["rhat_predictions"] < 1.05
    assert convergence_warnings(found, chains) == []


def test_a_row_with_two_values_has_an_rhat_and_one_that_stands_apart_is_a_disagreement():
    rng = np.random.default_rng(0)
    traces = rng.normal(size=(3, 2, 200))
    traces[1] = rng.permutation(np.arange(400) % 2).reshape(2, 200)
    assert chain_diagnostics(traces[0], traces[1:])["rhat_predictions"] < 1.05
    traces[1] = [[0], [1]]
    (warning,) = convergence_warnings(chain_diagnostics(traces[0], traces[1:]), 2)
    assert "chains disagree" in warning.text
