"""A sweep's noise, thresholds and batch: from NumPy on the host, or from counters on a GPU."""

import numpy as np
import torch
from torch import Tensor

from bdlrun.core.devices import precise, sent_to
from bdlrun.core.randomness import derive
from bdlrun.methods.mcmc.gibbs.counters import Streams
from bdlrun.methods.mcmc.gibbs.engine import SweepRule
from bdlrun.methods.mcmc.gibbs.minibatches import SweepBatches

# The rows are None for all of them.
Numbers = tuple[Tensor, Tensor, Tensor | None]
# The kinds of device that make their own.
OWN_NUMBERS = ("cuda",)


class HostNumbers:
    description = ""

    def __init__(self, rule: SweepRule, chains: int, classes: np.ndarray | None, seed: int) -> None:
        self._rule, self._chains, self._seed = rule, range(chains), seed
        self._batches = SweepBatches(rule.problem.rows, rule.batch_size, classes, seed)

    def of(self, sweep: int) -> Numbers:
        problem, blocks, device = (
            self._rule.problem,
            len(self._rule.blocks),
            self._rule.problem.device,
        )
        generators = [derive(self._seed, "sweep", chain, sweep) for chain in self._chains]
        noise = np.stack([rng.standard_normal(problem.size, np.float32) for rng in generators])
        log_uniforms = -np.stack([rng.standard_exponential(blocks) for rng in generators])
        thresholds = torch.from_numpy(log_uniforms).to(precise(problem.prior.mean[:0]).dtype)
        rows = None
        if self._rule.batch_size < problem.rows:
            chosen = np.stack([self._batches.rows(chain, sweep) for chain in self._chains])
            rows = sent_to(device, torch.from_numpy(chosen))
        return sent_to(device, torch.from_numpy(noise)), sent_to(device, thresholds), rows


class DeviceNumbers:
    """The same distributions, and batches as `SweepBatches` has them, with no work on the host."""

    description = ", random numbers from the device"

    def __init__(self, rule: SweepRule, chains: int, classes: np.ndarray | None, seed: int) -> None:
        self._rule, device = rule, rule.problem.device
        self._sweeps, self._epochs = (
            Streams(seed, name, chains, device) for name in ("sweep", "batches")
        )
        labels = np.zeros(rule.problem.rows) if classes is None else classes
        _, strata, sizes = np.unique(labels, return_inverse=True, return_counts=True)
        ranks = np.concatenate([np.arange(size) for size in sizes])
        tables = strata, np.sort(strata), ranks, np.repeat(sizes, sizes)
        self._tables, self._strata = (
            [torch.from_numpy(each).to(device) for each in tables],
            len(sizes),
        )
        self._order: tuple[int, Tensor] | None = None

    def of(self, sweep: int) -> Numbers:
        problem, size = self._rule.problem, self._rule.batch_size
        uniforms = self._sweeps.uniform(sweep, problem.size + len(self._rule.blocks))
        noise, thresholds = uniforms.tensor_split([problem.size], 1)
        rows = None
        if size < problem.rows:
            epoch, batch = divmod(sweep, problem.rows // size)
            if self._order is None or self._order[0] != epoch:
                self._order = epoch, self._shuffle(epoch)
            rows = self._order[1][:, batch * size : (batch + 1) * size]
        return torch.special.ndtri(noise).float(), thresholds.log(), rows

    def _shuffle(self, epoch: int) -> Tensor:
        rows, (strata, in_order, ranks, sizes) = self._rule.problem.rows, self._tables
        uniforms = self._epochs.uniform(epoch, rows + self._strata + 1)
        keys, offsets, turn = uniforms.split([rows, self._strata, 1], 1)
        shuffled = (strata + keys).argsort(dim=1, stable=True)
        places = (ranks + offsets[:, in_order]) / sizes
        order = shuffled.gather(1, places.argsort(dim=1, stable=True))
        return order.gather(
            1, (torch.arange(rows, device=order.device) + (turn * rows).long()) % rows
        )
