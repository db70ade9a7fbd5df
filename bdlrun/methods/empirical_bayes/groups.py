"""The groups of parameters that share a variance (Neal 1996)."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from bdlrun.backends.gauss_newton import last_layer_slots
from bdlrun.core.elements import is_observed
from bdlrun.core.network.flat import FlatNetwork
from bdlrun.core.network.slots import Slot
from bdlrun.likelihoods.noise import MeanAndNoise
from bdlrun.methods.empirical_bayes.screening import explained_fractions
from bdlrun.priors.density import PriorDensity
from bdlrun.problem import Problem

# Statistics of the inputs and of the predicted noise are taken over at most this many rows.
SOME_ROWS = 1000
# With their variance multiplied by this, the weights of a predicted noise barely move it.
_STEADY_NOISE_FACTOR = 1e-5
# The noise starts nearly even over the rows, so that it is the mean that explains them first.
_FIRST_NOISE_FACTOR = 0.1
# A gradient counts as parallel to a row of inputs if the cosine between them is above this.
_PARALLEL = 0.9999
# Two gradients count as equal if they differ by less than this fraction.
_ROUNDING = 1e-3


@dataclass
class Groups:
    """The parameters whose variances are learned, in groups that each have one variance.

    A tensor is one group, with two exceptions. A first layer has a group for each input. A last
    layer that also predicts a noise has a group for each output.
    """

    prior: PriorDensity
    # For each tensor, the numbers of its groups, in a shape that broadcasts to its own.
    grids: dict[str, Tensor]
    # The group of each coordinate of theta. Those that are in none have the number of groups.
    group_of_coordinate: np.ndarray
    # For each group, the log-variance at which its layer's outputs have the size that they need.
    usual: np.ndarray
    # The same log-variances, but higher for the inputs that plainly matter.
    first_guess: np.ndarray
    is_of_input: np.ndarray
    is_of_noise: np.ndarray
    # The groups that keep their usual variance, and are not learned.
    is_held: np.ndarray

    @classmethod
    def of(cls, problem: Problem, slots: Collection[Slot]) -> "Groups":
        network, last_layer = problem.network, last_layer_slots(problem)
        grids = {}
        usual: list[float] = []
        first_guess: list[float] = []
        is_of_input, is_of_noise = [], []
        for slot in slots:
            # Each of these is a scalar, unless the slot has a group for each input or output.
            mean_squares, gains = torch.ones(()), torch.ones(())
            of_noise = torch.tensor(False)
            if by_input := _takes_the_inputs(problem, slot):
                rows = problem.some_rows(SOME_ROWS)[0].cpu()
                gains = 1 + rows.shape[1] * explained_fractions(rows, _target_columns(problem))
                # A rare or constant input gets no more room than a standardised one.
                mean_squares = rows.square().mean(0)
                mean_squares = mean_squares.clamp(min=min(1, mean_squares.median().item() or 1))
            variances = _usual_variance(network, slot) / mean_squares
            if slot in last_layer:
                variances = variances * _mean_square_of_targets(problem)
                if predicts_noise(problem) and slot.shape[:-1] == (problem.likelihood.outputs,):
                    of_noise = torch.arange(slot.shape[0])[:, None] >= problem.source.target_count
            variances, of_noise = torch.broadcast_tensors(variances, of_noise)
            grids[slot.name] = len(usual) + torch.arange(variances.numel()).view(variances.shape)
            usual += variances.flatten().tolist()
            gains = gains * torch.where(of_noise, _FIRST_NOISE_FACTOR, 1.0)
            first_guess += (gains * variances).flatten().tolist()
            is_of_input += [by_input] * variances.numel()
            is_of_noise += of_noise.flatten().tolist()
        group_of_coordinate = np.full(problem.size, len(usual))
        for slot in slots:
            group_of_coordinate[slot.span] = grids[slot.name].expand(slot.shape).flatten().numpy()
        return cls(
            prior=problem.prior,
            grids=grids,
            group_of_coordinate=group_of_coordinate,
            usual=np.log(usual),
            first_guess=np.log(first_guess),
            is_of_input=np.array(is_of_input, bool),
            is_of_noise=np.array(is_of_noise, bool),
            is_held=np.zeros(len(usual), bool),
        )

    def with_steady_noise(self) -> "Groups":
        """Holds the weights of a predicted noise near 0, so that it is all but shared."""
        usual = self.usual + self.is_of_noise * math.log(_STEADY_NOISE_FACTOR)
        first_guess = np.where(self.is_of_noise, usual, self.first_guess)
        return replace(self, usual=usual, first_guess=first_guess, is_held=self.is_of_noise)

    @cached_property
    def sizes(self) -> np.ndarray:
        return self.mean_sums(np.ones((1, len(self.group_of_coordinate))))

    def sums(self, values: np.ndarray) -> np.ndarray:
        """Sums `[chains, parameters]` to `[chains, groups]`."""
        count = len(self.usual)
        return np.array([np.bincount(self.group_of_coordinate, row)[:count] for row in values])

    def mean_sums(self, values: np.ndarray) -> np.ndarray:
        """Those sums, averaged over the chains."""
        return self.sums(values).sum(0) / len(values)

    def by_coordinate(self, values: np.ndarray, other: float) -> Tensor:
        """Gives each coordinate its group's value, or the `other` one if it is in no group."""
        spread = np.append(values, other).astype(np.float32)[self.group_of_coordinate]
        return torch.from_numpy(spread).to(self.prior.mean.device)

    @cached_property
    def _given_variances(self) -> Tensor:
        """The variances of the coordinates that are in no group, and 0 for all others."""
        return self.prior.variances() * self.by_coordinate(np.zeros_like(self.usual), 1)

    def prior_at(self, log_variances: np.ndarray) -> PriorDensity:
        learned = self.by_coordinate(np.exp(log_variances), 0)
        return self.prior.with_variances(learned + self._given_variances)

    def log_means(self, values: np.ndarray) -> np.ndarray:
        """Each group's mean over the chains, as a logarithm. A held group has its usual one."""
        with np.errstate(divide="ignore"):  # Weights that start at 0 have the logarithm -inf.
            return np.where(self.is_held, self.usual, np.log(self.mean_sums(values) / self.sizes))

    def as_layers(self, log_variances: np.ndarray) -> dict[str, Any]:
        """The variances in the form of `prior.layers`, rounded to three digits."""
        variances = [float(f"{variance:.3g}") for variance in np.exp(log_variances)]
        rounded = torch.tensor(variances, dtype=torch.float64)
        return {name: rounded[grid].tolist() for name, grid in self.grids.items()}


