"""The models that a race may try, given what the user has left open."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from bdlrun.core.elements import observed_values
from bdlrun.core.network.mlp import USUAL_HIDDEN
from bdlrun.errors import UsageError
from bdlrun.likelihoods import Gaussian, Likelihood, Mixture, NegativeBinomial, Poisson
from bdlrun.likelihoods.noise import MIN_NOISE_STD, MeanAndNoise
from bdlrun.likelihoods.recording import Bounds, Recording
from bdlrun.likelihoods.target_map import TargetMap
from bdlrun.likelihoods.warp import Warp
from bdlrun.preprocessing.scaling import Scaling

# The kinds of noise, from the simplest on. `given` stands for a likelihood that leaves none open.
# With `known`, a row has no noise beyond its own known one. Counts over an exposure have either
# a Poisson's noise, or more.
NOISES = ("given", "known", "poisson", "overdispersed", "shared", "predicted", "mixture")
# A component that sits on a pile gains nothing by being narrower than this many of the targets'
# deviations, and would shorten every step of a sampler.
_LEAST_STD_ON_A_PILE = 0.01


@dataclass(frozen=True, kw_only=True)
class Candidate:
    noise: str = "given"
    is_warped: bool = False
    # Whether its chains start from a close fit of wide weights, and not from small weights.
    starts_wide: bool = False
    # The widths of the hidden layers, if they were left open.
    hidden: tuple[int, ...] | None = None
    warps_inputs: bool = False

    @property
    def complexity(self) -> tuple[int, ...]:
        """Of candidates that score alike, the one with the least of this is chosen."""
        # A linear model comes first. A short run understates the usual network, so that is next.
        network = 0 if self.hidden == () else 1 if self.hidden in (None, USUAL_HIDDEN) else 2
        # Warped inputs guard against extreme rows, which are too rare for the race to see.
        is_exposed = not self.warps_inputs
        return network, NOISES.index(self.noise), self.is_warped, self.starts_wide, is_exposed


@dataclass(frozen=True, kw_only=True)
class TargetOptions:
    """What the user has said about the scale of a quantity."""

    # From the user's units to those in which the network sees the targets.
    scaling: Scaling = field(default_factory=Scaling)
    # None leaves it to the race whether the targets are warped.
    warp: bool | None = False
    # In the user's units. None infers them from the training rows.
    bounds: Bounds | None = None
    # Whether counts over an exposure have their rates measured against the overall one.
    centres_rates: bool = False

    @property
    def need_a_mixture(self) -> bool:
        return bool(self.warp) or self.bounds not in (None, (None, None))


@dataclass(frozen=True, kw_only=True)
class Likelihoods:
    """The likelihoods that suit the targets, the user's settings and the network's outputs."""

    # The likelihood as the user chose it, and the form of it that the network was built for.
    chosen: Likelihood
    drafted: Likelihood
    # Whether the network can be built again with other outputs.
    are_outputs_open: bool
    # The training targets as the network sees them, `[rows, targets]`.
    targets: np.ndarray
    # What else is known of those rows.
    facts: dict[str, np.ndarray] = field(default_factory=dict)
    options: TargetOptions
    # Gives the positions among those targets of the rows that are no copy of an earlier one.
    distinct_rows: Callable[[], np.ndarray]

    def __post_init__(self) -> None:
        if self.options.need_a_mixture and not isinstance(self.drafted, Gaussian | Mixture):
            raise UsageError(
                f"likelihood={self.drafted.kind} takes neither dataset.bounds nor "
                "dataset.target_scale=warp. Leave those out, or use likelihood=auto for a quantity."
            )
        if self.options.warp and "noise" in self.facts:
            raise UsageError(
                "dataset.noise is in the target's own unit, so dataset.target_scale=warp cannot go "
                "with it. Leave one of them out."
            )

    @property
    def is_event(self) -> np.ndarray:
        """Whether each target was observed, and is not censored."""
        return self.facts.get("event", np.ones(len(self.targets))) > 0

    @property
    def are_open(self) -> bool:
        """Whether the likelihood alone is reason to look at the rows."""
        lacks_maps = isinstance(self.drafted, Mixture) and not self.drafted.maps
        is_choice = self._is_noise_open and self.are_outputs_open
        return is_choice or lacks_maps or self.options.need_a_mixture or self._are_rates_open

    @property
    def _are_rates_open(self) -> bool:
        """Whether these are counts over an exposure, whose family or usual rate is to be found."""
        if "exposure" not in self.facts or not isinstance(self.drafted, Poisson | NegativeBinomial):
            return False
        lacks_rate = self.options.centres_rates and self.drafted.usual_rate is None
        return lacks_rate or self.chosen.kind == "auto"

    @property
    def is_flexible(self) -> bool:
        """Whether they are mixtures, which know the targets' bounds and step."""
        if isinstance(self.drafted, Mixture) or self.options.need_a_mixture:
            return True
        # A measurement with a known error may lie beyond any bound of what was measured.
        return self.chosen.kind == "auto" and self._is_noise_open and "noise" not in self.facts

    @property
    def _is_noise_open(self) -> bool:
        return self.chosen.noise_std == "auto" and self.drafted.has_noise

    @cached_property
    def noises(self) -> tuple[str, ...]:
        if self._are_rates_open and self.chosen.kind == "auto" and self.are_outputs_open:
            # Only a Poisson count can be censored.
            return ("poisson",) if "event" in self.facts else ("poisson", "overdispersed")
        if not self._is_noise_open or (self.drafted.shared_noises and not self.are_outputs_open):
            return ("given",)
        if "noise" in self.facts:
            further = "shared", "predicted"
            return ("known", *further) if self.are_outputs_open else further
        if not self.is_flexible and any(recording.piles for recording in self._recordings):
            return ("shared",)  # A density with a predicted noise would spike on the piles.
        may_be_mixture = self.chosen.kind == "auto" and self.are_outputs_open
        return ("shared", "predicted", "mixture") if may_be_mixture else ("shared", "predicted")

    @property
    def warps(self) -> tuple[bool, ...]:
        if self.options.warp is not None:
            return (self.options.warp,)
        may_warp = self.is_flexible and "noise" not in self.facts
        is_worthwhile = may_warp and not all(warp.is_identity for warp in self._warps)
        return (False, True) if is_worthwhile else (False,)

    def holds_noise_steady(self, candidate: Candidate) -> bool:
        """A user's module keeps its output for the noise, so its prior has to make that shared."""
        return candidate.noise == "shared" and not self.are_outputs_open

    def of(self, candidate: Candidate, min_std: float = MIN_NOISE_STD) -> Likelihood:
        """The likelihood under which the candidate runs."""
        if self._are_rates_open:
            return self._of_counts(candidate)
        is_shared = candidate.noise == "shared" and self.are_outputs_open
        noise_std = self.drafted.noise_std if candidate.noise == "given" else None
        noise_std = "shared" if is_shared else noise_std
        noise_std = MIN_NOISE_STD if candidate.noise == "known" else noise_std
        if not self.is_flexible:
            if isinstance(self.drafted, MeanAndNoise) and min_std > self.drafted.floor:
                return replace(self.drafted, noise_std=noise_std, min_std=min_std)
            return self.chosen if candidate.noise == "given" else self.chosen.with_noise(noise_std)
        mixture = self.drafted if isinstance(self.drafted, Mixture) else Mixture(components=1)
        if mixture.maps:
            return replace(mixture, noise_std=noise_std)
        components = Mixture.components if candidate.noise == "mixture" else mixture.components
        maps = self._maps(candidate)
        if noise_std is not None:
            # One noise for all rows cannot spike on a few ties, so it then keeps its density.
            maps = [
                each
                if each.recording.has_heap(column)
                else replace(each, recording=each.recording.as_points())
                for each, column in zip(maps, self._observed_columns, strict=True)
            ]
        elif any(recording.inner_piles for recording in self._recordings):
            finest = min(recording.step or np.inf for recording in self._recordings)
            min_std = max(min_std, _LEAST_STD_ON_A_PILE if finest < _LEAST_STD_ON_A_PILE else 0)
        min_std = max(min_std, getattr(self.drafted, "floor", 0))
        are_maps_idle = {(each.recording, each.warp) for each in maps} == {(Recording(), Warp())}
        if components == 1 and are_maps_idle and self.chosen.kind != "mixture":
            return Gaussian(
                noise_std=noise_std, min_std=min_std if min_std > MIN_NOISE_STD else None
            )
        return Mixture(components=components, noise_std=noise_std, min_std=min_std).with_maps(maps)

    def _of_counts(self, candidate: Candidate) -> Likelihood:
        is_overdispersed = candidate.noise == "overdispersed" or self.drafted.shared_noises
        family = NegativeBinomial if is_overdispersed else Poisson
        if not self.options.centres_rates:
            return family()
        # It is rounded, since the last bits of a sum differ between machines.
        rate = max(1, self.targets.sum()) / self.facts["exposure"].sum()
        return family(usual_rate=float(f"{rate:.3g}"))

    def for_scoring(self, likelihood: Likelihood, candidate: Candidate) -> Likelihood:
        """The same distribution, scored by the recorded intervals, as all candidates must be."""
        is_given = isinstance(self.drafted, Mixture) and bool(self.drafted.maps)
        if not self.is_flexible or is_given:
            return likelihood
        assert isinstance(likelihood, MeanAndNoise)
        if not isinstance(likelihood, Mixture):
            likelihood = Mixture(
                components=1, noise_std=likelihood.noise_std, min_std=likelihood.floor
            )
        return likelihood.with_maps(self._maps(candidate))

    def described(self, likelihood: Likelihood) -> list[str]:
        """Says in the user's units what this likelihood assumes of each target."""
        sentences = []
        for index, stored in enumerate(getattr(likelihood, "maps", ())):
            scaling, recording = self.options.scaling.of_column(index), stored["recording"]
            facts = [
                f"never {side} {round(float(scaling.undo(recording[key])), 9) + 0:g}"
                for key, side in (("low", "below"), ("high", "above"))
                if recording[key] is not None
            ]
            is_bounded = bool(facts)
            # Without an origin, the step is only a limit of precision, and no grid of the data's.
            if recording["step"] and recording["origin"] is not None:
                facts.append(f"recorded in steps of {recording['step'] * scaling.std:.3g}")
            name = "The target" if self.targets.shape[1] == 1 else f"Target {index + 1}"
            sentences += [f"{name} is taken to be {', and '.join(facts)}."] if facts else []
            if is_bounded and self.options.bounds is None:
                sentences[-1] += " To give other bounds, set dataset.bounds."
            if not self.are_outputs_open and is_bounded:
                sentences[-1] += (
                    " The module's outputs describe a value that is then clipped to that, so take "
                    "predictions from the predictive distribution."
                )
        return sentences

    def _maps(self, candidate: Candidate) -> list[TargetMap]:
        warps = self._warps if candidate.is_warped else [Warp()] * len(self._recordings)
        fitted = partial(TargetMap.fitted, are_censored=not self.is_event.all())
        return list(map(fitted, self._columns, self._recordings, warps))

    @property
    def _observed_columns(self) -> list[np.ndarray]:
        return [observed_values(column[self.is_event]) for column in self.targets.T]

    @property
    def _columns(self) -> list[np.ndarray]:
        return [observed_values(column) for column in self.targets.T]

    @cached_property
    def _recordings(self) -> list[Recording]:
        recordings = []
        for index, column in enumerate(self.targets.T):
            scaling = self.options.scaling.of_column(index)
            mean, std = float(scaling.mean), float(scaling.std)
            raw = scaling.undo(column.astype(float))
            # A target of 0 comes back from its standardised value only up to rounding.
            raw[np.abs(raw) < 1e-12 * abs(mean)] = 0
            censored, raw[~self.is_event] = raw[~self.is_event], np.nan
            # Copies of a row have equal targets however finely those were recorded.
            distinct = observed_values(raw[self.distinct_rows()])
            raw = distinct if len(np.unique(distinct)) == len(distinct) else observed_values(raw)
            recording = Recording.of(raw, self.options.bounds, censored)
            recordings.append(recording.standardised(mean, std))
        return recordings

    @cached_property
    def _warps(self) -> list[Warp]:
        is_censored = ~self.is_event if "event" in self.facts else None
        return [
            Warp.fitted(column.astype(float), recording, is_censored)
            for column, recording in zip(self._columns, self._recordings, strict=True)
        ]
