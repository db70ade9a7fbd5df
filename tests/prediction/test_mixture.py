import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.stats import norm

from bdlrun.likelihoods import Gaussian


def mixture_quantile(means, stds, level):
    return Gaussian(noise_std=None).mixture_quantile(np.stack([means, stds]), level)


@pytest.mark.parametrize("level", [0.0005, 0.05, 0.51, 0.95])
def test_quantiles_match_a_root_finder_on_spiky_mixtures(level):
    random = np.random.default_rng(0)
    means, stds = random.normal(0, 5, (30, 7)), 10 ** random.uniform(-6, 1, (30, 7))
    expected = [
        brentq(lambda x, m=m, s=s: norm.cdf(x, m, s).mean() - level, -200, 200, xtol=1e-13)
        for m, s in zip(means, stds, strict=True)
    ]
    found = mixture_quantile(means, stds, level)
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert mixture_quantile(means[3:4], stds[3:4], level)[0] == found[3]


def test_one_draw_gives_the_gaussian_quantile():
    found = mixture_quantile(np.array([[2.0]]), np.array([[3.0]]), 0.95)
    assert found[0] == pytest.approx(norm.ppf(0.95, 2, 3))
