"""Gibbs's random numbers as a GPU makes them, here on the CPU."""

import numpy as np
import pytest
import torch
from scipy import stats

from bdlrun.methods import Gibbs
from bdlrun.methods.mcmc.gibbs import counters, random_numbers
from tests.problems import CPU, LinearRegression, all_draws, make_problem, random_dataset


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(random_numbers, "OWN_NUMBERS", ("cpu",))


def test_the_mix_is_splitmix64():
    # The generator's published first outputs for the seed 0.
    found = counters.mix(torch.arange(1, 3) * counters._STEP).numpy().view(np.uint64)
    assert found.tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


def test_streams_are_uniform_unrelated_and_fixed_by_seed_chain_and_position():
    def stream(seed, chains, position):
        return counters.Streams(seed, "test", chains, CPU).uniform(position, 20_000).numpy()

    values = np.concatenate([stream(0, 3, 0), stream(0, 3, 1), stream(1, 3, 0)])
    assert stats.kstest(values.ravel(), "uniform").pvalue > 0.001
    shifted = np.concatenate([values[:, 1:], values[:, :-1]])
    assert np.abs(np.corrcoef(shifted) - np.eye(18)).max() < 0.03
    np.testing.assert_array_equal(stream(0, 1, 1)[0], values[3])


def test_batches_are_stratified_and_repeat_no_row_in_an_epoch():
    dataset = random_dataset(rows=203)
    method = Gibbs(batch_size=40).bind(make_problem(dataset), 0)
    assert "from the device" in method.plan.execution
    epochs = np.array([method.numbers.of(sweep)[2].numpy() for sweep in range(500)])
    assert [len(set(epochs[5:10, chain].ravel())) for chain in (0, 1)] == [200, 200]
    counts = np.eye(3)[dataset.train.targets[epochs]].sum(2)
    assert np.abs(counts - 40 * np.bincount(dataset.train.targets) / 203).max() <= 2
    assert np.bincount(epochs.ravel()).min() > 185
    assert not np.array_equal(epochs[0, 0], epochs[0, 1])


def test_gibbs_still_matches_a_known_posterior():
    linear = LinearRegression.make()
    settings = Gibbs(sweeps=1400, burn_in=100, chains=16, block_size=1)
    assert linear.worst_error(all_draws(settings.bind(linear.problem, 0))[0]) < 4
