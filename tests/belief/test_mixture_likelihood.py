"""The mixture's probabilities, moments, quantiles and kernel, against quadrature and autograd."""

import numpy as np
import pytest
import torch
from scipy import integrate, stats

from bdlrun import likelihoods, priors
from bdlrun.core.network.mlp import mlp
from bdlrun.core.rows import Rows
from bdlrun.likelihoods.mixture import log_mean_density
from bdlrun.likelihoods.predictive import PredictiveMixture
from bdlrun.likelihoods.recording import Recording
from bdlrun.likelihoods.target_map import TargetMap
from bdlrun.likelihoods.warp import Warp
from bdlrun.problem import Problem

ROWS = 400
TARGETS = {
    "long tail": lambda rng: rng.lognormal(0, 1.2, ROWS),
    "claims": lambda rng: (rng.random(ROWS) > 0.2) * rng.lognormal(3, 1, ROWS).round(2),
    "counts": lambda rng: rng.negative_binomial(1, 0.3, ROWS).astype(float),
    "rare events": lambda rng: rng.poisson(0.1, ROWS).astype(float),
    "percentages": lambda rng: (95 - rng.exponential(15, ROWS) + 12).clip(0, 100).round(1),
    "a pile inside": lambda rng: np.where(rng.random(ROWS) < 0.3, 1.5, rng.normal(size=ROWS)),
    "plain": lambda rng: rng.normal(size=ROWS),
}


def standardised_with_map(name):
    targets = TARGETS[name](np.random.default_rng(0))
    recording = Recording.of(targets).standardised(targets.mean(), targets.std())
    targets = (targets - targets.mean()) / targets.std()
    return targets, TargetMap.fitted(targets, recording, Warp.fitted(targets, recording))


def some_outputs(*shape):
    generator = torch.Generator().manual_seed(0)
    return 0.7 * torch.randn(*shape, 9, dtype=torch.float64, generator=generator) - 0.3


@pytest.mark.parametrize("centre", [0.0, -0.7, 3.0, -12.0, 40.0])
@pytest.mark.parametrize("width", [0.0, 1e-5, 0.01, 0.09, 0.11, 1.0, 30.0])
def test_mean_density_of_an_interval_matches_quadrature(centre, width):
    a, b = centre - width / 2, centre + width / 2
    nearest = stats.norm.logpdf(np.clip(0, a, b))
    relative = lambda u: np.exp(stats.norm.logpdf(a + u * width) - nearest)  # noqa: E731
    expected = nearest + np.log(integrate.quad(relative, 0, 1, limit=200)[0])
    ends = torch.tensor([a, b], dtype=torch.float64, requires_grad=True)
    found = log_mean_density(*ends)
    assert found.item() == pytest.approx(expected, abs=1e-6)
    assert torch.autograd.grad(found, ends)[0].isfinite().all()


@pytest.mark.parametrize("name", TARGETS)
def test_moments_cdf_and_samples_match_quadrature_over_the_latent_value(name):
    targets, target_map = standardised_with_map(name)
    likelihood = likelihoods.Mixture().with_maps([target_map])
    mixture = likelihood.distribution(some_outputs(1))
    latent = torch.linspace(-14, 14, 400_001, dtype=torch.float64)
    densities = stats.norm.pdf(latent, mixture.means, mixture.stds)
    mass = (mixture.log_weights.exp().numpy() * densities).sum(0) * 28 / 400_000
    values = target_map.target_of(latent).numpy()
    mean = mass @ values
    variance = mass @ (values - mean) ** 2
    # Rounding is averaged away from the piles, which moves a moment by a little of a step.
    slack = 1e-4 + 0.02 * target_map.recording.step**2
    assert mixture.mean.item() == pytest.approx(mean, abs=slack)
    assert mixture.variance.item() == pytest.approx(variance, abs=5 * slack)
    for target in targets[:12]:
        found = mixture.cdf(torch.tensor([target])).item()
        assert found == pytest.approx(mass[values <= target + 1e-9].sum(), abs=2e-4)
    samples = mixture.sample((40_000,))
    assert samples.mean().item() == pytest.approx(mean, abs=4 * (variance / 40_000) ** 0.5)


