"""The groups of parameters that share a variance (Neal 1996)."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from bdlrun.backends.gauss_newton import last_layer_slots
from bdlrun.core.network.flat import FlatNetwork
from bdlrun.core.network.slots import Slot
from bdlrun.priors.density import PriorDensity
from bdlrun.problem import Problem

SOME_ROWS = 1000
_SHARE_OF_A_STEADY_NOISE = 1e-5


@dataclass
class Groups:
    """One for each tensor, but for each input in the first layer, and each noise in the last."""

    prior: PriorDensity
    # For each tensor, the numbers of its groups, in a shape that broadcasts to its own.
    grids: dict[str, Tensor]
    # The coordinates of theta that are in a group, and the group of each.
    places: Tensor
    index: Tensor
    # For each group, the log-variance at which its layer's outputs have the size that they need.
    usual: Tensor
    # The same, but higher for the inputs that plainly go with the targets.
    first_guess: Tensor
    is_of_input: Tensor
    is_of_noise: Tensor
    # Those that keep their usual value.
    is_held: Tensor
    # For each first layer, the variances of its inputs.
    input_variances: dict[str, Tensor]

    @classmethod
    def of(cls, problem: Problem, slots: Collection[Slot]) -> "Groups":
        network, last = problem.network, last_layer_slots(problem)
        has_own_noises = predicts_noise(problem)
        grids, input_variances = {}, {}
        usual: list[float] = []
        first_guess: list[float] = []
        is_of_input, is_of_noise = [], []
        for slot in slots:
            mean_squares, of_noise, gains = torch.ones(()), torch.tensor(False), torch.ones(())
            if by_input := _takes_the_inputs(problem, slot):
                rows = problem.some_rows(SOME_ROWS)[0].cpu()
                input_variances[slot.name] = rows.var(0, correction=0)
                gains = 1 + rows.shape[1] * _clear_correlations(problem, rows)
                # A rare or constant input gets no more room than a standardised one.
                mean_squares = rows.square().mean(0)
                mean_squares = mean_squares.clamp(min=min(1, mean_squares.median().item() or 1))
            variances = _usual_variance(network, slot) / mean_squares
            if slot in last:
                variances = variances * _mean_square_of_targets(problem)
                if has_own_noises and slot.shape[:-1] == (problem.likelihood.outputs,):
                    of_noise = torch.arange(slot.shape[0])[:, None] >= slot.shape[0] // 2
            variances, of_noise = torch.broadcast_tensors(variances, of_noise)
            grids[slot.name] = len(usual) + torch.arange(variances.numel()).view(variances.shape)
            usual += variances.flatten().tolist()
            first_guess += (gains * variances).flatten().tolist()
            is_of_input += [by_input] * variances.numel()
            is_of_noise += of_noise.flatten().tolist()
        return cls(
            prior=problem.prior,
            grids=grids,
            places=torch.cat([torch.arange(slot.span.start, slot.span.stop) for slot in slots]),
            index=torch.cat([grids[slot.name].expand(slot.shape).flatten() for slot in slots]),
            usual=torch.tensor(usual, dtype=torch.float64).log(),
            first_guess=torch.tensor(first_guess, dtype=torch.float64).log(),
            is_of_input=torch.tensor(is_of_input),
            is_of_noise=torch.tensor(is_of_noise),
            is_held=torch.zeros(len(usual), dtype=torch.bool),
            input_variances=input_variances,
        )

    def with_steady_noise(self) -> "Groups":
        shift = self.is_of_noise * math.log(_SHARE_OF_A_STEADY_NOISE)
        usual, first_guess = self.usual + shift, self.first_guess + shift
        return replace(self, usual=usual, first_guess=first_guess, is_held=self.is_of_noise)

    @property
    def sizes(self) -> Tensor:
        return self.index.bincount().double()

    def sums(self, values: Tensor) -> Tensor:
        """From `[chains, parameters]` to `[chains, groups]`, on the CPU, where it is repeatable."""
        own = values.cpu()[:, self.places].double()
        return own.new_zeros(len(own), len(self.usual)).index_add_(1, self.index, own)

    def spread(self, values: Tensor, others: Tensor) -> Tensor:
        """Each coordinate's value: that of its group, or if it is in none, that in `others`."""
        return others.index_put((self.places,), values[self.index].to(others))

    def prior_at(self, log_variances: Tensor) -> PriorDensity:
        return self.prior.with_variances(self.spread(log_variances.exp(), self.prior.variances()))

    def as_layers(self, log_variances: Tensor) -> dict[str, Any]:
        """In the form of `prior.layers`, and to three digits."""
        rounded = torch.tensor(
            [float(f"{each:.3g}") for each in log_variances.exp().tolist()], dtype=torch.float64
        )
        return {name: rounded[grid].tolist() for name, grid in self.grids.items()}


def predicts_noise(problem: Problem) -> bool:
    each = problem.likelihood.of_one_target
    return each.has_noise and each.model_outputs == 2


def _clear_correlations(problem: Problem, inputs: Tensor) -> Tensor:
    """Each input's squared correlation with the targets, less the most that chance would give.

    Among thousands of inputs, the pilot chains would take too long to find these.
    """
    targets = problem.likelihood.without_weights(problem.some_rows(SOME_ROWS)[1]).cpu()
    if not targets.is_floating_point() and targets.ndim == 1:
        targets = functional.one_hot(targets)
    x, y = (
        functional.normalize(each - each.mean(0), dim=0)
        for each in (inputs, targets.float().view(len(inputs), -1))
    )
    squares = (x.T @ y).square()
    return (squares.amax(1) - 2 * math.log(squares.numel()) / len(x)).clamp(min=0)


def _usual_variance(network: FlatNetwork, slot: Slot) -> float:
    is_looked_up = isinstance(network.module.get_submodule(slot.owner), nn.Embedding)
    return 1.0 if is_looked_up else 1 / max(1, math.prod(slot.shape[1:]))


def _mean_square_of_targets(problem: Problem) -> float:
    """Where outputs are on the targets' scale. A run's are standardised, and `sample`'s are not."""
    if not problem.likelihood.is_unbounded:
        return 1.0
    return problem.likelihood.without_weights(problem.targets).square().mean().item() or 1.0


def _takes_the_inputs(problem: Problem, slot: Slot) -> bool:
    """Whether column j multiplies input j: then one row's gradient is in proportion to it."""
    network = problem.network
    if network.body is not None or len(slot.shape) != 2 or slot.shape[1:] != network.input_shape:
        return False
    if problem.source.parts or not network.example.is_floating_point():
        return False
    theta, row = network.trial_draws()[:1].requires_grad_(), network.example.norm(dim=1).argmax()
    with torch.enable_grad():
        outputs = network.own_outputs(theta, network.example)
        (gradient,) = torch.autograd.grad(outputs[0, row].sum(), theta)
    columns = gradient[0, slot.span].view(slot.shape)
    along = columns @ functional.normalize(network.example[row], dim=0)
    return bool(along.norm() > 0.9999 * columns.norm())
