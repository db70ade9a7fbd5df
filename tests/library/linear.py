"""A linear model whose posterior is known, for any row weights."""

import warnings

import numpy as np
import torch
from torch import nn

import bdlrun
from bdlrun.errors import InferenceWarning
from bdlrun.methods import HMC, SGLD, Laplace

ROWS, NOISE, VARIANCE = 96, 0.5, 0.05
_rng = np.random.default_rng(0)
X = torch.tensor(_rng.normal(size=(ROWS, 2)), dtype=torch.float32)
Y = X @ torch.tensor([1.0, -0.5]) + 0.3 + NOISE * torch.tensor(_rng.normal(size=ROWS)).float()
# They favour the rows that lie above the line, so that ignoring them shows in the mean.
WEIGHTS = np.where(X @ torch.tensor([1.0, -0.5]) + 0.3 < Y, 3.0, 0.5)
EXACT_METHODS = {
    "hmc": HMC(iterations=250, warmup=50, leapfrog_steps=3, chains=4),
    "sgld": SGLD(budget=1600, chains=4, batch_size=48),
    "laplace": Laplace(budget=90, chains=1, draws=2000, batch_size=None, arrival="extra"),
}


class TwoInputs(nn.Module):
    """The same model, with its second column looked up by a whole number."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 1)
        self.register_buffer("values", X[:, 1:].clone())

    def forward(self, first, row):
        return self.linear(torch.cat([first, self.values[row]], 1))


def sampled(data, method, module=None, **keys):
    keys = {"prior": bdlrun.priors.Gaussian(variance=VARIANCE), "start": "fresh"} | keys
    likelihood = bdlrun.likelihoods.Gaussian(noise_std=NOISE)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", InferenceWarning)
        return bdlrun.sample(module or nn.Linear(2, 1), data, method, likelihood=likelihood, **keys)


def exact(weights=1.0):
    design = np.c_[X.numpy(), np.ones(ROWS)]
    weighted = design.T * weights / NOISE**2
    covariance = np.linalg.inv(weighted @ design + np.eye(3) / VARIANCE)
    return covariance @ weighted @ Y.numpy(), np.diag(covariance)


def errors(posterior, weights=1.0):
    """The mean's worst error in deviations, and the variance over the exact one."""
    (mean, variance), theta = exact(weights), posterior.theta.numpy()
    return np.abs((theta.mean(0) - mean) / variance**0.5).max(), np.mean(theta.var(0) / variance)


def assert_exact(posterior, weights=1.0, temperature=1.0):
    off, ratio = errors(posterior, weights)
    assert off < 0.35
    assert 0.8 < ratio / temperature < 1.25