@pytest.mark.parametrize("name", ["claims", "counts", "rare events", "percentages"])
def test_probabilities_of_all_recordable_targets_add_up_to_one(name):
    _, target_map = standardised_with_map(name)
    recording = target_map.recording
    grid = torch.arange(
        recording.low, min(60, recording.limits[1] + 1e-9), recording.step, dtype=float
    )
    likelihood = likelihoods.Mixture().with_maps([target_map])
    probabilities = likelihood.log_prob(some_outputs(1), grid).exp() * recording.step
    assert probabilities.sum().item() == pytest.approx(1, abs=1e-4)


def test_density_on_a_warped_scale_integrates_to_the_mass_above_the_bound():
    _, target_map = standardised_with_map("long tail")
    assert not target_map.warp.is_identity
    mixture = likelihoods.Mixture().with_maps([target_map]).distribution(some_outputs(1))
    low = target_map.recording.low
    grid = low + torch.logspace(-7, 2.5, 200_000, dtype=torch.float64)[:, None]
    integral = torch.trapezoid(mixture.log_prob(grid).exp()[:, 0], grid[:, 0])
    assert integral.item() == pytest.approx(1 - mixture.cdf(grid[0]).item(), abs=1e-4)


@pytest.mark.parametrize("name", TARGETS)
def test_quantiles_invert_the_cdf_and_stay_within_the_bounds(name):
    _, target_map = standardised_with_map(name)
    predictive = PredictiveMixture(
        likelihoods.Mixture().with_maps([target_map]), some_outputs(5, 7)
    )
    low, high = target_map.recording.limits
    for level in (0.001, 0.3, 0.95):
        quantiles = predictive.icdf(level)
        assert ((low - 1e-9 <= quantiles) & (quantiles <= high + 1e-9)).all()
        assert (predictive.cdf(quantiles) >= level - 1e-6).all()
        assert (predictive.cdf(quantiles - 1e-5) <= level + 1e-6).all()


def test_no_density_spikes_on_a_tie():
    targets, target_map = standardised_with_map("counts")
    likelihood = likelihoods.Mixture(components=1).with_maps([target_map])
    targets = torch.tensor(targets)
    outputs = torch.stack([target_map.warp(targets)[0], torch.full_like(targets, -30)], 1)
    assert likelihood.log_prob(outputs, targets).max() <= -np.log(target_map.recording.step) + 1e-9


def test_a_component_of_little_weight_cannot_carry_the_mean_off():
    targets, target_map = standardised_with_map("claims")
    likelihood = likelihoods.Mixture().with_maps([target_map])
    outputs = torch.tensor([[0.0, 0, 300, 0, 0, 50, 0, 0, -5]], dtype=torch.float64)
    tame = likelihood.distribution(outputs * torch.tensor([1, 1, 0, 1, 1, 0, 1, 1, 1])).mean
    assert 0 < (likelihood.distribution(outputs).mean - tame).item() < 0.01 * targets.max()


def test_a_target_beyond_an_inferred_bound_is_unlikely_but_possible():
    _, target_map = standardised_with_map("counts")
    likelihood = likelihoods.Mixture().with_maps([target_map])
    beyond = torch.tensor([target_map.recording.low - target_map.recording.step])
    assert -40 < likelihood.log_prob(some_outputs(1), beyond).item() < -10


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("long tail", (0, None, 0)),
        ("claims", (0, None, 0.01)),
        ("counts", (0, None, 1)),
        ("percentages", (0, 100, 0.1)),
        ("plain", (None, None, 0)),
    ],
)
def test_bounds_and_step_are_read_off_the_targets(name, expected):
    recording = Recording.of(TARGETS[name](np.random.default_rng(0)))
    assert (recording.low, recording.high) == expected[:2]
    assert recording.step == pytest.approx(expected[2])


