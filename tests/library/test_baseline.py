"""The constant or linear model that runs are compared with."""

import tracemalloc

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.linear_model import BayesianRidge, LogisticRegressionCV
from sklearn.metrics import log_loss

from bdlrun.baseline import Baseline


def linear_rows(rows, features, classes=0, signal=2.0, seed=0):
    """Training inputs and targets, and 2,000 test rows of both. The noise has a deviation of 1."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows + 2000, features))
    means = x @ rng.normal(size=(features, classes or 1)) * signal / features**0.5
    if classes:
        y = (means + rng.gumbel(size=means.shape)).argmax(1)
    else:
        y = means[:, 0] + rng.normal(size=len(x))
    return x[:rows], y[:rows], x[rows:], y[rows:]


def nll(baseline, x, y):
    return -baseline.likelihood.log_prob(baseline.outputs(x), torch.as_tensor(y)).mean().item()


@pytest.mark.parametrize(("rows", "features"), [(300, 5), (100, 60), (80, 120)])
def test_regression_is_as_good_as_bayesian_ridge(rows, features):
    gaps = []
    for seed in range(20):
        x, y, new_x, new_y = linear_rows(rows, features, seed=seed)
        baseline = Baseline.fit(x, y, 0)
        peer = stats.norm(*BayesianRidge().fit(x, y).predict(new_x, return_std=True))
        assert baseline.outputs(new_x).dtype == torch.float64
        gaps.append(nll(baseline, new_x, new_y) + peer.logpdf(new_y).mean())
    assert np.mean(gaps) < 0.03


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("classes", [2, 5])
def test_classification_is_as_good_as_tuned_logistic_regression(classes):
    x, y, new_x, new_y = linear_rows(300, 20, classes)
    peer = LogisticRegressionCV(scoring="neg_log_loss").fit(x, y).predict_proba(new_x)
    assert nll(Baseline.fit(x, y, classes), new_x, new_y) < log_loss(new_y, peer) + 0.02


@pytest.mark.parametrize(("classes", "entropy"), [(0, stats.norm.entropy()), (3, np.log(3))])
def test_noise_gets_the_constant(classes, entropy):
    x, y, new_x, new_y = linear_rows(400, 30, classes, signal=0)
    baseline = Baseline.fit(x, y, classes)
    assert baseline.name == "constant"
    assert nll(baseline, new_x, new_y) == pytest.approx(entropy, abs=0.04)


def test_units_change_nothing():
    x, y, new_x, new_y = linear_rows(100, 3)
    units = np.array([1e-6, 1, 1e6])
    scaled = Baseline.fit((x + 1e3) * units, 1e5 * y + 1e9, 0)
    expected = nll(Baseline.fit(x, y, 0), new_x, new_y) + np.log(1e5)
    assert nll(scaled, (new_x + 1e3) * units, 1e5 * new_y + 1e9) == pytest.approx(expected)


@pytest.mark.parametrize("classes", [0, 2])
def test_copies_of_rows_do_not_make_it_overconfident(classes):
    x, y, new_x, new_y = linear_rows(60, 100, classes, signal=1)
    once = nll(Baseline.fit(x, y, classes), new_x, new_y)
    thrice = Baseline.fit(np.tile(x, (3, 1)), np.tile(y, 3), classes)
    assert nll(thrice, new_x, new_y) == pytest.approx(once, abs=0.03)


def test_rows_that_agree_by_chance_all_count():
    rng = np.random.default_rng(0)
    x = rng.integers(2, size=(1000, 1))
    y = x[:, 0] ^ (rng.random(1000) < 0.1)
    probs = Baseline.fit(x.astype(float), y, 2).outputs(np.array([[0.0], [1.0]])).softmax(-1)
    np.testing.assert_allclose(probs[:, 1], [0.1, 0.9], atol=0.03)


@pytest.mark.parametrize("classes", [0, 2])
def test_a_row_of_weight_zero_plays_no_part(classes):
    x, y, new_x, _ = linear_rows(100, 3, classes)
    weights = np.append(np.ones(100), 0)
    padded = Baseline.fit(np.vstack([x, np.full(3, 1e30)]), np.append(y, 10**9), classes, weights)
    assert torch.equal(padded.outputs(new_x), Baseline.fit(x, y, classes).outputs(new_x))


def test_heavy_rows_count_for_more():
    x, y, new_x, new_y = linear_rows(400, 2)
    is_right = np.arange(400) < 200
    baseline = Baseline.fit(x, np.where(is_right, y, -y), 0, np.where(is_right, 1000, 1))
    assert nll(baseline, new_x, new_y) < stats.norm.entropy() + 0.05


def test_separable_and_absent_classes_have_a_finite_nll():
    x = np.linspace(-1, 1, 40)[:, None]
    baseline = Baseline.fit(x, (x[:, 0] > 0).astype(int), 3)
    assert baseline.name == "linear"
    assert nll(baseline, np.zeros((1, 1)), [2]) < 15
    assert np.isfinite(nll(baseline, np.array([[1e6]]), [0]))


@pytest.mark.parametrize("classes", [0, 2])
def test_several_targets_do_as_well_as_each_alone(classes):
    x, y, new_x, new_y = linear_rows(300, 4, classes)
    both, new_both = np.stack([y, 1 - y], 1), np.stack([new_y, 1 - new_y], 1)
    alone = nll(Baseline.fit(x, y, classes), new_x, new_y)
    together = nll(Baseline.fit(x, both, classes), new_x, new_both)
    assert together == pytest.approx(2 * alone, abs=0.01)


@pytest.mark.parametrize("rows", [1, 2, 5])
@pytest.mark.parametrize("classes", [0, 2])
def test_very_few_rows_have_a_finite_nll(rows, classes):
    x, y, new_x, new_y = linear_rows(rows, 3, classes)
    assert np.isfinite(nll(Baseline.fit(x, y, classes), new_x, new_y))


def test_ids_get_the_constant():
    ids = np.arange(200)[:, None]
    assert Baseline.fit(ids, ids[:, 0] * 1.0, 0).name == "constant"
    assert Baseline.fit(ids * 1.0, ids[:, 0] * 1.0, 0).name == "linear"


def test_large_images_take_bounded_memory():
    images = np.broadcast_to(np.uint8(1), (5000, 3, 224, 224))
    tracemalloc.start()
    baseline = Baseline.fit(images, np.arange(5000) % 2, 2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert baseline.outputs(images).shape == (5000, 2)
    assert peak < 1e7


def test_the_subset_of_many_rows_is_random_and_repeats():
    x, y, new_x, new_y = linear_rows(120_000, 1)
    order = np.argsort(y)
    first, second = (Baseline.fit(x[order], y[order], 0) for _ in range(2))
    assert torch.equal(first.outputs(new_x), second.outputs(new_x))
    means = first.likelihood.distribution(first.outputs(new_x)).mean.numpy()
    assert abs(np.mean(means - new_y)) < 0.06


def test_rare_categories_do_not_outweigh_a_common_one():
    rng = np.random.default_rng(0)
    rare, common = np.eye(200)[rng.integers(200, size=2300)], rng.integers(2, size=2300)
    x, y = np.c_[common, rare], 3 * common + rng.normal(size=2300)
    assert nll(Baseline.fit(x[:300], y[:300], 0), x[300:], y[300:]) < stats.norm.entropy() + 0.1
