"""The base of a researcher's own sampler, which leaves only the chain's transition to write."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bdlrun.backends.log_likelihood import RowCount
from bdlrun.checks import at_least, leaves_a_draw, positive, setting
from bdlrun.core.randomness import derive
from bdlrun.core.remarks import Remark
from bdlrun.core.user_code import blamed_on
from bdlrun.errors import NonFiniteError, UsageError
from bdlrun.methods.base import Draws, Method, Plan, Report, Step

# The length of a chain whose steps and budget are both left out.
_USUAL_STEPS = 1000
_UNKNOWN_COST = (
    "Your method's passes are unknown, since it calls neither the problem's densities and "
    "gradients nor network.outputs."
)


@dataclass
class ChainState:
    steps: int
    # What `first_state` and `transition` return.
    user_state: Any
    # Rows that went through the network, summed over the chains.
    rows: int = 0


@dataclass(kw_only=True)
class MarkovChain(Method[ChainState]):
    """A sampler that gives one draw for each chain at each step.

    A subclass defines `first_state` and `transition`, which use `self.problem`. Torch's own
    generator is seeded for each call of them, so `torch.randn` is repeatable and resumes exactly.

    Args:
        steps: Calls of `transition`. None is as many as `budget` allows, or without one 1,000.
        burn_in: How many of the first steps give no draw.
        chains: How many chains run side by side.
        budget: Passes over the training rows, summed over the chains, at which the run ends.
        is_mcmc: Whether to report R-hat, ESS and the noise floor.
        compile: Whether to compile `value_and_gradient`. None does so if that pays.
    """

    steps: int | None = None
    burn_in: int = setting(0, at_least, 0)
    chains: int = setting(1, positive)
    budget: int | None = setting(None, positive)
    is_mcmc: bool = True
    compile: bool | None = None

    length_key = "steps"
    takes_bounded_priors = True
    # What messages call `first_state` and `transition`.
    _names = "first_state", "transition"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.steps is None and self.budget is None:
            self.steps = _USUAL_STEPS
        if self.steps is not None:
            leaves_a_draw("method.steps", self.steps, "method.burn_in", self.burn_in)

    @abstractmethod
    def first_state(self) -> Any:
        """Tensors, numbers and text, in lists and dicts: all that later steps depend on."""

    @abstractmethod
    def transition(self, state: Any) -> tuple[Any, Tensor]:
        """The next state, and each chain's draw as `[chains, problem.size]`."""

    def metrics(self, state: Any) -> dict[str, float]:
        """Figures of your own to report from the last state, such as `acceptance_rate`."""
        return {}

    def prepare(self) -> Plan:
        limits = self.steps, self._steps_within(self.budget) if self.budget else None
        steps = min(limit for limit in limits if limit)
        self.problem.expect_gradients(steps, (self.budget or 0) * self.problem.rows, self.compile)
        return Plan(
            chains=self.chains,
            draws_per_chain=steps - self.burn_in,
            work=steps,
            unit="step",
            is_mcmc=self.is_mcmc,
            execution="your own code",
            shorten_with="method.steps",
        )

    def _steps_within(self, budget: int) -> int:
        """Estimates the steps from the cost of a trial step, since thinning needs their number."""
        start = self.init()
        cost = self._advance(start)[0].rows - start.rows
        if not cost:
            raise UsageError(f"{_UNKNOWN_COST} So it cannot keep to a budget. Use those calls.")
        steps = math.ceil((budget * self.problem.rows - start.rows) / cost)
        if steps <= self.burn_in:
            raise self._spent_too_soon(max(0, steps))
        return steps

    def _spent_too_soon(self, steps: int) -> UsageError:
        return UsageError(
            f"method.budget={self.budget} is spent after {steps} steps, before any draw. "
            f"Use method.burn_in={steps // 4}, or a larger budget."
        )

    def init(self) -> ChainState:
        with self._calling("init", 0, self._names[0]) as cost:
            user_state = self.first_state()
        return ChainState(0, user_state, cost.rows)

    def step(self, state: ChainState) -> tuple[ChainState, Step]:
        after, draws = self._advance(state)
        # The first step also pays for the first state.
        self.problem.count_rows(after.rows - state.rows if state.steps else after.rows)
        is_spent = after.rows >= (self.budget or math.inf) * self.problem.rows
        if is_spent and draws is None:
            raise self._spent_too_soon(after.steps)
        return after, Step(work=self.plan.work - state.steps if is_spent else 1, draws=draws)

    def _advance(self, state: ChainState) -> tuple[ChainState, Draws | None]:
        """Calls `transition`, and checks what it returns."""
        with self._calling("step", state.steps, self._names[1]) as cost:
            result = self.transition(state.user_state)
        shape = (self.chains, self.problem.size)
        theta = result[1] if isinstance(result, tuple) and len(result) == 2 else None
        if not isinstance(theta, Tensor) or theta.shape != shape:
            raise UsageError(
                f"Your {self._names[1]} must return (state, theta), with theta of shape "
                f"{list(shape)}."
            )
        if not theta.isfinite().all():
            raise NonFiniteError(f"Your method gave non-finite values in step {state.steps + 1}.")
        # The draw is copied, since the next step may change it in place.
        theta = theta.detach().to(self.problem.device, torch.float32, copy=True)
        index, prior = state.steps - self.burn_in, self.problem.prior
        if index >= 0 and prior.family.is_bounded and not prior.log_density(theta).isfinite().all():
            raise UsageError(
                f"Your method's draw in step {state.steps + 1} lies outside the prior's bounds. "
                "Start within them, and reject a proposal that leaves them."
            )
        draws = Draws.one_per_chain(theta, index) if index >= 0 else None
        return ChainState(state.steps + 1, result[0], state.rows + cost.rows), draws

    def report(self, state: ChainState) -> Report:
        with blamed_on("Your metrics"):
            metrics = dict(self.metrics(state.user_state))
        for name, value in metrics.items():
            with blamed_on(f"Reading your metric {name} as one number"):
                metrics[name] = float(value)
        if state.rows:
            return Report(metrics=metrics)
        notes = [Remark("unknown_cost", _UNKNOWN_COST)]
        return Report(metrics=metrics | {"passes": math.nan}, notes=notes)

    @contextmanager
    def _calling(self, purpose: str, position: int, name: str) -> Iterator[RowCount]:
        """Seeds torch for the user's code, blames it for its errors, and measures its cost."""
        device = self.problem.device
        seed = int(derive(self.seed, purpose, position).integers(2**63))
        gpus = [device] if device.type != "cpu" else []
        with torch.random.fork_rng(gpus, device_type=device.type), blamed_on(f"Your {name}"):
            if gpus:
                torch.manual_seed(seed)
            else:
                torch.default_generator.manual_seed(seed)
            with self.problem.counting_apart() as cost, self.problem.counting_outputs():
                yield cost
