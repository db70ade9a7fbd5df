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

# The noise floor is a mean over at most this many ways to halve the chains.
_MOST_HALVINGS = 20
# More chains than this are joined in groups, since each is kept and compared separately.
_MOST_GROUPS = 16
# A sketch keeps this many quantiles of a row's samples.
_QUANTILES = 250
# The bootstrap of the agreement takes this many resamples, which give its error to about 5%.
_RESAMPLES = 200


def halvings(chains: int) -> Iterator[tuple[list[int], list[int]]]:
    """Yields every way to split the chains in halves, or some at random if there are many."""
    half, rng = chains // 2, derive(0, "halvings")
    firsts: Iterable[Any] = (rng.permutation(chains)[:half] for _ in range(_MOST_HALVINGS))
    if math.comb(chains, half) <= _MOST_HALVINGS:
        # Equal halves would come twice, so chain 0 is kept in the first one.
        firsts = (first for first in combinations(range(chains), half) if chains % 2 or 0 in first)
    for first in firsts:
        yield sorted(map(int, first)), [chain for chain in range(chains) if chain not in first]


def noise_floor(scorer: Scorer, predictive: RunningPredictive) -> Metrics:
    """Returns the distances between two halves of the chains, as a mean over halvings."""
    if predictive.chains < 2:
        return {}
    subset, rng = predictive.every(stride_for(scorer, predictive.rows)), derive(0, "floor")
    if subset.predictions(scorer, rng, [0]).cdfs is not None:
        # Tabulating a distribution function is expensive, so it is done once for each chain.
        distances = between_halves(scorer, chain_values(scorer, predictive, 0).values)
    else:
        distances = _mean(
            scorer.distances(*(subset.predictions(scorer, rng, half).values for half in halves))
            for halves in halvings(subset.chains)
        )
    return {f"floor_{name}": value for name, value in distances.items()}


def between(scorer: Scorer, first: np.ndarray, second: np.ndarray) -> Metrics:
    """Returns the distances between the pooled sketches of two sets of chains."""
    pooled = (scorer.pooled(list(chains), _QUANTILES) for chains in (first, second))
    return scorer.distances(*pooled)


def between_halves(scorer: Scorer, chains: np.ndarray) -> Metrics:
    """Returns `between` for two halves of the chains' sketches, as a mean over halvings."""
    return _mean(
        between(scorer, chains[first], chains[second]) for first, second in halvings(len(chains))
    )


def _mean(by_halving: Iterable[Metrics]) -> Metrics:
    rows = list(by_halving)
    return {name: float(np.mean([row[name] for row in rows])) for name in rows[0]}


def sketch(
    scorer: Scorer,
    predictive: RunningPredictive,
    rng: np.random.Generator,
    chains: list[int] | None = None,
) -> np.ndarray:
    """Returns the predictions of these chains, or of all, in a small form that gives distances."""
    values = compared(predictive.predictions(scorer, rng, chains))
    return scorer.pooled([values], _QUANTILES).astype(np.float32)


def chain_values(scorer: Scorer, predictive: RunningPredictive, seed: int) -> ChainValues:
    """Returns a sketch for each chain, or for each group of chains if there are many."""
    stride, rng = stride_for(scorer, predictive.rows), derive(seed, "chains")
    subset = predictive.every(stride)
    groups = np.array_split(np.arange(subset.chains), min(subset.chains, _MOST_GROUPS))
    sketches = [sketch(scorer, subset, rng, group.tolist()) for group in groups]
    return ChainValues(np.stack(sketches), stride)


def stride_for(scorer: Scorer, rows: int) -> int:
    """Returns the step between the test rows on which chains are compared."""
    return math.ceil(rows / scorer.compared_rows)


def monte_carlo_errors(scorer: Scorer, ours: np.ndarray, chains: ChainValues) -> Metrics:
    """Returns the standard errors that a reference's chains give to our distances from it.

    They come from the jackknife, which leaves out each of the reference's chains in turn.
    """
    ours = scorer.pooled([ours[:: chains.stride]], _QUANTILES)
    theirs, count = chains.values[:, : len(ours)], len(chains.values)
    without_one = [
        scorer.distances(ours, scorer.pooled(list(np.delete(theirs, chain, 0)), _QUANTILES))
        for chain in range(count)
    ]
    errors = {
        f"{name}_mcse": float(np.std([row[name] for row in without_one]) * math.sqrt(count - 1))
        for name in ("total_variation", "w1")
        if name in without_one[0]
    }
    if "agreement" in without_one[0]:
        errors["agreement_mcse"] = _agreement_error(ours, theirs)
    return errors


def _agreement_error(ours: np.ndarray, chains: np.ndarray) -> float:
    """This is a multiplier bootstrap, since the jackknife often misses every step of an argmax."""
    count, mean = len(chains), chains.mean(0)
    deviations = (chains - mean) / math.sqrt(count * (count - 1))
    multipliers = derive(0, "agreement").standard_normal((_RESAMPLES, count), np.float32)
    resamples = (mean + np.tensordot(weights, deviations, 1) for weights in multipliers)
    # A resample may leave the range from 0 to 1, which `metrics.agreement` would refuse.
    agreements = [np.mean(ours.argmax(-1) == probs.argmax(-1)) for probs in resamples]
    return float(np.std(agreements, ddof=1))
