"""What the differences between independent chains say about the error of their pooled answer."""

import math
from collections.abc import Iterable, Iterator
from itertools import combinations
from typing import Any

import numpy as np

from bdlrun.compute.randomness import derive
from bdlrun.data.references.reference import ChainValues
from bdlrun.evaluation.predictive import RunningPredictive
from bdlrun.evaluation.scorer import Metrics, Scorer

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
    some, rng = predictive.every(_stride(scorer, predictive)), derive(0, "floor")
    found = [
        scorer.distances(*(some.predictions(scorer, rng, half).values for half in halves))
        for halves in halvings(some.chains)
    ]
    return {f"floor_{name}": float(np.mean([own[name] for own in found])) for name in found[0]}


def chain_values(scorer: Scorer, predictive: RunningPredictive, seed: int) -> ChainValues:
    """Many chains are joined in groups."""
    stride, rng = _stride(scorer, predictive), derive(seed, "chains")
    some = predictive.every(stride)
    groups = np.array_split(np.arange(some.chains), min(some.chains, _MOST_GROUPS))
    values = (some.predictions(scorer, rng, group.tolist()).values for group in groups)
    pooled = [scorer.pooled([each], _QUANTILES) for each in values]
    return ChainValues(np.stack(pooled).astype(np.float32), stride)


def distance(scorer: Scorer, first: np.ndarray, second: np.ndarray) -> float:
    """Between the pooled answers of two sets of chains."""
    ours, theirs = (scorer.pooled(list(each), _QUANTILES) for each in (first, second))
    return scorer.distances(ours, theirs)[scorer.distance]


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


def _stride(scorer: Scorer, predictive: RunningPredictive) -> int:
    return math.ceil(predictive.rows / scorer.compared_rows)
