"""The shape that every method has.

A method's file is imported to check a command. So it takes `torch`, `Tensor` and `Problem` from
here, where none of them imports torch before it is used.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from bdlrun.errors import UsageError
from bdlrun.settings import MethodSettings
from bdlrun.support.deferred import Tensor, torch
from bdlrun.support.remarks import Remark

if TYPE_CHECKING:
    from bdlrun.bayes.problem import Problem
else:
    Problem = Any

__all__ = ["Draws", "Method", "Plan", "Problem", "Remark", "Report", "Step", "Tensor", "torch"]

State = TypeVar("State")
Table = list[dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What a method will do, known before it starts."""

    chains: int
    draws_per_chain: int
    # The method is finished when its steps have reported this much work, counted in `unit`.
    work: int
    unit: str
    # Whether the chains aim at one distribution, so that R-hat and ESS mean something.
    is_mcmc: bool = False
    # Sweeps or iterations from one draw to the next.
    thin: int = 1
    # How it computes: equal bits are promised only for an equal execution.
    execution: str = ""
    # The config keys that shorten the run.
    shorten_with: str = ""
    # Said before the run starts.
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Draws:
    """Row i of `theta` is draw number `indices[i]` of chain `chains[i]`, in rising order."""

    theta: Tensor
    chains: list[int]
    indices: list[int]
    # Set where each draw predicts through the network linearised at these parameters.
    centres: Tensor | None = None
    # What the sampler knows of each draw, under ArviZ's names.
    statistics: dict[str, Tensor] = field(default_factory=dict)

    def take(self, positions: Sequence[int]) -> "Draws":
        chains, indices = ([each[i] for i in positions] for each in (self.chains, self.indices))
        centres = None if self.centres is None else self.centres[list(positions)]
        statistics = {name: each[list(positions)] for name, each in self.statistics.items()}
        return Draws(self.theta[list(positions)], chains, indices, centres, statistics)

    def split(self, size: int) -> list["Draws"]:
        places = range(len(self.chains))
        return (
            [self.take(places[i : i + size]) for i in places[::size]]
            if size < len(places)
            else [self]
        )

    def to(self, device: Any) -> "Draws":
        centres = None if self.centres is None else self.centres.to(device)
        return replace(self, theta=self.theta.to(device), centres=centres)

    @classmethod
    def one_per_chain(cls, theta: Tensor, index: int) -> "Draws":
        return cls(theta, list(range(len(theta))), [index] * len(theta))


@dataclass(frozen=True, kw_only=True)
class Step:
    """What happened in one step."""

    work: int
    draws: Draws | None = None
    # A figure or two for the progress bar.
    status: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Report:
    """What a method has to say of a finished run. Each table becomes a CSV file."""

    metrics: dict[str, float] = field(default_factory=dict)
    tables: dict[str, Table] = field(default_factory=dict)
    notes: Sequence[Remark] = ()
    warnings: Sequence[Remark] = ()


class Method(ABC, Generic[State]):
    """The object holds only what follows from the problem, the settings and the seed.

    All that the future depends on is in the state: a dataclass or dict of tensors and plain
    values, which `step` may update in place. Checkpoints store its fields by name.
    """

    Settings: ClassVar[type[MethodSettings]]
    title: ClassVar[str]
    # Raise this with any change to the method's results, so that old runs are not reused.
    version: ClassVar[int] = 1
    # The setting that `continue_from` may raise.
    length_key: ClassVar[str | None] = None
    # Settings that say how many draws are made and how they are computed, but not what they are
    # draws of. Runs that differ in these can be pooled.
    amount_keys: ClassVar[tuple[str, ...]] = ()
    # Settings that may follow from the length, and that a continued run takes from the earlier one.
    inherited_keys: ClassVar[tuple[str, ...]] = ()
    # Those of its own metrics that a pool adds up.
    summed_metrics: ClassVar[tuple[str, ...]] = ()
    # Whether it accepts or rejects by densities, which lower precision would blur.
    needs_float32: ClassVar[bool] = False
    # Whether it stays within a prior's support, which a gradient does not show.
    takes_bounded_priors: ClassVar[bool] = False
    # Whether its draws come with `centres`, which take as much room again.
    is_linearised: ClassVar[bool] = False
    # Settings for a run of a few steps on any network. The tests run every method with them.
    brief: ClassVar[dict[str, Any]] = {}

    plan: Plan

    def __init__(self, problem: Problem, settings: Any, seed: int) -> None:
        self.problem, self.settings, self.seed = problem, settings, seed
        if problem.prior.is_bounded and not self.takes_bounded_priors:
            raise UsageError(
                f"method={settings.kind} follows gradients, and would leave the bounds of your "
                "prior. Use method=gibbs."
            )

    @abstractmethod
    def init(self) -> State: ...

    @abstractmethod
    def step(self, state: State) -> tuple[State, Step]: ...

    def report(self, state: State) -> Report:
        return Report()

    @classmethod
    def report_of_chains(cls, chains: Table) -> Report | None:
        """The report of a pool, if it follows from the rows of its members' `chains` tables."""
        return None

    def snapshot(self, state: State) -> Draws | None:
        """Its answer so far, for the cost curve, while it has not yet made any draw."""
        return None

    @classmethod
    def keys_for_budget(cls, given: Mapping[str, Any], passes: int) -> dict[str, Any]:
        """What to change in the `given` settings, so that a run takes about so many passes."""
        if "budget" not in given:
            raise UsageError(f"method={given['kind']} has no budget. Give its settings that key.")
        return {"budget": passes}

    @classmethod
    def least_memory(cls, settings: Any, parameters: int) -> dict[str, int]:
        """Bytes that a run cannot do without, by the config key that makes them so many."""
        return {"method.chains": 4 * 3 * parameters * getattr(settings, "chains", 1)}

    @classmethod
    def resolve(cls, settings: Any) -> tuple[MethodSettings, dict[str, str]]:
        """The settings with any file read, and digests of what else the results depend on."""
        return settings, {}
