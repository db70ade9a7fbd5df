"""The posterior predictive, built up one draw at a time in memory that does not grow."""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bdlrun.bayes.likelihoods import Categorical, Likelihood
from bdlrun.evaluation.predictions import ClassPredictions, Predictions, ValuePredictions
from bdlrun.evaluation.thinned import Thinned

PREDICTIVE_SAMPLES = 1000
_IN_CPU_CACHE = 100_000  # outputs
_COMPONENTS, _FEWEST_COMPONENTS = 1024, 100
_ALL = slice(None)


@dataclass
class RunningPredictive:
    """Float64 sums, `[stretch, chain, row, ...]`.

    Stretch s holds the draws from number `starts[s]` up to the next start, so "the last L draws"
    is a sum over stretches. For regression, `components` keeps some draws' means and deviations
    to take samples from.
    """

    starts: list[int]
    counts: Tensor
    sums: dict[str, Tensor]
    components: Thinned | None

    @classmethod
    def empty(
        cls,
        likelihood: Likelihood,
        rows: int,
        has_targets: bool,
        chains: int,
        draws_per_chain: int,
        starts: list[int],
    ) -> "RunningPredictive":
        nothing = torch.zeros(0, rows, likelihood.outputs)
        terms = _terms(likelihood, nothing, torch.zeros(rows) if has_targets else None)
        totals = {name: _total(name, term) for name, term in terms.items()}
        sums = {name: t.expand(len(starts), chains, *t.shape).clone() for name, t in totals.items()}
        components = None
        if not isinstance(likelihood, Categorical):
            capacity = max(1, _COMPONENTS // chains)
            components = Thinned.empty(chains, draws_per_chain, capacity, 2, rows)
        return cls(starts, torch.zeros(len(starts), chains, dtype=torch.int64), sums, components)

    def add(
        self,
        likelihood: Likelihood,
        outputs: Tensor,
        targets: Tensor | None,
        chains: list[int],
        indices: list[int],
    ) -> None:
        """`outputs` is `[draws, rows, outputs]`."""
        outputs = outputs if outputs.is_cuda else outputs.cpu()
        at_once = len(outputs) if outputs.is_cuda else max(1, _IN_CPU_CACHE // outputs[0].numel())
        for first in range(0, len(outputs), at_once):
            part = slice(first, first + at_once)
            self._add_terms(_terms(likelihood, outputs[part], targets), chains[part], indices[part])

    def _add_terms(self, terms: dict[str, Tensor], chains: list[int], indices: list[int]) -> None:
        cells = defaultdict(list)
        for position, (chain, index) in enumerate(zip(chains, indices, strict=True)):
            cells[bisect_right(self.starts, index) - 1, chain].append(position)
        for cell, positions in cells.items():
            self.counts[cell] += len(positions)
            for name, term in terms.items():
                self._accumulate(name, cell, _total(name, term[positions]).cpu())
        if self.components is not None:
            for position in self.components.wanted(indices):
                pair = torch.stack([terms["mean"][position], terms["variance"][position].sqrt()])
                self.components.put(chains[position], indices[position], pair.float().cpu())

    def take_over(self, earlier: "RunningPredictive") -> None:
        """Start from a shorter run of the same chains, all of which lies in the first stretch."""
        self.counts[0] = earlier.counts.sum(0)
        for name, sums in earlier.sums.items():
            self.sums[name][0] = _total(name, sums)
        if self.components is not None and earlier.components is not None:
            self.components.copy_chains(earlier.components)

    @classmethod
    def joined(cls, parts: list["RunningPredictive"]) -> "RunningPredictive":
        """The chains of several runs side by side, in one stretch."""
        sums = {
            name: torch.cat([_total(name, part.sums[name]) for part in parts])[None]
            for name in parts[0].sums
        }
        components = [part.components for part in parts if part.components is not None]
        counts = torch.cat([part.counts.sum(0) for part in parts])[None]
        return cls([0], counts, sums, Thinned.joined(components) if components else None)

    def predictions(
        self, rng: np.random.Generator, chains: slice = _ALL, start: int = 0
    ) -> Predictions:
        """From the chosen chains' draws, number `start` (one of `starts`) and later."""
        chosen = (slice(self.starts.index(start), None), chains)
        count = int(self.counts[chosen].sum())
        totals = {n: _total(n, sums[chosen].flatten(0, 1)).numpy() for n, sums in self.sums.items()}
        if self.components is None:
            return ClassPredictions(totals["probs"] / count, totals["entropy"] / count)
        mean, noise = totals["mean"] / count, totals["variance"] / count
        components = self.components.pooled(chains, start).numpy()
        return ValuePredictions(
            mean=mean,
            uncertainty=noise + np.maximum(totals["square"] / count - mean**2, 0),
            samples=_sample_mixture(components, rng),
            samples_suffice=len(components) >= min(count, _FEWEST_COMPONENTS),
            data_uncertainty=noise,
            log_density=totals["log_density"] - np.log(count) if "cdf" in totals else None,
            cdf=totals["cdf"] / count if "cdf" in totals else None,
        )

    def _accumulate(self, name: str, cell: tuple[int, int], total: Tensor) -> None:
        sums = self.sums[name]
        sums[cell] = sums[cell].logaddexp(total) if name == "log_density" else sums[cell] + total


def _terms(likelihood: Likelihood, outputs: Tensor, targets: Tensor | None) -> dict[str, Tensor]:
    """What each draw adds to the sums."""
    outputs = outputs.double()
    if isinstance(likelihood, Categorical):
        # With rows last, the softmax vectorises however few the classes are.
        log_probs = outputs.mT.contiguous().log_softmax(1)
        probs = log_probs.exp()
        return {"probs": probs.mT, "entropy": -(probs * log_probs).sum(1)}
    mean, std = likelihood.mean_and_std(outputs)
    terms = {"mean": mean, "square": mean.square(), "variance": std.square()}
    if targets is not None:
        targets = targets.to(outputs.device)
        terms["log_density"] = likelihood.log_prob(outputs, targets)
        terms["cdf"] = torch.special.ndtr((targets - mean) / std)
    return terms


def _total(name: str, values: Tensor) -> Tensor:
    """Over the first dimension. Densities are summed as logarithms, since they may underflow."""
    return values.logsumexp(0) if name == "log_density" else values.sum(0)


def _sample_mixture(components: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Samples `[rows, samples]`, spread evenly over the components, each with its own noise."""
    count, _, rows = components.shape
    places = np.arange(PREDICTIVE_SAMPLES) * count + rng.integers(count, size=(rows, 1))
    picks, row = places // PREDICTIVE_SAMPLES, np.arange(rows)[:, None]
    noise = rng.standard_normal(picks.shape, np.float32)
    return components[picks, 0, row] + components[picks, 1, row] * noise