def predicts_noise(problem: Problem) -> bool:
    likelihood = problem.likelihood.of_one_target
    return isinstance(likelihood, MeanAndNoise) and likelihood.model_outputs > 1


def _target_columns(problem: Problem) -> Tensor:
    """The targets of `SOME_ROWS` rows as `[rows, columns]`, in which classes are one-hot.

    A target that is left out gets its column's mean.
    """
    targets = problem.likelihood.without_weights(problem.some_rows(SOME_ROWS)[1]).cpu()
    if not targets.is_floating_point() and targets.ndim == 1:
        targets = functional.one_hot(targets)
    columns = targets.float().where(is_observed(targets), torch.nan).view(len(targets), -1)
    return columns.where(~columns.isnan(), columns.nanmean(0).nan_to_num())


def _usual_variance(network: FlatNetwork, slot: Slot) -> float:
    """One over the fan-in. An embedding looks up a single row, so its fan-in is 1."""
    is_looked_up = isinstance(network.module.get_submodule(slot.owner), nn.Embedding)
    return 1.0 if is_looked_up else 1 / max(1, math.prod(slot.shape[1:]))


def _mean_square_of_targets(problem: Problem) -> float:
    """The size that the outputs need. A run standardises its targets, but `sample` does not."""
    if not problem.likelihood.is_unbounded:
        return 1.0
    targets = problem.likelihood.without_weights(problem.targets)
    return targets.square().nanmean().item() or 1.0


def _takes_the_inputs(problem: Problem, slot: Slot) -> bool:
    """Whether the slot's column j multiplies input j.

    If so, each of its rows has a gradient, for one row of data, that is parallel to that row.
    Its bias's gradient gives the factor, which shows whether the module has rescaled the inputs.
    """
    network = problem.network
    # A body's features are no longer the inputs, unless it only warps each of them.
    has_features = network.body is not None and not hasattr(network.module, "input_warp")
    if has_features or len(slot.shape) != 2 or slot.shape[1:] != network.input_shape:
        return False
    if problem.source.parts or not network.example.is_floating_point():
        return False
    theta = network.trial_draws()[:1].requires_grad_()
    row = network.example.norm(dim=1).argmax()
    with torch.enable_grad():
        outputs = network.own_outputs(theta, network.example)
        (gradient,) = torch.autograd.grad(outputs[0, row].sum(), theta)
    columns = gradient[0, slot.span].view(slot.shape)
    for bias in (other for other in network.slots if other.name == f"{slot.owner}.bias"):
        expected = gradient[0, bias.span, None] * network.example[row]
        return bool((columns - expected).norm() < _ROUNDING * expected.norm())
    along = columns @ functional.normalize(network.example[row], dim=0)
    return bool(along.norm() > _PARALLEL * columns.norm())
