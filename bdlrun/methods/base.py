"""The shape that every method has."""

from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from torch import Tensor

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

    @classmethod
    def one_per_chain(cls, theta: Tensor, index: int) -> "Draws":
        return cls(theta, list(range(len(theta))), [index] * len(theta))


@dataclass(frozen=True, kw_only=True)
class Step:
    """What happened in one step."""

    work: int
    # Training rows gone through, over their number and summed over members.
    passes: float
    draws: Draws | None = None
    # A figure or two for the progress bar.
    status: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Report:
    """What a method has to say of a finished run. Each table becomes a CSV file."""

    metrics: dict[str, float] = field(default_factory=dict)
    tables: dict[str, Table] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


class Method(Protocol[State]):
    """The object holds only what follows from the problem, the settings and the seed.

    All that the future depends on is in the state: a dataclass or dict of tensors and plain
    values, which `step` may update in place.
    """

    plan: Plan

    def init(self) -> State: ...

    def step(self, state: State) -> tuple[State, Step]: ...

    def report(self, state: State) -> Report: ...
