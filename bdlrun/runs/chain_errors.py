"""What the differences between independent chains say about the error of their pooled answer."""

import math
from collections.abc import Iterable, Iterator
from itertools import combinations
from typing import Any

import numpy as np

from bdlrun.core.randomness import derive
from bdlrun.data.references.reference import ChainValues
from bdlrun.metrics.predictions import compared
from bdlrun.metrics.predictive import RunningPredictive
from bdlrun.metrics.scorer import Metrics, Scorer

_HALVINGS, _MOST_GROUPS, _QUANTILES, _RESAMPLES = 20, 16, 250, 200


def halvings(count: int) -> Iterator[tuple[list[int], list[int]]]:
    """Every way to halve so many chains, or 20 at random if there are more."""
    half, rng = count // 2, derive(0, "halvings")
    firsts: Iterable[Any] = (rng.permutation(count)[:half] for _ in range(_HALVINGS))
    if math.comb(count, half) <= _HALVINGS:
        firsts = (each for each in combinations(range(count), half) if count % 2 or 0 in each)
    for first in firsts:
        yield sorted(map(int, first)), [chain for chain in range(count) if chain not in first]


def floor(scorer: Scorer, predictive: RunningPredictive) -> Metrics:
    """One half of the chains scored against the other, as a mean over halvings."""
    if predictive.chains < 2:
        return {}
    some, rng = predictive.every(stride_for(scorer, predictive.rows)), derive(0, "floor")
    if some.predictions(scorer, rng, [0]).cdfs is not None:  # too slow to make for each half
        found = between_halves(scorer, chain_values(scorer, predictive, 0).values)
    else:
        found = _mean(
            scorer.distances(*(some.predictions(scorer, rng, half).values for half in halves))
            for halves in halvings(some.chains)
        )
    return {f"floor_{name}": value for name, value in found.items()}


def between_halves(scorer: Scorer, chains: np.ndarray) -> Metrics:
    return _mean(between(scorer, chains[a], chains[b]) for a, b in halvings(len(chains)))


def _mean(each: Iterable[Metrics]) -> Metrics:
    found = list(each)
    return {name: float(np.mean([own[name] for own in found])) for name in found[0]}


def sketch(
    scorer: Scorer,
    predictive: RunningPredictive,
    rng: np.random.Generator,
    chains: list[int] | None = None,
) -> np.ndarray:
    """Predictions in a small form, which distances can be taken from."""
    values = compared(predictive.predictions(scorer, rng, chains))
    return scorer.pooled([values], _QUANTILES).astype(np.float32)


def chain_values(scorer: Scorer, predictive: RunningPredictive, seed: int) -> ChainValues:
    """Many chains are joined in groups."""
    stride, rng = stride_for(scorer, predictive.rows), derive(seed, "chains")
    some = predictive.every(stride)
    groups = np.array_split(np.arange(some.chains), min(some.chains, _MOST_GROUPS))
    return ChainValues(np.stack([sketch(scorer, some, rng, g.tolist()) for g in groups]), stride)


def between(scorer: Scorer, first: np.ndarray, second: np.ndarray) -> Metrics:
    """The distances between the pooled answers of two sets of chains."""
    return scorer.distances(*(scorer.pooled(list(each), _QUANTILES) for each in (first, second)))


def monte_carlo_errors(scorer: Scorer, ours: np.ndarray, chains: ChainValues) -> Metrics:
    """Of our distances to a reference. The jackknife leaves out each of its chains in turn."""
    count, ours = len(chains.values), scorer.pooled([ours[:: chains.stride]], _QUANTILES)
    rests = (np.delete(chains.values, chain, 0)[:, : len(ours)] for chain in range(count))
    found = [scorer.distances(ours, scorer.pooled(list(rest), _QUANTILES)) for rest in rests]
    errors = {
        f"{name}_mcse": float(np.std([own[name] for own in found]) * math.sqrt(count - 1))
        for name in ("total_variation", "w1")
        if name in found[0]
    }
    if "agreement" in found[0]:
        errors["agreement_mcse"] = _agreement_error(ours, chains.values[:, : len(ours)])
    return errors


def _agreement_error(ours: np.ndarray, chains: np.ndarray) -> float:
    """By the multiplier bootstrap, since the jackknife often misses every step of an argmax."""
    count, mean = len(chains), chains.mean(0)
    deviations = (chains - mean) / math.sqrt(count * (count - 1))
    weights = derive(0, "agreement").standard_normal((_RESAMPLES, count), np.float32)
    resampled = (mean + np.tensordot(each, deviations, 1) for each in weights)
    # A resample may leave 0 to 1, so it is no argument for `metrics.agreement`.
    agreements = [np.mean(ours.argmax(-1) == each.argmax(-1)) for each in resampled]
    return float(np.std(agreements, ddof=1))


def stride_for(scorer: Scorer, rows: int) -> int:
    """From one of the rows that chains are compared on to the next."""
    return math.ceil(rows / scorer.compared_rows)
