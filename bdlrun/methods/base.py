"""The shape that every method has."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Generic, Self, TypeVar

from torch import Tensor

from bdlrun.checks import Checked, is_number
from bdlrun.core.remarks import Remark
from bdlrun.errors import UsageError
from bdlrun.problem import Problem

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
    # Describes the compute route. Results are bitwise reproducible only on the same route.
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
        if size >= len(places):
            return [self]
        return [self.take(places[first : first + size]) for first in places[::size]]

    def to(self, device: Any) -> "Draws":
        centres = None if self.centres is None else self.centres.to(device)
        return replace(self, theta=self.theta.to(device), centres=centres)

    @classmethod
    def one_per_chain(cls, theta: Tensor, index: int) -> "Draws":
        return cls(theta, list(range(len(theta))), [index] * len(theta))


@dataclass(frozen=True, kw_only=True)
class Step:
    """What happened in one step."""

    # How much of the plan's work it has done.
    work: int = 1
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


@dataclass(kw_only=True)
class Keys(Checked):
    """What a run needs to know of its method before there is a problem."""

    prefix = "method."
    # The name of its YAML file.
    kind: str = field(default="custom", init=False, repr=False)

    title: ClassVar[str] = "Custom method"
    # Raise this with any change to the method's results, so that old runs are not reused.
    version: ClassVar[int] = 1
    # The key that `continue_from` may raise.
    length_key: ClassVar[str | None] = None
    # Keys that change the number of draws or how they are computed, but not their distribution.
    # Runs that differ only in these can be pooled.
    amount_keys: ClassVar[tuple[str, ...]] = ()
    # Keys that may follow from the length, and that a continued run takes from the earlier one.
    inherited_keys: ClassVar[tuple[str, ...]] = ()
    # Those of its own metrics that a pool adds up.
    summed_metrics: ClassVar[tuple[str, ...]] = ()
    # Whether it accepts or rejects by densities, which lower precision would blur.
    needs_float32: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        # Subclasses go on to fill in the keys that were left out.
        self._as_given = {each.name: getattr(self, each.name) for each in fields(self) if each.init}

    def with_budget(self, passes: int) -> Self:
        """The same method, in about so many passes. Keys that were left out follow that length."""
        usual = replace(self, **self._as_given)
        keys = {key: getattr(self, key) for key in self._as_given}
        for key, given in self._as_given.items():
            is_open = given is None or (isinstance(given, str) and given == "auto")
            if is_open and keys[key] == getattr(usual, key):  # and has not been set since
                keys[key] = given
        return replace(self, **keys | self.keys_for_budget(keys, passes))

    @classmethod
    def report_of_chains(cls, chains: Table) -> Report | None:
        """The report of a pool, if it follows from the rows of its members' `chains` tables."""
        return None

    @classmethod
    def keys_for_budget(cls, given: Mapping[str, Any], passes: int) -> dict[str, Any]:
        """What to change in the `given` keys, so that a run takes about so many passes."""
        if "budget" not in given:
            raise UsageError(f"{cls.__name__} cannot keep to a budget. Give it a field `budget`.")
        return {"budget": passes}

    @property
    def aimed_temperature(self) -> float:
        """Of the posterior that it is meant to approximate.

        A temperature of 0, or one that the method picks itself, is only a means to the plain one.
        """
        given = None if self.kind == "custom" else getattr(self, "temperature", None)
        return given if is_number(given) and given else 1.0

    def least_memory(self, parameters: int) -> dict[str, int]:
        """Bytes that a run cannot do without, by the config key that makes them so many."""
        return {"method.chains": 4 * 3 * parameters * (getattr(self, "chains", None) or 1)}

    def resolved(self) -> Self:
        """This method, after reading any files that its keys name."""
        return self

    def code_digests(self) -> dict[str, str]:
        """Hashes of the code that its results depend on, besides its keys and version."""
        return {}


@dataclass(kw_only=True)
class Method(Keys, ABC, Generic[State]):
    """A way to draw from a posterior. Its fields are its config keys.

    A subclass defines `prepare`, `init` and `step`. They are called on a copy that `bind` has
    given the `problem`, the `seed` and the `plan`, so the object that you hold never changes.

    All that later steps depend on must be in the state: tensors, numbers and text, in dataclasses,
    dicts and lists. Checkpoints store it by the names of its fields.
    """

    # Whether it stays within a prior's support, which a gradient does not show.
    takes_bounded_priors: ClassVar[bool] = False
    # Whether its draws come with `centres`, which take as much room again.
    is_linearised: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in {"init", "step", "plan", "report", "problem", "seed"} & self._as_given.keys():
            raise UsageError(f"A method has its own `{name}`. Give your field another name.")

    def bind(self, problem: Problem, seed: int) -> Self:
        """A copy that is ready to run on this problem."""
        if problem.prior.family.is_bounded and not self.takes_bounded_priors:
            raise UsageError(
                f"method={self.kind} follows gradients, and would leave the bounds of your prior. "
                "Use method=gibbs."
            )
        bound = copy.copy(self)
        bound._attach(problem, seed)
        return bound

    def _attach(self, problem: Problem, seed: int) -> None:
        self.problem, self.seed = problem, seed
        self.plan = self.prepare()

    @abstractmethod
    def prepare(self) -> Plan:
        """Set up what follows from the problem and stays the same, and say what the run will do."""

    @abstractmethod
    def init(self) -> State:
        """The state before the first step."""

    @abstractmethod
    def step(self, state: State) -> tuple[State, Step]:
        """A short piece of the work. It may change the state in place."""

    def report(self, state: State) -> Report:
        """Its own metrics, tables and remarks, once it has finished."""
        return Report()

    def snapshot(self, state: State) -> Draws | None:
        """Its answer so far, for the cost curve, while it has not yet made any draw."""
        return None
