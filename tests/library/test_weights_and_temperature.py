from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import bdlrun
from bdlrun import methods, priors
from bdlrun.errors import UsageError
from bdlrun.priors.density import density_on
from bdlrun.settings.conf_folder import method_class
from tests.library.linear import EXACT_METHODS, ROWS, WEIGHTS, X, Y, assert_exact, errors, sampled
from tests.problems import BRIEF, all_draws, make_problem, random_dataset

OTHER_EXACT = {
    "mclmc": methods.MCLMC(budget=12_000, chains=4),
    "gibbs": methods.Gibbs(sweeps=500, chains=8, block_size=1),
    "smc": methods.SMC(particles=256, chains=2, leapfrog_steps=3),
    "ae": methods.AE(
        budget=600, epochs=2, holdout=0, batch_size=None, perturb_targets=True, arrival="extra"
    ),
}
METHODS = EXACT_METHODS | OTHER_EXACT


@pytest.mark.parametrize("name", METHODS)
def test_row_weights_give_their_closed_form(name):
    posterior = sampled((X, Y), METHODS[name], row_weights=WEIGHTS)
    assert_exact(posterior, WEIGHTS)
    assert errors(posterior)[0] > 3


@pytest.mark.parametrize("name", METHODS)
def test_halving_the_temperature_halves_the_variance(name):
    posterior = sampled((X, Y), replace(METHODS[name], temperature=0.5))
    assert_exact(posterior, temperature=0.5)
    assert "tempered" in dict(posterior.notes)


@pytest.mark.parametrize(("weight", "batch_size"), [(0.02, 48), (10, 48), (300, None)])
def test_the_tuned_step_follows_the_scale_of_the_weights(weight, batch_size):
    method = replace(METHODS["sgld"], batch_size=batch_size)
    posterior = sampled((X, Y), method, row_weights=np.full(ROWS, weight))
    off, ratio = errors(posterior, weight)
    assert off < 0.5
    assert 0.7 < ratio < 1.4


@pytest.mark.parametrize("name", ["swag", "vi", "ivon", "sae", "map", "deep_ensemble", "sghmc"])
def test_the_other_methods_follow_the_weights_too(name):
    keys = {"map": {}, "sae": {"budget": 110, "chains": 1}}.get(name, {"budget": 400})
    keys |= {"holdout": 0} if hasattr(method_class(name), "holdout") else {}
    posterior = sampled((X, Y), method_class(name)(**keys), row_weights=WEIGHTS)
    assert errors(posterior, WEIGHTS)[0] < 1 < 3 < errors(posterior)[0]


def weighted_and_repeated(model, inputs):
    data = random_dataset(classes=3, shape=inputs)
    counts = np.arange(len(data.train)) % 3
    repeated = replace(data, train=data.train.take(np.arange(len(counts)).repeat(counts)))
    weighted = replace(data, train=replace(data.train, weights=counts.astype(float)))
    return [make_problem(each, model()) for each in (weighted, repeated)]


def convolutional():
    pooled = nn.Conv2d(1, 2, 3), nn.Tanh(), nn.AvgPool2d(2)
    return nn.Sequential(*pooled, nn.Flatten(), nn.Linear(8, 3))


@pytest.mark.parametrize(
    ("model", "shape", "route"),
    [
        (lambda: nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)), (4,), "MLP kernel"),
        (convolutional, (1, 6, 6), "convolution kernel"),
        (lambda: nn.Sequential(nn.Linear(4, 5), nn.Mish(), nn.Linear(5, 3)), (4,), "autograd"),
    ],
)
def test_a_weight_of_two_is_a_repeated_row_on_every_route(model, shape, route):
    weighted, repeated = weighted_and_repeated(model, shape)
    theta = weighted.initial(0, [0, 1])
    assert route in weighted.full_gradients(2).route.description
    expected = repeated.value_and_gradient(theta)
    torch.testing.assert_close(weighted.value_and_gradient(theta), expected, rtol=1e-4, atol=1e-4)
    in_a_batch = weighted.value_and_gradient(theta, torch.arange(weighted.rows).flip(0))
    torch.testing.assert_close(in_a_batch, expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(weighted.log_posterior(theta), expected[0], rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("engine", ["compiled", "torch"])
def test_a_weight_of_two_is_a_repeated_row_for_gibbs(engine):
    def model():
        return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))

    method = methods.Gibbs(
        sweeps=8, engine=engine, proposal_variance=0.1, adapt=False, arrival="none"
    )
    draws = [all_draws(method.bind(each, 0))[0] for each in weighted_and_repeated(model, (4,))]
    np.testing.assert_allclose(*draws, atol=1e-6)


