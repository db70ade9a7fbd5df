"""The random numbers of a sweep: the proposal's noise, the thresholds and the batch.

They come from counters, so all chains get theirs in a few tensor operations, on any device and with
no work on the host. Value i of a chain's stream is SplitMix64's mix (Steele, Lea and Flood 2014) of
the chain's key plus i steps. So a chain's numbers depend only on the seed and the sweep.
"""

import math

import numpy as np
import torch
from torch import Tensor

from bdlrun.core.devices import precise
from bdlrun.core.randomness import derive
from bdlrun.methods.mcmc.gibbs.sweep import SweepRule

# SplitMix64's three unsigned constants, each as the int64 with the same bits.
_STEP = 0x9E3779B97F4A7C15 - 2**64
_FIRST_MULTIPLIER = 0xBF58476D1CE4E5B9 - 2**64
_SECOND_MULTIPLIER = 0x94D049BB133111EB - 2**64
# A shuffle sorts the rows by their chain and class, and then by this many random bits.
_SHUFFLING_BITS = 40


class Streams:
    """A stream of random bits for each chain."""

    def __init__(self, keys: Tensor) -> None:
        self._keys = keys[:, None]

    @classmethod
    def of(cls, seed: int, purpose: str, chains: int, device: torch.device) -> "Streams":
        keys = [int(derive(seed, purpose, chain).integers(2**63)) for chain in range(chains)]
        return cls(torch.tensor(keys, device=device))

    def bits(self, position: int, count: int) -> Tensor:
        """Stretch number `position` of `count` values each, as `[chains, count]` in int64."""
        indices = torch.arange(position * count, (position + 1) * count, device=self._keys.device)
        bits = self._keys + indices * _STEP
        bits = (bits ^ _leading(bits, 64 - 30)) * _FIRST_MULTIPLIER
        bits = (bits ^ _leading(bits, 64 - 27)) * _SECOND_MULTIPLIER
        return bits ^ _leading(bits, 64 - 31)


def _leading(bits: Tensor, count: int) -> Tensor:
    """The leading `count` bits as an unsigned number. Torch's own shift would keep the sign."""
    return (bits >> (64 - count)) & ((1 << count) - 1)


def _standard_normal(bits: Tensor) -> Tensor:
    """The inverse CDF on a grid of 2^24 points, which is symmetric, as a proposal must be."""
    between_minus_one_and_one = ((bits >> 40).float() + 0.5) * 2.0**-23
    return between_minus_one_and_one.erfinv() * math.sqrt(2)


def _uniform(bits: Tensor) -> Tensor:
    return (precise(_leading(bits, 52)) + 0.5) * 2.0**-52


class Batches:
    """Each chain's batches of exactly `size` rows, without replacement within an epoch.

    Rows that are left over at the end of an epoch wait for a later one. Every batch holds each of
    the `classes` in its proportion of the data, to within two rows.
    """

    def __init__(
        self, classes: np.ndarray, size: int, chains: int, seed: int, device: torch.device
    ) -> None:
        _, class_of_row, class_sizes = np.unique(classes, return_inverse=True, return_counts=True)
        rng = derive(seed, "classes")
        places = np.concatenate([(np.arange(rows) + rng.random()) / rows for rows in class_sizes])
        # Taking rows that are sorted by class in this order spaces each class evenly.
        self._interleaving = torch.from_numpy(np.argsort(places, kind="stable")).to(device)
        groups = len(class_sizes) * np.arange(chains)[:, None] + class_of_row
        self._group_keys = torch.from_numpy(groups << _SHUFFLING_BITS).to(device)
        self._streams = Streams.of(seed, "batches", chains, device)
        self._size, self._rows = size, len(classes)
        self._shuffled: tuple[int, Tensor] | None = None

    def of(self, sweep: int) -> Tensor:
        """The rows of this sweep, as `[chains, size]`."""
        epoch, batch = divmod(sweep, self._rows // self._size)
        if self._shuffled is None or self._shuffled[0] != epoch:
            self._shuffled = epoch, self._shuffle(epoch)
        return self._shuffled[1][:, batch * self._size : (batch + 1) * self._size]

    def _shuffle(self, epoch: int) -> Tensor:
        rows = self._rows
        bits, turn = self._streams.bits(epoch, rows + 1).split([rows, 1], 1)
        keys = self._group_keys + _leading(bits, _SHUFFLING_BITS)
        # All chains are sorted as one vector, for which torch has a far faster sort on the CPU.
        by_class = keys.flatten().argsort(stable=True).view_as(keys) % rows
        # The order is rotated at random, or a rare class would never be among the rows left over.
        rotated = (torch.arange(rows, device=keys.device) + turn % rows) % rows
        return by_class.gather(1, self._interleaving[rotated])


class SweepNumbers:
    def __init__(self, rule: SweepRule, chains: int, stratify: bool, seed: int) -> None:
        problem = rule.problem
        self._sizes = [problem.size, len(rule.blocks)]
        self._streams = Streams.of(seed, "sweep", chains, problem.device)
        self._batches = None
        if rule.batch_size < problem.rows:
            # A likelihood of several labels has no task, so its rows are not stratified.
            stratify &= problem.likelihood.task == "classification"
            classes = problem.source.targets if stratify else np.zeros(problem.rows)
            self._batches = Batches(classes, rule.batch_size, chains, seed, problem.device)

    def of(self, sweep: int) -> tuple[Tensor, Tensor, Tensor | None]:
        """Noise for each parameter, a log-uniform for each block, and the rows or None for all."""
        for_noise, for_blocks = self._streams.bits(sweep, sum(self._sizes)).split(self._sizes, 1)
        rows = self._batches.of(sweep) if self._batches else None
        return _standard_normal(for_noise), _uniform(for_blocks).log(), rows
