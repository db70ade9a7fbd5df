"""What a module computes for fixed trial weights and rows, so that it can be recognised later.

Its rows are no training rows: each of their values comes from another one. The work is done on the
CPU and in float64 where the module allows, so that another machine finds the same.
"""

import hashlib
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bdlrun.core.network.copying import copied
from bdlrun.core.network.definition import definition_digest
from bdlrun.core.network.named_inputs import Parts, whole_columns
from bdlrun.core.network.weights import assign, inferred, trial_weights
from bdlrun.core.randomness import derive

# Trial weights have these sizes. Large ones reach clamps and branches that ordinary ones seldom do.
_SCALES = (1.0, 4.0, 16.0)
# Outputs may differ from the stored ones by this fraction of the largest.
_TOLERANCE = 1e-4
# A probe is stored as JSON, so its rows have at most this many values in all.
_MOST_STORED_VALUES = 16_384
# This many rows are enough to take each branch that real rows often take.
_MOST_ROWS = 64
# At most this many outputs are stored for each size of the weights.
_MOST_OUTPUTS = 256
# Each token of a text is a pass through a language model, so a probe has at most this many.
_MOST_TOKENS = 2048


@dataclass(frozen=True)
class Probe:
    """A module's fingerprint. Its fields, and how they are computed, are a stored format.

    Attributes:
        rows: Some rows, or for rows too large to store, their shape and the range of their values.
        outputs: The outputs for each size of the weights. A value that is not finite is None.
        constants: A weighted sum of each tensor that is not inferred, and its norm.
        definition: The `definition_digest`.
        is_log_probability: Whether its one output is read as the logarithm of a probability.
    """

    rows: dict[str, Any]
    outputs: list[list[float | None]]
    constants: dict[str, list[float]]
    definition: str
    is_log_probability: bool

    @classmethod
    def of(cls, module: nn.Module, described: dict[str, Any]) -> "Probe":
        rows = probe_rows(described)
        double = rows.double() if rows.is_floating_point() else rows
        outputs = _outputs(copied(module, torch.float64), double)
        if not outputs[0]:  # the module casts to float32 itself
            outputs = _outputs(copied(module), rows)
        is_log = hasattr(module, "is_log_probability")
        return cls(described, outputs, _constants(module), _definition(module, rows), is_log)

    def digest(self, start: Tensor) -> str:
        """Digests the network, with the weights that it starts from."""
        fractions, exponents = np.frexp(np.array([*chain(*self.outputs)], float))
        rounded = np.nan_to_num(fractions).astype(np.float16).tobytes() + exponents.tobytes()
        return hashlib.sha256(
            self.definition.encode() + start.numpy().tobytes() + rounded
        ).hexdigest()

    def difference(self, other: "Probe") -> str | None:
        """Says how the other probe's module differs from this one's, if it does."""
        for name in self.constants.keys() & other.constants.keys():
            (ours, size), (theirs, _) = self.constants[name], other.constants[name]
            if abs(ours - theirs) > 1e-5 * size:
                return f"its {name}, which is not inferred, has other values"
        for stored, found in zip(self.outputs, other.outputs, strict=True):
            found = found if len(found) == len(stored) else [None] * len(stored)
            known = [position for position, value in enumerate(stored) if value is not None]
            expected, actual = (np.array(values, float)[known] for values in (stored, found))
            if not np.allclose(actual, expected, 0, _TOLERANCE * np.abs(expected).max(initial=0)):
                return "it gives other outputs for the same weights and rows"
        return None


def describe_rows(
    inputs: np.ndarray, unscaled_columns: Sequence[int] = (), parts: Parts = ()
) -> dict[str, Any]:
    """Makes a probe's rows from real ones. Flags, codes and padding keep their own values."""
    shape, count = inputs.shape[1:], min(_MOST_ROWS, _MOST_STORED_VALUES // inputs[0].size)
    if parts:
        unscaled_columns = whole_columns(parts)
        count = min(count, max(4, _MOST_TOKENS // max(1, len(unscaled_columns))))
    if count < 4:
        described: dict[str, Any] = {
            "shape": shape,
            "limits": [inputs.min().item(), inputs.max().item()],
        }
        if len(shape) == 1 and unscaled_columns:  # an index cannot be drawn between the limits
            described["columns"] = [[i, inputs[:, i].max().item()] for i in unscaled_columns]
        return described
    picks = derive(0, "probe rows").integers(len(inputs), size=(count - 2, *shape))
    return {
        "values": [
            *np.take_along_axis(inputs, picks, 0).tolist(),
            inputs.min(0).tolist(),
            inputs.max(0).tolist(),
        ]
    }


def probe_rows(described: dict[str, Any]) -> Tensor:
    """Gives the rows that `describe_rows` has described."""
    if dtype := described.get("dtype"):
        return torch.from_numpy(probe_rows(described | {"dtype": None}).numpy().astype(dtype))
    if "values" in described:
        return torch.tensor(described["values"])
    rng, (low, high), size = derive(0, "probe rows"), described["limits"], (2, *described["shape"])
    if isinstance(low, int):
        return torch.from_numpy(rng.integers(low, high + 1, size))
    rows = torch.from_numpy(rng.uniform(low, high, size)).float()
    for column, value in described.get("columns", ()):
        rows[:, column] = value
    return rows


@torch.no_grad()
def _outputs(module: nn.Module, rows: Tensor) -> list[list[float | None]]:
    parameters, rng = list(inferred(module).values()), derive(0, "probe weights")
    found: list[list[float | None]] = []
    for scale in _SCALES:
        theta = trial_weights([p.shape for p in parameters], scale, rng).double()
        assign(parameters, theta)
        found.append([])
        with suppress(Exception):  # a module need not accept such weights
            outputs = module(rows.clone()).flatten()
            if scale > 1 and rows.numel() <= _MOST_STORED_VALUES:
                # A recurrent network turns chaotic, and then its outputs tell only of the rounding.
                assign(parameters, theta * (1 + 1e-6))
                if not torch.allclose(module(rows.clone()).flatten(), outputs, 1e-3, 1e-4, True):
                    continue
            thinned = outputs[:: -(-len(outputs) // _MOST_OUTPUTS)].tolist()
            found[-1] = [value if math.isfinite(value) else None for value in thinned]
    return found


@torch.no_grad()
def _definition(module: nn.Module, rows: Tensor) -> str:
    module = copied(module)
    before = {(layer, name): v for layer in module.modules() for name, v in vars(layer).items()}
    with suppress(Exception):
        module(rows[:1].clone())
    # What a pass assigns is a cache, such as a pruned weight, and follows from the rest.
    for layer in module.modules():
        for name, value in list(vars(layer).items()):
            if isinstance(value, Tensor) and value is not before.get((layer, name)):
                delattr(layer, name)
    return definition_digest(module)


def _constants(module: nn.Module) -> dict[str, list[float]]:
    sums = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor) and tensor.is_floating_point() and not tensor.requires_grad:
            values = tensor.detach().cpu().to_dense().flatten().double().nan_to_num(0, 0, 0)
            weights = torch.arange(1, len(values) + 1, dtype=torch.float64).sin()
            sums[name] = [float(values @ weights), float(values.norm())]
    return sums
