"""Distances between mixtures, against sums over a fine grid."""

import numpy as np
import pytest
import torch
from scipy import stats

from bdlrun import likelihoods
from bdlrun.metrics.predictive import predict
from bdlrun.metrics.scorers import scorer_for
from bdlrun.preprocessing.scaling import Scaling

RNG = np.random.default_rng(0)
LINE = np.linspace(-60, 60, 60_001)


def table(likelihood, outputs):
    """Of one row, from each draw's outputs."""
    scorer = scorer_for(likelihood, Scaling(), ())
    outputs = torch.tensor(np.array(outputs, float).reshape(len(outputs), 1, -1))
    return scorer, predict(scorer, [outputs], 1, len(outputs)).cdfs


def summed(first, second, points):
    gap = first - second
    w1 = np.abs(gap[:-1]) @ np.diff(points)
    return {"w1": w1, "total_variation": np.abs(np.diff(gap, prepend=0)).sum() / 2}


@pytest.mark.parametrize(
    ("ours", "theirs", "noise"),
    [
        ([0.0], [0.02], 1.0),
        ([0.0], [30.0], 0.5),
        (RNG.normal(size=50), RNG.normal(size=60), 0.5),
        (RNG.normal(size=10), RNG.normal(size=100), 0.05),
        ([0.3], RNG.normal(size=100), 0.01),
    ],
    ids=["close", "far apart", "smooth", "separate peaks", "one narrow peak"],
)
@pytest.mark.parametrize("df", [None, 3.0])
def test_they_are_the_integrals(ours, theirs, noise, df):
    if df:
        likelihood = likelihoods.StudentT(noise_std=noise, df=df)
        noise_law = stats.t(df, scale=noise * (1 - 2 / df) ** 0.5)
    else:
        likelihood, noise_law = likelihoods.Gaussian(noise_std=noise), stats.norm(scale=noise)
    (scorer, first), (_, second) = table(likelihood, ours), table(likelihood, theirs)
    around = noise_law.cdf(LINE)
    cdfs = (
        np.mean([np.interp(LINE - m, LINE, around) for m in draws], 0) for draws in (ours, theirs)
    )
    found = scorer.distances(first, second)
    for name, value in summed(*cdfs, LINE).items():
        assert found[name] == pytest.approx(value, rel=0.03, abs=1e-3)


@pytest.mark.parametrize("rate", [0.1, 4, 5000])
def test_those_of_counts_are_the_sums(rate):
    ours, theirs = np.log(rate) + RNG.normal(size=(2, 20)) / (1 + rate) ** 0.5
    (scorer, first), (_, second) = (table(likelihoods.Poisson(), draws) for draws in (ours, theirs))
    counts = np.arange(10_000)
    cdfs = (stats.poisson.cdf(counts, np.exp(draws)[:, None]).mean(0) for draws in (ours, theirs))
    found = scorer.distances(first, second)
    for name, value in summed(*cdfs, counts).items():
        assert found[name] == pytest.approx(value, rel=0.02)


def test_w2_of_two_gaussians():
    scorer, first = table(likelihoods.Gaussian(noise_std=1.0), [0.0])
    second = table(likelihoods.Gaussian(noise_std=1.4), [0.3])[1]
    assert scorer.distances(first, second)["w2"] == pytest.approx(0.5, rel=0.005)


def test_pooled_tables_are_the_table_of_all_their_draws():
    means, likelihood = RNG.normal(size=(4, 30)), likelihoods.Gaussian(noise_std=0.3)
    scorer, whole = table(likelihood, means.ravel())
    pooled = scorer.pooled([table(likelihood, draws)[1] for draws in means])
    found = scorer.distances(whole, pooled)
    assert found["w1"] < 0.001
    assert max(found.values()) < 0.01
