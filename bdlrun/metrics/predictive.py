"""The posterior predictive, built up one draw at a time in memory that does not grow."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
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
from bdlrun.runs.teacher import Teacher
from bdlrun.settings import EvaluationSettings

_IN_CPU_CACHE = 100_000  # outputs


@dataclass
class RunningPredictive:
    """Float64 sums, `[stretch, chain, row, ...]`.

    Stretch s holds the draws from number `starts[s]` up to the next start, so "the last L draws"
    is a sum over stretches. For regression, `components` keeps some draws' distributions
    to take samples from.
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
        mixture_size: int = EvaluationSettings.mixture_size,
        teacher: Teacher | None = None,
    ) -> "RunningPredictive":
        nothing = torch.zeros(1, rows, scorer.likelihood.outputs, dtype=torch.float64)
        terms = scorer.terms(nothing, scorer.blank_targets(rows) if has_targets else None)
        terms |= teacher.terms(nothing) if teacher else {}
        components = None
        if (kept := terms.pop("components", None)) is not None:
            capacity = max(1, mixture_size // chains)
            components = Thinned.empty(
                chains, draws_per_chain, capacity, *kept.shape[1:], file=file
            )
        totals = {name: _total(name, term[:0]) for name, term in terms.items()}
        sums = {name: t.expand(len(starts), chains, *t.shape).clone() for name, t in totals.items()}
        return cls(starts, torch.zeros(len(starts), chains, dtype=torch.int64), sums, components)

    def add(
        self,
        scorer: Scorer,
        outputs: Tensor,
        targets: Tensor | None,
        chains: list[int],
        indices: list[int],
        teacher: Teacher | None = None,
    ) -> None:
        """`outputs` is `[draws, rows, outputs]`."""
        outputs = outputs if outputs.is_cuda else outputs.cpu()
        at_once = len(outputs) if outputs.is_cuda else max(1, _IN_CPU_CACHE // outputs[0].numel())
        for first in range(0, len(outputs), at_once):
            part = slice(first, first + at_once)
            some = outputs[part].double()
            terms = scorer.terms(some, targets) | (teacher.terms(some) if teacher else {})
            self._add_terms(terms, chains[part], indices[part])

    def _add_terms(self, terms: dict[str, Tensor], chains: list[int], indices: list[int]) -> None:
        if self.components is not None:
            kept = terms.pop("components")
            for position in self.components.wanted(indices):
                self.components.put(
                    chains[position], indices[position], kept[position].float().cpu()
                )
        cells = defaultdict(list)
        for position, (chain, index) in enumerate(zip(chains, indices, strict=True)):
            cells[bisect_right(self.starts, index) - 1, chain].append(position)
        for cell, positions in cells.items():
            self.counts[cell] += len(positions)
            for name, term in terms.items():
                self._accumulate(name, cell, _total(name, term[positions]).cpu())

    def take_over(self, earlier: "RunningPredictive") -> None:
        """Start from a shorter run of the same chains, all of which lies in the first stretch."""
        self.counts[0] = earlier.counts.sum(0)
        for name, sums in earlier.sums.items():
            self.sums[name][0] = _total(name, sums)
        if self.components is not None and earlier.components is not None:
            self.components.copy_chains(earlier.components)

    @classmethod
    def joined(
        cls, parts: list["RunningPredictive"], file: Path | None = None
    ) -> "RunningPredictive":
        """The chains of several runs side by side, in one stretch."""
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
        """For the rows 0, `stride`, 2 `stride` and so on."""
        kept = self.components
        if kept is not None and stride > 1:
            kept = replace(kept, values=torch.as_tensor(kept.values[..., ::stride]))
        sums = {name: each[:, :, ::stride] for name, each in self.sums.items()}
        return replace(self, sums=sums, components=kept)

    def predictions(
        self,
        scorer: Scorer,
        rng: np.random.Generator,
        chains: Sequence[int] | None = None,
        start: int = 0,
        folder: Path | None = None,
        with_samples: bool = True,
    ) -> Predictions:
        """From the chosen chains' draws, number `start` (one of `starts`) and later.

        Samples that are too many for memory go to a file in `folder`.
        """
        chains = range(self.chains) if chains is None else chains
        means, count = self.means(chains, start)
        kept, components = self.components, None
        if kept is not None:
            components = Components(
                kept.count(chains, start), partial(kept.pooled, chains, start), folder, with_samples
            )
        return scorer.predictions(means, components, count, rng)

    def means(self, chains: Sequence[int], start: int = 0) -> tuple[dict[str, np.ndarray], int]:
        """Of each term over those chains' draws from number `start` on, and the draws' count."""
        chosen = slice(self.starts.index(start), None), [*chains]
        count = int(self.counts[chosen].sum())
        totals = {n: _total(n, sums[chosen].flatten(0, 1)).numpy() for n, sums in self.sums.items()}
        return {
            name: total - np.log(count) if name.endswith("log_density") else total / count
            for name, total in totals.items()
        }, count

    def _accumulate(self, name: str, cell: tuple[int, int], total: Tensor) -> None:
        sums = self.sums[name]
        sums[cell] = (
            sums[cell].logaddexp(total) if name.endswith("log_density") else sums[cell] + total
        )


def predict(scorer: Scorer, outputs: Iterable[Tensor], rows: int, draws: int) -> Predictions:
    """From the outputs of so many draws, which come a few at a time."""
    predictive, seen = RunningPredictive.empty(scorer, rows, False, 1, draws, [0]), 0
    for some in outputs:
        predictive.add(scorer, some, None, [0] * len(some), list(range(seen, seen + len(some))))
        seen += len(some)
    return predictive.predictions(scorer, derive(0, "predict"))


def _total(name: str, values: Tensor) -> Tensor:
    """Over the first dimension. Densities are summed as logarithms, since they may underflow."""
    return values.logsumexp(0) if name.endswith("log_density") else values.sum(0)
