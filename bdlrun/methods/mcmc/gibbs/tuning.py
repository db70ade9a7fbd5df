"""Proposal variances: where they start, and how burn-in moves them."""

import csv
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bdlrun import checks
from bdlrun.checks import positive
from bdlrun.errors import UsageError
from bdlrun.methods.mcmc.gibbs.blocks import Blocks

# The paper's choice for its four layers at a batch of 3,000, here stretched to any depth.
_FIRST_LAYER, _MIDDLE_LAYERS, _LAST_LAYER = 1e-2, 1e-4, 1e-5
_LOG_VARIANCE_RANGE = (-50.0, 20.0)


def check_variances(key: str, given: Any) -> None:
    if given is None or isinstance(given, str):
        return
    for variance in given if isinstance(given, list | tuple) else [given]:
        checks.require(checks.is_number(variance), key, given, "a number or a list of numbers")
        positive(key, variance)


def read_variances(given: Any) -> Any:
    """The path of an acceptance table becomes its variances."""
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
    """Robbins-Monro steps on the log-variances. All chains share, and inform, the same ones."""

    def __init__(self, blocks: Blocks, per: str, target: float, device: torch.device) -> None:
        self._target = target
        sizes = blocks.per_layer.tolist()
        self._layer_sizes = sizes if per == "layer" else None
        self._layer = torch.from_numpy(blocks.layer).to(device)

    def tuned(self, variances: Tensor, log_ratios: Tensor, sweep: int) -> Tensor:
        # The probability of acceptance has the same mean as the decision, with less noise.
        rates = torch.where(log_ratios.isfinite(), log_ratios.clamp(max=0).exp(), 0).mean(0)
        if self._layer_sizes is not None:
            rates = torch.stack([layer.mean() for layer in rates.split(self._layer_sizes)])
            rates = rates[self._layer]
        gain = (1 + sweep / 20) ** -0.6
        return (variances.log() + gain * (rates - self._target)).clamp(*_LOG_VARIANCE_RANGE).exp()