@pytest.mark.parametrize("temperature", [0.4, 3.0])
@pytest.mark.parametrize(
    "prior",
    [
        priors.Gaussian(variance=0.3, scaling="fan_in"),
        priors.Laplace(variance=0.3),
        priors.StudentT(variance=0.3),
        priors.Custom.of_any(torch.distributions.Cauchy(0.2, 1.0)),
    ],
    ids=lambda prior: prior.kind,
)
def test_a_tempered_prior_is_the_plain_one_to_a_power(prior, temperature):
    plain = density_on(make_problem(random_dataset()).network, prior)
    tempered, (a, b) = plain.tempered(temperature), torch.randn(2, len(plain.mean))
    expected = plain.log_ratio(a, b) / temperature
    torch.testing.assert_close(tempered.log_ratio(a, b), expected, rtol=1e-4, atol=1e-5)
    slopes = torch.zeros(2, len(a))
    plain.add_gradient(slopes[0], a, 1 / temperature, None)
    tempered.add_gradient(slopes[1], a, 1.0, None)
    torch.testing.assert_close(slopes[0], slopes[1], rtol=1e-4, atol=1e-5)


def test_a_tempered_prior_is_drawn_from_exactly_or_refused():
    network = make_problem(random_dataset()).network
    tempered = density_on(network, priors.Laplace(variance=2.0)).tempered(0.5)
    draws = tempered.marginal(20_000).sample(np.random.default_rng(0))
    assert stats.kstest(draws, stats.laplace(0, 0.5).cdf).pvalue > 0.001
    with pytest.raises(UsageError, match="cannot be drawn from"):
        sampled((X, Y), methods.SMC(temperature=0.5), prior=torch.distributions.Cauchy(0.0, 1.0))


def test_every_method_with_a_spread_has_a_temperature():
    without = {kind for kind in BRIEF if not hasattr(method_class(kind)(), "temperature")}
    assert without == {"map", "deep_ensemble"}


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (np.r_[1, -2, np.ones(ROWS - 2)], "has -2 for row 1"),
        (np.r_[np.nan, np.ones(ROWS - 1)], "has nan for row 0"),
        (np.ones(ROWS - 1), "one weight for each row"),
        (np.zeros(ROWS), "Every training row has the weight 0"),
    ],
)
def test_bad_weights_are_refused(weights, message):
    with pytest.raises(UsageError, match=message):
        sampled((X, Y), METHODS["hmc"], row_weights=weights)


def test_a_fit_with_weights_is_one_with_repeated_rows_even_in_its_scale(tmp_path):
    counts, test = torch.arange(ROWS) % 3, (X[:5], Y[:5])
    keys = ["method=laplace", "method.budget=200", "method.batch_size=null", "reference=none"]
    keys += ["likelihood.noise_std=0.5", "model.start=fresh", "report.enabled=false"]
    keys += [f"output_dir={tmp_path}"]
    weighted = bdlrun.fit(nn.Linear(2, 1), X, Y, *keys, test=test, row_weights=counts)
    rows = torch.arange(ROWS).repeat_interleave(counts)
    repeated = bdlrun.fit(nn.Linear(2, 1), X[rows], Y[rows], *keys, test=test)
    for name in ("mean", "std"):
        found, expected = (each.predictions()[name] for each in (weighted, repeated))
        np.testing.assert_allclose(found, expected, atol=2e-3)


@pytest.mark.parametrize("curvature", ["full", "kronecker"])
def test_laplace_with_many_classes_is_near_its_exact_curvature(curvature):
    labels = torch.arange(400) % 40
    inputs = torch.randn(40, 4)[labels] + 0.5 * torch.randn(400, 4)
    module, weights, found = nn.Linear(4, 40), 1 + labels % 3, []
    for directions, budget in ((16, 16 + 70), (None, 40 + 70)):
        method = methods.Laplace(
            budget=budget, chains=1, curvature=curvature, directions=directions, draws=4000
        )
        posterior = bdlrun.sample(module, (inputs, labels), method, row_weights=weights)
        found.append(posterior(inputs[:40]).log_softmax(-1).std(0))
    assert (found[0] / found[1]).mean() == pytest.approx(1, abs=0.02)
    assert (found[0] / found[1]).std() < 0.04
