"""Single weights that a module keeps fixed inside an inferred tensor, such as a padding row.

They keep their places in theta, so that each tensor keeps its shape for every method. The network
puts the held values there before it computes, so a sampler's own values in those places only follow
the prior. Draws get the held values before they are kept, and so a stored posterior needs no mask.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bdlrun.core.network.slots import Slot
from bdlrun.core.network.trial_copy import TrialCopy
from bdlrun.core.network.weights import assign, inferred
from bdlrun.core.remarks import Remark
from bdlrun.core.wording import counted, listed
from bdlrun.errors import UsageError

# Weights of this size, and of both signs, meet a clamp or a limit on a norm.
_LARGE = 8.0
# Weights of this size meet a threshold below which they are pruned.
_SMALL = 0.001
# Weights that a call has changed are also tried at this size.
_HUGE = 1e6
# Our copy of a module has this attribute if hooks on the user's parameters mask their gradients.
GRADIENT_MASKS = "_gradient_masks"


class HeldValues(nn.Module):
    """Calling it puts the held values into flat vectors. Their gradient is then zero.

    Attributes:
        positions: Their places in theta.
        values: The value in each of those places.
        notes: What the user is told of them.
        may_matter: False if they were seen to have no effect, like padding that attention masks.
    """

    positions: Tensor
    values: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("positions", torch.zeros(0, dtype=torch.long), persistent=False)
        self.register_buffer("values", torch.zeros(0), persistent=False)
        self.notes: list[Remark] = []
        self.may_matter = False

    @property
    def count(self) -> int:
        return len(self.positions)

    def forward(self, theta: Tensor) -> Tensor:
        if not self.count:
            return theta
        values = self.values.to(theta).expand(*theta.shape[:-1], -1)
        return theta.index_copy(-1, self.positions.to(theta.device), values)

    def zeroed(self, slopes: Tensor, slot: Slot) -> Tensor:
        """Takes the held values out of derivatives in one tensor, `[..., *slot.shape]`."""
        if not self.count:
            return slopes
        places = torch.arange(slot.span.start, slot.span.stop, device=self.positions.device)
        return slopes.masked_fill(torch.isin(places, self.positions).view(slot.shape), 0)


@torch.no_grad()
def record_gradient_masks(module: nn.Module, copy: nn.Module) -> None:
    """Notes on the copy which weights a hook keeps from training, since a copy has no such hook."""

    def is_zeroed(tensor: Tensor, value: float) -> Tensor:
        gradient = torch.full_like(tensor, value)
        for hook in (tensor._backward_hooks or {}).values():
            returned = hook(gradient)
            gradient = gradient if returned is None else returned
        return (gradient == 0).cpu()

    masks = {}
    for name, tensor in module.named_parameters():
        if tensor._backward_hooks:
            with suppress(Exception), torch.random.fork_rng(devices=[]):
                # A hook that drops values at random, or by their sign, is no mask.
                mask = is_zeroed(tensor, 1.0)
                if mask.any() and torch.equal(mask, is_zeroed(tensor, -1.0)):
                    masks[name] = mask
    if masks:
        setattr(copy, GRADIENT_MASKS, masks)


def find_held_values(trial: TrialCopy) -> HeldValues:
    """Finds masked weights and padding rows, and refuses any other change that a call makes."""
    held = HeldValues()
    is_held, values = _set_by_a_call(trial)
    for slot in trial.slots_with(is_held):
        count = counted(int(is_held[slot.span].sum()), "weight")
        text = f"The model sets {count} of {slot.name} in each call, so bdlrun holds those fixed."
        held.notes.append(Remark("held_values", text))
        held.may_matter = True
    masks = getattr(trial.module, GRADIENT_MASKS, {})
    for slot in (slot for slot in trial.slots if slot.name in masks):
        is_held[slot.span] |= masks[slot.name].flatten()
        count = counted(int(masks[slot.name].sum()), "weight")
        text = f"A hook masks the gradient in {count} of {slot.name}, so bdlrun holds those fixed."
        held.notes.append(Remark("held_values", text))
        held.may_matter = True
    for slot, row, may_matter in _padding_rows(trial):
        is_held[slot.span].view(slot.shape)[row] = True
        text = f"Row {row} of {slot.name} is for padding, so bdlrun holds it at its given values."
        held.notes.append(Remark("held_values", text))
        held.may_matter |= may_matter
    held.notes = list(dict.fromkeys(held.notes))
    held.positions = is_held.nonzero()[:, 0]
    held.values = values[held.positions].float()
    return held


def _set_by_a_call(trial: TrialCopy) -> tuple[Tensor, Tensor]:
    """Flags the weights that a call sets to constants, and gives the given weights with those."""
    noise = trial.noise(0)
    # The usual size of a weight falls with its layer's width, and a clamp's limits do not.
    unit = torch.cat([_of_unit_size(noise[slot.span]) for slot in trial.slots])
    sizes = _LARGE, -_LARGE, _SMALL
    calls = [call for size in sizes if (call := _call_with(trial, size * unit))]
    if len(calls) < 2:
        nearby = (trial.near_given(noise), trial.near_given(-noise))
        calls = [call for theta in nearby if (call := _call_with(trial, theta))]

    is_changed = torch.zeros(len(noise), dtype=torch.bool)
    if all(after is before for before, after in calls):
        return is_changed, trial.given
    for before, after in calls:
        is_changed |= before != after
    # A clamp whose range lies beyond those sizes would pass for a constant.
    calls += [call for size in (_HUGE, -_HUGE) if (call := _call_with(trial, size * unit))]
    values = calls[0][1]
    is_constant = torch.stack([after == values for _, after in calls]).all(0)
    if varying := trial.slots_with(is_changed & ~is_constant):
        raise _changed_by_a_call([slot.name for slot in varying])
    return is_changed, values.where(is_changed, trial.given)


def _of_unit_size(values: Tensor) -> Tensor:
    return values * (len(values) ** 0.5 / values.norm())


@torch.no_grad()
def _call_with(trial: TrialCopy, theta: Tensor) -> tuple[Tensor, Tensor] | None:
    """Gives the weights before and after a call, or None if the module does not accept them."""
    assign(trial.parameters.values(), theta)
    try:
        trial.module(trial.rows.clone())
    except Exception:
        return None
    now = inferred(trial.module)
    if replaced := [
        name for name, tensor in trial.parameters.items() if now.get(name) is not tensor
    ]:
        raise _changed_by_a_call(replaced)
    if all(torch.equal(now[slot.name].flatten(), theta[slot.span]) for slot in trial.slots):
        return theta, theta
    return theta, trial.weights()


def _changed_by_a_call(names: list[str]) -> UsageError:
    return UsageError(
        f"Calling the model changes its own weights, in {listed(names)}, so a draw would not be "
        "the weights that were sampled. Compute the constrained values without storing them, as "
        "in weight = self.weight.clamp(min=0), or with torch.nn.utils.parametrize. For an "
        "embedding, leave max_norm out."
    )


class _PaddedLookups(TorchFunctionMode):
    """Notes each lookup that has a `padding_idx`, for whose row torch gives no gradient.

    This finds the row even where the few rows that are tried have no padding.
    """

    def __init__(self) -> None:
        # Each has the table, its padding row, and whether that row was looked up.
        self.found: list[tuple[Tensor, int, bool]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.embedding and kwargs.get("padding_idx") is not None:
            ids, table = args
            row = kwargs["padding_idx"] % len(table)
            if table.requires_grad:
                self.found.append((table, row, bool((ids == row).any())))
        return func(*args, **kwargs)


def _padding_rows(trial: TrialCopy) -> Iterator[tuple[Slot, int, bool]]:
    """Yields each inferred padding row, and whether it may have an effect on the outputs."""
    theta = trial.given + trial.noise(0)
    assign(trial.parameters.values(), theta)
    with _PaddedLookups() as lookups, suppress(Exception):
        trial.module(trial.rows.clone())

    # A table may be computed from the parameters, as a pruned one is.
    rows = [
        (slot, row, is_looked_up)
        for table, row, is_looked_up in lookups.found
        for slot in _slots_behind_row(trial, table, row)
    ]
    for slot, row, is_looked_up in rows:
        moved = theta.clone()
        moved[slot.span].view(slot.shape)[row] *= -_LARGE
        is_idle = is_looked_up and torch.allclose(trial.outputs(moved), trial.outputs(theta))
        yield slot, row, not is_idle


def _slots_behind_row(trial: TrialCopy, table: Tensor, row: int) -> Iterator[Slot]:
    """Yields the inferred tensors of which that same row, and no other, makes the table's row."""
    tensors = list(trial.parameters.values())
    gradients = torch.autograd.grad(
        table[row].exp().sum(), tensors, retain_graph=True, allow_unused=True
    )
    for slot, gradient in zip(trial.slots, gradients, strict=True):
        if gradient is not None and slot.shape[:1] == table.shape[:1]:
            others = gradient.count_nonzero() - gradient[row].count_nonzero()
            if not others:
                yield slot
