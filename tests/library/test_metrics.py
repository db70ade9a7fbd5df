import numpy as np
import pytest
import torch
from scipy import stats

from bdlrun import metrics
from bdlrun.errors import UsageError

P = torch.tensor([[0.5, 0.3, 0.2], [0.1, 0.1, 0.8]], requires_grad=True)
Q = [[0.2, 0.6, 0.2], [0.0, 0.0, 1.0]]


def test_tensors_arrays_and_lists_serve_alike():
    assert (metrics.agreement(P, Q), metrics.accuracy(P, torch.tensor([0.0, 1.0]))) == (0.5, 0.5)
    assert metrics.total_variation(P, np.array(Q)) == pytest.approx(0.25)
    a, b = (np.random.default_rng(n).normal(n, 1, (3, 40 + n)) for n in (0, 1))
    expected = np.mean([*map(stats.wasserstein_distance, a, b)])
    assert metrics.wasserstein(torch.tensor(a), b) == pytest.approx(expected)
    assert metrics.wasserstein(a, a + 2, order=2) == pytest.approx(2)
    assert metrics.coverage(torch.linspace(0, 1, 101).expand(2, -1), [0.5, 0.99]) == 0.5
    assert metrics.wasserstein(np.zeros((1, 2), np.uint8), torch.ones(1, 2).byte()) == 1
    assert metrics.rmse(torch.zeros(2).bfloat16(), [3, -3]) == 3


def test_chains_are_judged():
    chains = np.random.default_rng(0).normal(size=(4, 500))
    assert metrics.rhat(chains) < 1.01 < 1.3 < metrics.rhat(chains + np.arange(4)[:, None])
    assert metrics.ess(chains.cumsum(1)) < 50 < 1500 < metrics.ess(chains)


@pytest.mark.parametrize(
    ("score", "arguments", "words"),
    [
        (metrics.rmse, (torch.zeros(5, 1), torch.zeros(5)), r"predictions has the shape \[5, 1\]"),
        (metrics.crps, (torch.zeros(100, 5), torch.zeros(5)), r"Give it as \[100 rows\]"),
        (metrics.total_variation, (P, Q[:1]), "q has the shape"),
        (metrics.total_variation, (P.log(), Q), "logits"),
        (metrics.negative_log_likelihood, (P, [0, -1]), "from 0 to 2"),
        (metrics.coverage, (torch.zeros(2, 9), [0, np.nan]), "missing values"),
        (metrics.rhat, (torch.zeros(2, 100),), "which vary"),
    ],
)
def test_what_would_give_a_wrong_number_is_refused(score, arguments, words):
    with pytest.raises(UsageError, match=words):
        score(*arguments)
