"""Checks that a module's gradient is the slope of its outputs, and that it reaches each tensor."""

from collections.abc import Callable
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bdlrun.core.network.held_values import HeldValues
from bdlrun.core.network.slots import Slot
from bdlrun.core.network.trial_copy import TrialCopy, uneven_sum
from bdlrun.core.network.weights import assign
from bdlrun.core.wording import listed
from bdlrun.errors import UsageError

# The slope is checked at this many trial weights.
_POINTS = 2
# Before a tensor counts as unused, it is tried at this many, and on more rows. Each sends the rows
# to other experts of a mixture, and wakes other units.
_POINTS_FOR_UNUSED = 6
# The first step is the precision to this power, at which rounding and curvature both matter little.
_POWER_OF_THE_PRECISION = 0.4
# If a kink or a jump lies within a step, these fractions of it are tried in turn.
_FRACTIONS_OF_A_STEP = (1.0, 0.1, 0.01)
# A step is too long if the gradient promises to change the outputs by more than this fraction.
# That rules out all steps where trial weights make a deep network chaotic.
_LARGEST_CHANGE = 0.01
# A group of tensors is searched if its slope is off by this fraction. The fault of one small
# tensor is a small part of the whole.
_TOLERANCE_OF_A_GROUP = 1e-5
# One tensor's gradient is wrong if it is off by this fraction. A solver's may be approximate.
_TOLERANCE_OF_A_TENSOR = 0.02
# An error counts only beyond this many times what rounding, kinks and curvature could explain.
_SAFETY_FACTOR = 10
# A tensor is tried in this many directions, and most of them must show the fault.
_DIRECTIONS = 3
# A gradient that is approximate everywhere would have all groups searched, so the search ends here.
_MOST_GROUPS = 40
# Each name in a message about `eval()` costs two passes, so it has at most this many.
_MOST_NAMES = 4
# The way to a change of the outputs is halved this many times, before that counts as a step.
_HALVINGS = 24


class GradientCheck:
    """Runs both checks, which share their backward passes.

    Attributes:
        wrong: The name of a tensor whose gradient is not the slope of the outputs, if there is one.
        unused: The names of the tensors that no gradient has reached.
    """

    def __init__(self, trial: TrialCopy, held: HeldValues, more_rows: Callable[[], Tensor]) -> None:
        self._trial, self._held = trial, held
        self._has_a_graph = False
        self.wrong: str | None = None
        self.unused = list(trial.parameters)

        precision = _precision_of(trial)
        for theta, outputs in trial.points(_POINTS, trial.rows):
            gradient = self._gradient(outputs)
            if self.wrong is None and gradient.isfinite().all():
                slopes = _Slopes(trial, held, theta, outputs.detach(), gradient, precision)
                self.wrong = slopes.wrong_tensor()
        if self.unused:
            self._look_further(trial.converted(more_rows()))

    def _gradient(self, outputs: Tensor) -> Tensor:
        """Gives the flat gradient, and notes which tensors it has reached."""
        trial = self._trial
        gradients, flat = trial.gradients(outputs), torch.zeros_like(trial.given)
        self._has_a_graph |= bool(gradients)
        for slot in trial.slots:
            if slot.name in gradients:
                flat[slot.span] = gradients[slot.name].flatten()
        self.unused = [
            name for name in self.unused if name not in gradients or not gradients[name].any()
        ]
        return flat

    def _look_further(self, rows: Tensor) -> None:
        theta = None
        for theta, outputs in self._trial.points(_POINTS_FOR_UNUSED, rows):  # noqa: B007
            self._gradient(outputs)
            if not self.unused:
                return
        if theta is None:  # the module has accepted no trial weights, so nothing is known
            self.unused = []
            return
        self._judge_the_unreached(theta)
        if not self._has_a_graph:
            raise UsageError(
                "No gradient reaches the model's weights from its outputs. Remove any detach() or "
                "no_grad on the way, and give a derivative inside forward create_graph=True."
            )

    def _judge_the_unreached(self, theta: Tensor) -> None:
        """Looks for an effect of the tensors that no gradient has reached.

        One that changes the outputs, as through `round`, has a gradient that is not their slope.
        One that acts only at the switch to eval mode, as an adapter may, is refused.
        """
        trial = self._trial

        def moved(slots: list[Slot]) -> Tensor:
            weights, noise = theta.clone(), trial.noise(_POINTS_FOR_UNUSED)
            for slot in slots:
                weights[slot.span] += noise[slot.span]
            return weights

        def after_a_switch(weights: Tensor) -> Tensor:
            trial.module.train()
            assign(trial.parameters.values(), weights)
            trial.module.eval()
            return trial.outputs(weights)

        def differ(outputs_for: Callable[[Tensor], Tensor], slots: list[Slot]) -> bool:
            before, after = outputs_for(theta), outputs_for(moved(slots))
            return bool(((after - before).abs() > 1e-4 * before.abs().max()).any())

        unused = [slot for slot in trial.slots if slot.name in self.unused]
        if differ(trial.outputs, unused):
            acting = next((slot for slot in unused if differ(trial.outputs, [slot])), None)
            if acting and self._changes_in_steps(acting, theta, moved([acting])):
                self.wrong = self.wrong or acting.name
                self.unused = []
        elif differ(after_a_switch, unused):
            names = (slot.name for slot in unused if differ(after_a_switch, [slot]))
            raise UsageError(
                f"The model reads {listed(list(islice(names, _MOST_NAMES)) or self.unused)} only "
                "when it is switched to eval mode, so no draw of such a parameter would reach its "
                "outputs. Use them in every call of forward. For an adapter, turn off the merging "
                "of its weights, as with merge_weights=False."
            )

    def _changes_in_steps(self, slot: Slot, start: Tensor, end: Tensor) -> bool:
        """Whether the outputs get from one point to the other with no gradient in this tensor.

        A dead or saturated unit also has none at most points, but it does where the outputs change.
        So this halves the way again and again, each time towards the larger change.
        """
        trial = self._trial
        for _ in range(_HALVINGS):
            middle = (start + end) / 2
            first, last = (trial.outputs(theta) for theta in (start, end))
            between = trial.accepted(middle, trial.rows)
            if between is None or self._gradient(between)[slot.span].any():
                return False
            is_early = (between - first).norm() > (last - between).norm()
            start, end = (start, middle) if is_early else (middle, end)
        return True


