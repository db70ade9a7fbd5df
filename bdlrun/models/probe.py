"""What a module computes for fixed trial weights and rows, so that it can be recognised later.

The rows are made up, so a stored probe holds no training data. The work is done on the CPU and in
float64 where the module allows, so that another machine finds the same.
"""

import hashlib
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from bdlrun.models.copying import copied
from bdlrun.models.definition import definition_digest
from bdlrun.models.weights import assign, inferred, trial_weights
from bdlrun.support.randomness import derive

# Large weights reach the clamps and branches that ordinary ones seldom do.
_SCALES = (1.0, 4.0, 16.0)
_TOLERANCE = 1e-4
_VALUES_IN_ALL_ROWS, _MOST_ROWS, _MOST_OUTPUTS = 200_000, 32, 256


@dataclass(frozen=True)
class Probe:
    # The shape of a row, and the lowest and highest of the values that the network is given.
    shape: list[int]
    limits: list[float]
    are_tokens: bool
    # For each of the scales. What is not finite is None.
    outputs: list[list[float | None]]
    # A weighted sum of each tensor that is not inferred, and its norm.
    constants: dict[str, list[float]]
    definition: str
    # Whether its one output is read as the logarithm of a probability.
    is_log_probability: bool

    @classmethod
    def of(cls, module: nn.Module, shape: list[int], limits: list[float], tokens: bool) -> "Probe":
        rows = probe_rows(shape, limits, tokens)
        try:
            outputs = _outputs(copied(module, torch.float64), rows if tokens else rows.double())
        except RuntimeError:  # it has a float32 of its own
            outputs = _outputs(copied(module), rows)
        return cls(
            shape,
            limits,
            tokens,
            outputs,
            _constants(module),
            _definition(module, rows),
            hasattr(module, "is_log_probability"),
        )

    def digest(self, start: Tensor) -> str:
        """Of the network, with the weights that it starts from."""
        fractions, exponents = np.frexp(np.array(self.outputs[0], float))
        rounded = np.nan_to_num(fractions).astype(np.float16).tobytes() + exponents.tobytes()
        return hashlib.sha256(
            self.definition.encode() + start.numpy().tobytes() + rounded
        ).hexdigest()

    def difference(self, other: "Probe") -> str | None:
        for name in self.constants.keys() & other.constants.keys():
            (ours, size), (theirs, _) = self.constants[name], other.constants[name]
            if abs(ours - theirs) > 1e-5 * size:
                return f"its {name}, which is not inferred, has other values"
        for stored, found in zip(self.outputs, other.outputs, strict=True):
            known = [position for position, value in enumerate(stored) if value is not None]
            expected, actual = (np.array(each, float)[known] for each in (stored, found))
            if not np.allclose(actual, expected, 0, _TOLERANCE * np.abs(expected).max(initial=0)):
                return "it gives other outputs for the same weights and rows"
        return None


def probe_rows(shape: list[int], limits: list[float], are_tokens: bool) -> Tensor:
    rng, (low, high) = derive(0, "probe rows"), limits
    size = (int(np.clip(_VALUES_IN_ALL_ROWS // math.prod(shape), 2, _MOST_ROWS)), *shape)
    if are_tokens:
        return torch.from_numpy(rng.integers(int(low), int(high) + 1, size))
    rows = rng.uniform(low, high, size)
    rows[::2] = rng.standard_normal(size)[::2].clip(low, high)
    return torch.from_numpy(rows).float()


@torch.no_grad()
def _outputs(module: nn.Module, rows: Tensor) -> list[list[float | None]]:
    parameters, rng, found = list(inferred(module).values()), derive(0, "probe weights"), []
    for scale in _SCALES:
        theta = trial_weights([p.shape for p in parameters], scale, rng).double()
        assign(parameters, theta)
        outputs = module(rows.clone()).flatten()
        if scale > 1 and rows.numel() < _VALUES_IN_ALL_ROWS:
            # A recurrent network turns chaotic, and then its outputs tell only of the rounding.
            assign(parameters, theta * (1 + 1e-6))
            is_steady = torch.isclose(module(rows.clone()).flatten(), outputs, 1e-3, 1e-4)
            outputs = outputs if is_steady.all() else outputs * torch.nan
        some = outputs[:: -(-len(outputs) // _MOST_OUTPUTS)].tolist()
        found.append([value if math.isfinite(value) else None for value in some])
    return found


@torch.no_grad()
def _definition(module: nn.Module, rows: Tensor) -> str:
    module = copied(module)
    before = {(layer, name): v for layer in module.modules() for name, v in vars(layer).items()}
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
