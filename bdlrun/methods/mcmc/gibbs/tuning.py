"""The proposals' variances: where they start, how the burn-in tunes them, and how well they did.

A run's acceptance tables list the tuned variances, so a later run can start from such a table.
"""

import csv
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bdlrun import checks
from bdlrun.checks import positive
from bdlrun.core.remarks import Remark
from bdlrun.errors import UsageError
from bdlrun.methods.base import Table
from bdlrun.methods.mcmc.gibbs.blocks import Blocks

# These are the paper's variances for its four layers at a batch of 3,000. They serve any depth.
_FIRST_LAYER = 1e-2
_MIDDLE_LAYERS = 1e-4
_LAST_LAYER = 1e-5
# Tuning keeps a log-variance in this range, so that a step is neither 0 nor infinite in float32.
_LOG_VARIANCE_RANGE = (-50.0, 20.0)
# With fewer sweeps than this, even a healthy block may go without an acceptance.
_SWEEPS_TO_JUDGE = 100
# A block is reported as stuck if a chain accepts a smaller fraction of its proposals.
_STUCK_RATE = 0.01
# The steps are reported as too small if a larger fraction of all proposals is accepted.
_TIMID_RATE = 0.8


def check_variances(key: str, given: Any) -> None:
    if given is None or isinstance(given, str):
        return
    for variance in given if isinstance(given, list | tuple) else [given]:
        checks.require(checks.is_number(variance), key, given, "a number or a list of numbers")
        positive(key, variance)


def read_variances(given: Any) -> Any:
    """Replaces the path of an acceptance table by its variances, and leaves any other value."""
    if not isinstance(given, str):
        return given
    try:
        with Path(given).expanduser().open(newline="", encoding="utf-8-sig") as file:
            return [float(row["proposal_variance"]) for row in csv.DictReader(file)]
    except (OSError, KeyError, TypeError, ValueError, csv.Error) as error:
        raise UsageError(
            f"method.proposal_variance={given} is neither a number, nor a list of numbers, nor a "
            "run's acceptance.csv or blocks.csv as bdlrun wrote it. Give one of these."
        ) from error


def initial_variances(given: object, blocks: Blocks) -> np.ndarray:
    """A variance for each block, from one for all, one per layer or one per block."""
    layers = len(blocks.layer_names)
    if given is None:
        given = [_FIRST_LAYER, *[_MIDDLE_LAYERS] * (layers - 2), _LAST_LAYER][:layers]
    values = np.atleast_1d(np.asarray(given, float))
    if len(values) == 1:
        return np.full(len(blocks), values[0])
    if len(values) == layers:
        return values[blocks.layer]
    if len(values) == len(blocks):
        return values
    raise UsageError(
        f"method.proposal_variance has {len(values)} values, but the model has {layers} layers "
        f"and {len(blocks)} blocks. Give one value, one for each layer or one for each block."
    )


class Tuner:
    """Takes Robbins-Monro steps on the log-variances, which all chains share and inform."""

    def __init__(self, blocks: Blocks, per: str, target: float, device: torch.device) -> None:
        self._target = target
        self._layer_sizes = blocks.per_layer.tolist() if per == "layer" else None
        self._layer = torch.from_numpy(blocks.layer).to(device)

    def tuned(self, variances: Tensor, log_ratios: Tensor, sweep: int) -> Tensor:
        # The probability of acceptance has the same mean as the decision, with less noise.
        rates = torch.where(log_ratios.isfinite(), log_ratios.clamp(max=0).exp(), 0).mean(0)
        if self._layer_sizes is not None:
            rates = torch.stack([layer.mean() for layer in rates.split(self._layer_sizes)])
            rates = rates[self._layer]
        gain = (1 + sweep / 20) ** -0.6
        return (variances.log() + gain * (rates - self._target)).clamp(*_LOG_VARIANCE_RANGE).exp()


def acceptance_tables(blocks: Blocks, variances: np.ndarray, rates: np.ndarray) -> dict[str, Table]:
    """A table by layer and a table by block. `rates` is `[chains, blocks]`."""
    pooled_rates, sizes = rates.mean(0), np.diff(blocks.bounds)
    by_layer = [
        {
            "layer": layer + 1,
            "name": name,
            "blocks": int(blocks.per_layer[layer]),
            "proposal_variance": _geometric_mean(variances[blocks.layer == layer]),
            "acceptance_rate": float(pooled_rates[blocks.layer == layer].mean()),
        }
        for layer, name in enumerate(blocks.layer_names)
    ]
    by_block = [
        {
            "block": block,
            "layer": int(blocks.layer[block]) + 1,
            "size": int(sizes[block]),
            "proposal_variance": float(variances[block]),
            "acceptance_rate": float(pooled_rates[block]),
        }
        for block in range(len(blocks))
    ]
    return {"acceptance": by_layer, "blocks": by_block}


def _geometric_mean(values: np.ndarray) -> float:
    """Equal values are returned as they are, so that the table shows what the user gave."""
    return float(values[0] if np.ptp(values) == 0 else np.exp(np.log(values).mean()))


def acceptance_warnings(
    blocks: Blocks, rates: np.ndarray, sweeps: int, adapted: bool
) -> list[Remark]:
    if sweeps < _SWEEPS_TO_JUDGE:
        return []
    warnings = []
    stuck = rates.min(0) < _STUCK_RATE
    if stuck.any():
        layers = ", ".join(str(layer + 1) for layer in np.unique(blocks.layer[stuck]))
        warnings.append(
            Remark(
                "stuck_blocks",
                f"{stuck.sum()} of {len(blocks)} blocks, in layer {layers}, are stuck: a chain "
                f"accepted under {_STUCK_RATE:.0%} of their proposals. Use method.adapt=true "
                "method.adapt_per=block, smaller blocks, or a lower method.proposal_variance.",
            )
        )
    if rates.mean() > _TIMID_RATE:
        remedy = "Raise method.burn_in" if adapted else "Use method.adapt=true"
        warnings.append(
            Remark(
                "timid_proposals",
                f"{rates.mean():.0%} of the proposals were accepted, so the steps are small and "
                f"the chain moves slowly. {remedy}, or raise method.proposal_variance.",
            )
        )
    return warnings
