"""A reference whose chains all miss a mode is mended, and an ordinary one is left alone."""

from pathlib import Path

import numpy as np
import pytest
import torch

from bdlrun import fit
from bdlrun.data import Dataset, Split
from bdlrun.experiment import computing
from bdlrun.experiment.references.choice import choose_reference
from bdlrun.experiment.references.jumping_hmc import JumpingHMC
from bdlrun.experiment.references.modes import Modes
from bdlrun.experiment.references.own import OwnReference
from bdlrun.methods import HMC
from bdlrun.metrics.verdict import reference_warnings
from tests.references.known_answers import (
    Curve,
    Known,
    curve,
    far_bell,
    fast_wave,
    linear,
    shared_mass,
    two_modes,
)

# Short chains leave room for the search in a budget that a test can afford.
BRIEF = (
    "reference_hmc.warmup=40",
    "reference_hmc.leapfrog_steps=4",
    "reference_checked.budget=60000",
    "reference_checked.tolerance=0.03",
)


def made(known, data_dir, *keys, draws=None):
    """The reference, and its true error."""
    config, setup = known.assembled("reference=hmc", f"data_dir={data_dir}", *BRIEF, *keys)
    with computing(config):
        reference = choose_reference(config, setup).get(draws=draws)
    return reference, known.error_of(reference.values, setup.scorer)


def error_without_search(known, data_dir):
    """The true error of the first two rounds, as they are before any mending."""
    config, setup = known.assembled("reference=hmc", f"data_dir={data_dir}", *BRIEF)
    with computing(config):
        values = OwnReference.of(config, setup).first_two_rounds()[1].pooled.values
    return known.error_of(values, setup.scorer)


def with_spare_weights(seed):
    return far_bell(seed, spare=100)


@pytest.mark.parametrize("make", [far_bell, shared_mass, fast_wave, two_modes, with_spare_weights])
def test_chains_that_miss_a_mode_or_its_mass_are_mended_to_agree_with_quadrature(make, tmp_path):
    known = make(0)
    reference, error = made(known, tmp_path)
    assert error_without_search(known, tmp_path) > 0.02
    assert error < 0.01
    assert reference.quality["reference_mended"] == reference.quality["reference_trusted"] == 1


@pytest.mark.parametrize("kind", ["auto", "checked"])
def test_every_kind_of_own_reference_has_the_same_chains_and_the_search(kind, tmp_path):
    known = far_bell(0)
    expected = made(known, tmp_path)[0]
    assert made(known, tmp_path, f"reference={kind}", "method=sae")[0].quality == expected.quality


def test_a_high_mode_without_mass_gets_no_weight(tmp_path):
    # The mode is far higher than any other in likelihood, and has hardly any of the mass.
    reference, error = made(far_bell(0, rows=10), tmp_path, "reference_checked.budget=100000")
    assert error < 0.003
    assert reference.quality["reference_trusted"] == 1


def needle(inputs, place):
    """No draw of the search comes near enough to feel it."""
    return (1 - ((inputs - place) / 0.004) ** 2).clamp(min=0)


@pytest.fixture(scope="module")
def hidden():
    return curve(needle, np.full(200, 7.5), np.ones(200), np.full(3, 7.5))


def test_one_draw_of_a_method_mends_the_reference_for_later_runs_too(hidden, tmp_path):
    assert error_without_search(hidden, tmp_path) > 0.4
    assert not made(hidden, tmp_path, "reference_checked.budget=50000")[0].quality[
        "reference_mended"
    ]
    draws = torch.randn(200, 2)
    draws[77] = torch.tensor([1.0, 7.502])
    reference, error = made(hidden, tmp_path, draws=draws)
    assert error < 0.015
    assert reference.quality["reference_trusted"] == 1
    assert made(hidden, tmp_path)[0].identity == reference.identity


@pytest.mark.parametrize("stored_bytes", [0, 10**6])
def test_a_run_hands_its_draws_to_the_reference(hidden, tmp_path, stored_bytes):
    module, rows = Curve(needle), hidden.dataset
    module.weights.data = torch.tensor([3.0, 7.5])
    # Two rows of the other class are out of the needle's reach, and so change nothing.
    inputs, labels = np.r_[rows.train.inputs, [[50], [50]]], np.r_[rows.train.targets, 0, 0]
    keys = ["method=hmc", "method.iterations=30", "method.leapfrog_steps=3", "reference=hmc"]
    keys += ["prior.variance=1", "dataset.standardize=false", "report.enabled=false", *BRIEF]
    keys += [f"posterior.max_bytes={stored_bytes}", f"data_dir={tmp_path}/data"]
    keys += [f"run_dir={tmp_path}/run"]
    result = fit(module, inputs, labels, *keys, test=(rows.test.inputs, rows.test.targets))
    assert result.metrics["reference_mended"] == 1
    assert result.reference().values == pytest.approx(hidden.truth, abs=0.015)