class _Slopes:
    """Compares the gradient at one point with finite differences along random directions."""

    def __init__(
        self,
        trial: TrialCopy,
        held: HeldValues,
        theta: Tensor,
        outputs: Tensor,
        gradient: Tensor,
        precision: float,
    ) -> None:
        self._trial, self._held, self._theta, self._gradient = trial, held, theta, gradient
        self._value = float(uneven_sum(outputs))
        self._size = float(outputs.double().norm())
        self._rounding = precision * self._size
        self._step = precision**_POWER_OF_THE_PRECISION

    def wrong_tensor(self) -> str | None:
        """Halves the tensors until it finds one. The later come first, as nearer to the fault."""
        waiting = [self._trial.slots]
        for _ in range(_MOST_GROUPS):
            if not waiting:
                break
            slots = waiting.pop()
            if not self._disagrees(slots, 0, _TOLERANCE_OF_A_GROUP):
                continue
            if half := len(slots) // 2:
                waiting += [slots[:half], slots[half:]]
                continue
            numbers = range(1, _DIRECTIONS + 1)
            votes = sum(self._disagrees(slots, n, _TOLERANCE_OF_A_TENSOR) for n in numbers)
            if votes > _DIRECTIONS / 2:
                return slots[0].name
        return None

    def _disagrees(self, slots: list[Slot], number: int, tolerance: float) -> bool:
        """Tells whether the slope along a direction in these tensors is plainly another."""
        direction = self._trial.noise(_POINTS + number)
        direction[: slots[0].span.start] = direction[slots[-1].span.stop :] = 0
        direction[self._held.positions] = 0
        terms = self._gradient * direction
        predicted, typical = float(terms.sum()), float(terms.norm())

        def value_at(distance: float) -> float:
            return float(
                uneven_sum(self._trial.outputs(self._theta.add(direction, alpha=distance)))
            )

        for step in (fraction * self._step for fraction in _FRACTIONS_OF_A_STEP):
            if step * typical > _LARGEST_CHANGE * self._size:
                continue
            behind, ahead = value_at(-step), value_at(step)
            error = abs((ahead - behind) / (2 * step) - predicted)
            allowed = tolerance * typical + _SAFETY_FACTOR * self._rounding / step
            if not error > allowed:  # which includes an error that is NaN
                return False
            # At a kink, or amid rounding, the slopes of the four quarters differ among themselves.
            values = [behind, value_at(-step / 2), self._value, value_at(step / 2), ahead]
            quarters = torch.tensor(values, dtype=torch.float64).diff() / (step / 2)
            if error > allowed + _SAFETY_FACTOR * float(quarters.max() - quarters.min()):
                return True
        return False


class _CoarsestPrecision(TorchFunctionMode):
    """Notes the coarsest precision on the way from the weights to the outputs."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.precision = torch.finfo(dtype).eps

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.requires_grad:
            self.precision = max(self.precision, torch.finfo(result.dtype).eps)
        return result


def _precision_of(trial: TrialCopy) -> float:
    """A module in float64 may still compute a softmax or a norm in float32, or in less."""
    with _CoarsestPrecision(trial.given.dtype) as mode:
        next(trial.points(1, trial.rows), None)
    return mode.precision
