"""The posterior predictive, built up one draw at a time in memory that does not grow."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bdlrun.core.randomness import derive
from bdlrun.metrics.predictions import Components, Predictions
from bdlrun.metrics.scorer import Scorer
from bdlrun.metrics.thinned import Thinned

# From some draws' outputs to terms that are summed besides the scorer's, such as a teacher's.
ExtraTerms = Callable[[Tensor], dict[str, Tensor]]

# A CPU computes the terms of this many outputs at a time, so that they stay in its cache.
_OUTPUTS_IN_CPU_CACHE = 100_000
# A prediction's thousand samples come from at most this many draws, which is about one from each.
_DRAWS_TO_SAMPLE_FROM = 1024


@dataclass
class RunningPredictive:
    """Sums over the draws of a scorer's terms. Its fields are stored in checkpoints.

    Attributes:
        starts: The draws of each chain are divided into stretches, which begin at these numbers.
            "The last L draws" is then a sum over stretches.
        counts: The number of draws, `[stretch, chain]`.
        sums: For each term, its float64 sums, `[stretch, chain, row, ...]`.
        components: For regression, the distributions of some draws, to take samples from.
    """

    starts: list[int]
    counts: Tensor
    sums: dict[str, Tensor]
    components: Thinned | None

    @classmethod
    def empty(
        cls,
        scorer: Scorer,
        rows: int,
        has_targets: bool,
        chains: int,
        draws_per_chain: int,
        starts: list[int],
        file: Path | None = None,
        mixture_size: int = _DRAWS_TO_SAMPLE_FROM,
        extra_terms: ExtraTerms | None = None,
    ) -> "RunningPredictive":
        """At most `mixture_size` components are kept, in `file` if they are too many for memory."""
        # The terms of one blank draw give the names and shapes.
        blank = torch.zeros(1, rows, scorer.likelihood.outputs, dtype=torch.float64)
        terms = scorer.terms(blank, scorer.blank_targets(rows) if has_targets else None)
        terms |= extra_terms(blank) if extra_terms else {}
        components = None
        if "components" in terms:
            capacity, shape = max(1, mixture_size // chains), terms.pop("components").shape[1:]
            components = Thinned.empty(chains, draws_per_chain, capacity, *shape, file=file)
        sums = {
            name: _total(name, term[:0]).expand(len(starts), chains, *term.shape[1:]).clone()
            for name, term in terms.items()
        }
        return cls(starts, torch.zeros(len(starts), chains, dtype=torch.int64), sums, components)

    def add(
        self,
        scorer: Scorer,
        outputs: Tensor,
        targets: Tensor | None,
        chains: list[int],
        indices: list[int],
        extra_terms: ExtraTerms | None = None,
    ) -> None:
        """Adds `outputs[draws, rows, outputs]`. `indices` numbers the draws in their `chains`."""
        at_once = len(outputs)
        if not outputs.is_cuda:
            outputs = outputs.cpu()
            at_once = max(1, _OUTPUTS_IN_CPU_CACHE // outputs[0].numel())
        for first in range(0, len(outputs), at_once):
            group = slice(first, first + at_once)
            in_float64 = outputs[group].double()
            terms = scorer.terms(in_float64, targets)
            terms |= extra_terms(in_float64) if extra_terms else {}
            self._add_terms(terms, chains[group], indices[group])

    def _add_terms(self, terms: dict[str, Tensor], chains: list[int], indices: list[int]) -> None:
        if self.components is not None:
            components = terms.pop("components")
            for position in self.components.wanted(indices):
                component = components[position].float().cpu()
                self.components.put(chains[position], indices[position], component)
        cells = defaultdict(list)
        for position, (chain, index) in enumerate(zip(chains, indices, strict=True)):
            stretch = bisect_right(self.starts, index) - 1
            cells[stretch, chain].append(position)
        for cell, positions in cells.items():
            self.counts[cell] += len(positions)
            for name, term in terms.items():
                add = torch.logaddexp if _is_logarithm(name) else torch.add
                sums = self.sums[name]
                sums[cell] = add(sums[cell], _total(name, term[positions]).cpu())

    def take_over(self, earlier: "RunningPredictive") -> None:
        """Starts from a shorter run of the same chains, all of which lies in the first stretch."""
        self.counts[0] = earlier.counts.sum(0)
        for name, sums in earlier.sums.items():
            self.sums[name][0] = _total(name, sums)
        if self.components is not None and earlier.components is not None:
            self.components.copy_chains(earlier.components)

    @classmethod
    def joined(
        cls, parts: list["RunningPredictive"], file: Path | None = None
    ) -> "RunningPredictive":
        """Puts the chains of several runs side by side, in one stretch."""
        sums = {
            name: torch.cat([_total(name, part.sums[name]) for part in parts])[None]
            for name in parts[0].sums
        }
        components = [part.components for part in parts if part.components is not None]
        counts = torch.cat([part.counts.sum(0) for part in parts])[None]
        return cls([0], counts, sums, Thinned.joined(components, file) if components else None)

    @property
    def chains(self) -> int:
        return self.counts.shape[1]

    @property
    def rows(self) -> int:
        return next(iter(self.sums.values())).shape[2]

    def every(self, stride: int) -> "RunningPredictive":
        """Keeps only the rows 0, `stride`, 2 `stride` and so on."""
        components = self.components
        if components is not None and stride > 1:
            values = torch.as_tensor(components.values[..., ::stride])
            components = replace(components, values=values)
        sums = {name: by_row[:, :, ::stride] for name, by_row in self.sums.items()}
        return replace(self, sums=sums, components=components)

    def predictions(
        self,
        scorer: Scorer,
        rng: np.random.Generator,
        chains: Sequence[int] | None = None,
        start: int = 0,
        folder: Path | None = None,
        with_samples: bool = True,
    ) -> Predictions:
        """Predicts from the chosen chains' draws, from number `start` on, which is in `starts`.

        Samples that are too many for memory go to a file in `folder`.
        """
        chains = range(self.chains) if chains is None else chains
        means, draws = self.means(chains, start)
        components = None
        if (kept := self.components) is not None:
            of_rows = partial(kept.pooled, chains, start)
            components = Components(kept.count(chains, start), of_rows, folder, with_samples)
        return scorer.predictions(means, components, draws, rng)

    def means(self, chains: Sequence[int], start: int = 0) -> tuple[dict[str, np.ndarray], int]:
        """Gives each term's mean over those chains from draw `start` on, and the draws' number."""
        cells = slice(self.starts.index(start), None), [*chains]
        draws = int(self.counts[cells].sum())
        means = {}
        for name, sums in self.sums.items():
            total = _total(name, sums[cells].flatten(0, 1)).numpy()
            means[name] = total - np.log(draws) if _is_logarithm(name) else total / draws
        return means, draws


def predict(scorer: Scorer, groups: Iterable[Tensor], rows: int, draws: int) -> Predictions:
    """Predicts from the outputs of so many draws, which come a few at a time."""
    predictive = RunningPredictive.empty(scorer, rows, False, 1, draws, [0])
    seen = 0
    for outputs in groups:
        indices = list(range(seen, seen + len(outputs)))
        predictive.add(scorer, outputs, None, [0] * len(outputs), indices)
        seen += len(outputs)
    return predictive.predictions(scorer, derive(0, "predict"))


def _is_logarithm(name: str) -> bool:
    """Densities may underflow, so a term whose name ends so is a logarithm, and summed as one."""
    return name.endswith("log_density")


def _total(name: str, values: Tensor) -> Tensor:
    """Sums a term over its first dimension."""
    return values.logsumexp(0) if _is_logarithm(name) else values.sum(0)