def network_on(targets_of, rows, width):
    rng = np.random.default_rng(0)
    inputs = rng.uniform(-1.7, 1.7, (rows + 20, 1)).astype(np.float32)
    targets = targets_of(inputs[:, 0]) + 0.1 * rng.standard_normal(rows + 20)
    train, test = Split(inputs[:rows], targets[:rows]), Split(inputs[rows:], targets[rows:])
    layers = torch.nn.Linear(1, width), torch.nn.Tanh(), torch.nn.Linear(width, 1)
    dataset = Dataset(name="arrays", task="regression", train=train, test=test)
    return Known(dataset, torch.nn.Sequential(*layers), [], np.empty(0), np.nan)


def quality_of(known, data_dir, *keys, draws=None):
    config, setup = known.assembled("reference=hmc", f"data_dir={data_dir}", *keys)
    with computing(config):
        return choose_reference(config, setup).get(draws=draws).quality


@pytest.mark.parametrize("width", [1, 3, 20])
def test_symmetric_modes_of_a_network_are_no_missed_ones(width, tmp_path):
    known = network_on(lambda x: np.tanh(2 * x), 40, width)
    keys = "likelihood.noise_std=0.3", "reference_checked.budget=200000"
    # These lead to modes with other signs and in other orders than the chains'.
    quality = quality_of(known, tmp_path, *keys, draws=torch.randn(100, 3 * width + 1))
    assert quality["reference_mended"] == 0
    assert quality["reference_search_passes"] < 0.25 * quality["reference_passes"]
    # Wider networks need longer chains than this to pass R-hat.
    assert quality["reference_trusted"] or width > 1


def test_a_network_whose_chains_take_a_wave_for_noise_is_found_out(tmp_path):
    known = network_on(lambda x: 1.4 * np.sin(9.2 * x), 260, 32)
    quality = quality_of(
        known, tmp_path, "likelihood.noise_std=shared", "reference_checked.budget=400000"
    )
    assert quality["reference_mended"] == 1
    assert quality["reference_rmse"] < 0.6  # A flat line has 1.


def test_a_budget_without_room_for_the_search_is_not_trusted_and_says_so(tmp_path):
    config, setup = linear(0).assembled(f"data_dir={tmp_path}", "reference=hmc", *BRIEF)
    qualities = []
    for budget in (49_000, 70_000):
        config.reference_checked.budget = budget
        with computing(config):
            qualities.append(choose_reference(config, setup).get().quality)
    assert [quality["reference_trusted"] for quality in qualities] == [0, 1]
    (warning,) = reference_warnings(qualities[0] | {"w1": 1.0}, "w1")
    assert "search for missed modes" in warning.text


def test_the_search_is_cached_and_is_made_again_if_its_file_is_damaged(tmp_path):
    known = far_bell(0)
    first = made(known, tmp_path)[0]
    (file,) = Path(tmp_path).rglob("modes-*")
    written = file.stat().st_mtime_ns
    assert made(known, tmp_path)[0].quality == first.quality
    assert file.stat().st_mtime_ns == written
    file.write_bytes(file.read_bytes()[:100])
    assert made(known, tmp_path)[0].quality == first.quality


def test_jumps_keep_the_posterior_even_if_the_modes_are_misjudged():
    problem = two_modes(0).assembled()[1].problem
    grid = torch.cartesian_prod(*[torch.linspace(-4, 4, 161)] * 2)
    exact = problem.log_posterior(grid).softmax(0) @ (grid[:, 0] > 0).double()
    # The widths differ by a factor of two, and the masses favour the lighter mode.
    modes = Modes(
        torch.tensor([[-1.3, 0.0], [1.3, 0.0]]).double(),
        torch.tensor([[0.3, 0.4], [0.6, 0.8]]).double(),
        torch.tensor([0.0, -3.0 if exact > 0.5 else 3.0]).double(),
    )
    hmc = HMC(iterations=60, warmup=20, chains=100, leapfrog_steps=2, arrival="none")
    method = JumpingHMC.of(hmc, modes, torch.tensor([[-1.3, 0.0]])).bind(problem, 0)
    state, signs = method.init(), []
    for _ in range(hmc.iterations):
        state, step = method.step(state)
        signs += [step.draws.theta[:, 0] > 0] if step.draws else []
    assert torch.cat(signs).double().mean() == pytest.approx(exact.item(), abs=0.03)
