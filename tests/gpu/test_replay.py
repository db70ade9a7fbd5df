"""Replayed steps, with a stand-in for a CUDA graph that has its two rules.

It repeats the recorded operations on the very same memory, and no Python in between.
"""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from bdlrun.backends import replay
from bdlrun.methods import AE, HMC, MCLMC, SGHMC, SGLD
from tests.networks.given import Applying
from tests.problems import all_draws, make_problem, random_dataset

HMC = HMC(iterations=12, warmup=8, chains=2, leapfrog_steps=4)
OTHERS = [
    AE(budget=6, epochs=2, batch_size=16, group_size=2),
    replace(HMC, start="smc"),
    MCLMC(budget=24, chains=2),
    SGLD(budget=30, map_epochs=1, burn_in=2, batch_size=16),
    SGHMC(budget=12, map_epochs=1, burn_in=2, batch_size=16, lr=1e-3, search_lr=False),
]


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, arguments=(), named=None):
        if operation is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        result = operation(*arguments, **(named or {}))
        self.calls.append((operation, arguments, named or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for operation, arguments, named, result in self.calls:
            given = tree_map_only(torch.Tensor, torch.Tensor.detach, arguments)
            for old, new in zip(
                tree_leaves(result), tree_leaves(operation(*given, **named)), strict=True
            ):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


@pytest.fixture
def recordings(monkeypatch):
    made = []

    def record(work, device):
        with Recording() as recording:
            work()
        made.append(recording)
        return recording.replay

    monkeypatch.setattr(replay, "record", record)
    return made


def run(settings, function, monkeypatch, devices):
    monkeypatch.setattr(replay, "DEVICES", devices)
    module = torch.nn.Sequential(torch.nn.Linear(5, 4), Applying(function), torch.nn.Linear(4, 3))
    problem = make_problem(random_dataset(), module)
    return all_draws(settings.bind(problem, 0))[0], problem


@pytest.mark.parametrize("settings", [HMC, *OTHERS], ids=lambda settings: settings.kind)
def test_replayed_steps_are_the_plain_ones_and_count_alike(settings, recordings, monkeypatch):
    plain, counted = run(settings, torch.sin, monkeypatch, ())
    replayed, problem = run(settings, torch.sin, monkeypatch, ("cpu",))
    assert 1 <= len(recordings) <= 3  # one for each kind of step, and each shape of its state
    assert not problem.network.declined
    np.testing.assert_allclose(replayed, plain, atol=1e-6)
    assert problem.rows_seen == counted.rows_seen


def test_a_module_that_cannot_be_recorded_runs_as_it_is(recordings, monkeypatch):
    def reading_back(values):
        return values.sin() if values.isfinite().all() else values

    plain, _ = run(HMC, reading_back, monkeypatch, ())
    replayed, problem = run(HMC, reading_back, monkeypatch, ("cpu",))
    np.testing.assert_array_equal(replayed, plain)
    assert "capturing" in problem.network.declined[replay.NAME]


def test_a_graph_that_misses_an_operation_is_not_used(recordings, monkeypatch):
    replay_all = Recording.replay
    monkeypatch.setattr(Recording, "replay", lambda self: (self.calls.pop(), replay_all(self)))
    replayed, problem = run(HMC, torch.sin, monkeypatch, ("cpu",))
    assert problem.network.declined == {replay.NAME: "its results differ"}
    np.testing.assert_array_equal(replayed, run(HMC, torch.sin, monkeypatch, ())[0])