def test_an_even_grid_that_reaches_a_bound_is_no_heap_on_it():
    grid = np.repeat(np.linspace(0.96, 1, 41), 10)
    assert Recording.of(grid).high == 1
    assert not Recording.of(grid).has_heap(grid)
    heaped = np.r_[grid, np.ones(25)]
    assert Recording.of(heaped).has_heap(heaped)


def test_chance_ties_on_a_small_table_seldom_make_a_bound():
    rng = np.random.default_rng(0)
    highs = [Recording.of(rng.integers(20, 70, 100)).high for _ in range(300)]
    assert np.mean([high is not None for high in highs]) < 0.01


def test_one_of_several_targets_has_the_distribution_that_was_fitted():
    maps = [standardised_with_map(name)[1] for name in ("percentages", "rare events")]
    several, outputs = (
        likelihoods.Mixture().with_maps(maps).for_targets(0, 2),
        8 * some_outputs(5, 2),
    )
    joint = several.distribution(outputs.mT.flatten(1))
    for index in range(2):
        alone = several.of_target(index).distribution(outputs[:, index])
        torch.testing.assert_close(alone.stddev, joint.stddev[:, index])


def test_the_warp_evens_out_a_long_tail_and_goes_on_straight():
    targets, target_map = standardised_with_map("long tail")
    warp = target_map.warp
    assert stats.skew(targets) > 3
    assert abs(stats.skew(warp(torch.tensor(targets))[0])) < 0.3
    far = warp.inverse(torch.tensor([10.0, 20.0, 30.0], dtype=torch.float64))[0]
    assert far.diff(n=2).item() == pytest.approx(0, abs=1e-8)
    assert standardised_with_map("plain")[1].warp.is_identity


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"components": 1},
        {"components": 1, "noise_std": "shared"},
        {"components": 1, "noise_std": 0.05},
    ],
)
@pytest.mark.parametrize("names", [["claims"], ["counts"], ["long tail"], ["percentages", "plain"]])
def test_the_kernel_gives_autograds_value_and_gradient(keys, names):
    columns, maps = zip(*map(standardised_with_map, names), strict=True)
    likelihood = likelihoods.Mixture(**keys).with_maps(maps).for_targets(0, len(names))
    rng = np.random.default_rng(0)
    rows = Rows(
        rng.normal(size=(ROWS, 3)).astype("float32"),
        np.stack(columns, 1).squeeze(),
        weights=rng.uniform(0, 2, ROWS),
    )
    network = mlp((3,), [8], "tanh", likelihood.model_outputs)
    prior = priors.Gaussian(variance=0.5)
    problem = Problem.build(rows, network, prior, likelihood, torch.device("cpu"))
    gradients = problem.full_gradients(4)
    assert "kernel" in gradients.route.description
    # The widest draws reach the confines of the components.
    theta = problem.from_prior(0, "test", range(4))
    theta[2:, : problem.size - likelihood.shared_noises] *= 1 + (likelihood.outputs > 4)
    theta.requires_grad_()
    expected = problem.log_posterior(theta)
    (slopes,) = torch.autograd.grad(expected.sum(), theta)
    value, gradient = gradients(theta.detach())
    torch.testing.assert_close(value, expected.detach(), rtol=1e-4, atol=1e-2)
    assert ((gradient - slopes).norm(dim=1) < 1e-3 * slopes.norm(dim=1)).all()


@pytest.mark.parametrize("distance", [1e3, 1e5, 4e7])
def test_far_in_the_tail_an_interval_has_the_slope_of_its_near_end(distance):
    """A wrong slope there made the check of the kernel fail, and the run ten times as slow."""
    start = torch.tensor(distance, dtype=torch.float64, requires_grad=True)
    log_mean_density(start, start + 100).backward()
    assert start.grad.item() == pytest.approx(-distance - 1 / distance, rel=1e-9)
