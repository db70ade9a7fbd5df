"""Targets are standardised only under a likelihood that can be shifted with them."""

import numpy as np
import pytest
import torch
from torch import distributions as td
from torch.nn.functional import softplus

import bdlrun
from bdlrun import likelihoods, methods, priors
from bdlrun.sklearn import BayesianRegressor
from tests.networks.given import QUIET, codes

pytestmark = pytest.mark.filterwarnings("ignore::bdlrun.errors.InferenceWarning")


def on_a_circle(outputs):
    return td.VonMises(outputs[..., 0], 20.0)


def mixture(outputs):
    logits, means, scales = outputs.chunk(3, -1)
    return td.MixtureSameFamily(td.Categorical(logits=logits), td.Normal(means, softplus(scales)))


class WrappedNormal(td.Normal):
    def log_prob(self, angles):
        turns = [td.Normal.log_prob(self, angles + 2 * np.pi * turn) for turn in range(-3, 4)]
        return torch.stack(turns).logsumexp(0)


class Pinball(td.Laplace):
    """Its long tail is not in the variance that it inherits."""

    def log_prob(self, targets):
        errors = (targets - self.loc) / self.scale
        return -errors * (0.9 - (errors < 0).double())


class InDegrees(td.Normal):
    def log_prob(self, angles):
        return super().log_prob(self.loc + (angles - self.loc + 180) % 360 - 180)


@pytest.mark.parametrize(
    ("function", "outputs", "allows_rescaling"),
    [
        (lambda out: td.Normal(out[..., 0], 0.01), 1, True),
        (lambda out: td.Normal(100 + 10 * out[..., 0], out[..., 1].exp()), 2, True),
        (lambda out: td.Laplace(out[..., 0], softplus(out[..., 1])), 2, True),
        (lambda out: td.StudentT(2.1, out[..., 0], 1.0), 1, True),
        (lambda out: td.Gumbel(out[..., 0], 1.0), 1, True),
        *((mixture, 3 * components, True) for components in (2, 3, 6, 7, 10, 20)),
        (lambda out: Pinball(out[..., 0], 1.0), 1, True),
        (lambda out: td.Normal(3 * out[..., 0].tanh(), 0.3), 1, True),
        (lambda out: WrappedNormal(out[..., 0], 0.25), 1, False),
        (lambda out: InDegrees(out[..., 0], softplus(out[..., 1])), 2, False),
        (on_a_circle, 1, False),
        (lambda out: td.VonMises(out[..., 0], softplus(out[..., 1])), 2, False),
        (lambda out: td.VonMises(torch.atan2(out[..., 0], out[..., 1]), 500.0), 2, False),
        (lambda out: td.Normal(out[..., 0].exp(), 1.0), 1, False),
        (lambda out: td.Normal(out[..., 0], 0.1 + 0.1 * out[..., 0].abs()), 1, False),
        (lambda out: td.Normal(0 * out[..., 0], out[..., 0].exp()), 1, False),
    ],
)
def test_the_likelihoods_behaviour_decides(function, outputs, allows_rescaling):
    chosen = likelihoods.Custom.of(function, outputs=outputs)
    for targets in (1, 2):
        with torch.no_grad():
            assert chosen.for_targets(0, targets).allows_rescaling == allows_rescaling


def test_angles_keep_their_period_in_an_estimator_and_in_a_run():
    inputs = np.zeros((200, 1))
    angles = np.random.default_rng(0).vonmises(3.0, 20, 200)  # some of them wrap around
    chosen = {"method": methods.MAP(epochs=300), "prior": priors.Gaussian(variance=10.0)}
    chosen["likelihood"] = on_a_circle
    expected = np.angle(np.exp(1j * angles).mean())

    regressor = BayesianRegressor(hidden=(), **chosen).fit(inputs, angles)
    module = torch.nn.Linear(1, 1)
    result = bdlrun.fit(module, inputs, angles, *QUIET, test=(inputs, angles), **chosen)
    assert regressor.predict(inputs)[0] == pytest.approx(expected, abs=0.03)
    assert result.predictions()["mean"][0] == pytest.approx(expected, abs=0.03)
    assert "unscaled_targets" in codes(result, "note")
