"""A user's own method, given as two functions:

    init(problem, chains, **options) -> state
    step(problem, state, **options) -> (state, theta)

`theta` is one draw for each chain, `[chains, parameters]`.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from bdlrun.errors import NonFiniteError, UsageError
from bdlrun.methods.base import Draws, Method, Plan, Problem, Remark, Report, Step, torch
from bdlrun.settings.checks import at_least, given, positive, setting
from bdlrun.settings.method import MethodSettings
from bdlrun.support import user_code
from bdlrun.support.randomness import derive

_ANY_NUMBER_OF_STEPS = 10**9
_UNKNOWN_COST = (
    "Your method's passes are unknown, since it calls neither the problem's densities and "
    "gradients nor network.outputs."
)


@dataclass(kw_only=True)
class CustomMethodSettings(MethodSettings):
    kind: str = "custom"
    # `package.module` or `file.py`.
    module: str | None = setting(None, given, "the file or module that defines your init and step")
    # Calls of `step`, and how many of the first give no draw.
    steps: int = 1000
    burn_in: int = setting(0, at_least, 0)
    chains: int = setting(1, positive)
    # Passes over the training rows at which it ends, even if steps are left.
    budget: int | None = setting(None, positive)
    # Whether to report R-hat, ESS and the floor.
    is_mcmc: bool = True
    # Passed to both functions by name.
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        at_least("method.steps", self.steps, self.burn_in + 1)


@dataclass
class CustomState:
    steps: int
    users: Any
    # Rows that went through the network, summed over the chains.
    rows: int = 0


class CustomMethod(Method[CustomState]):
    Settings = CustomMethodSettings
    title = "Custom method"
    length_key = "steps"
    needs_float32 = True
    takes_bounded_priors = True
    amount_keys = ("steps", "burn_in", "chains", "budget")
    settings: CustomMethodSettings

    @classmethod
    def resolve(cls, settings: Any) -> tuple[MethodSettings, dict[str, str]]:
        return settings, {"method_code": user_code.source_digest(settings.module, True)}

    def __init__(self, problem: Problem, settings: CustomMethodSettings, seed: int) -> None:
        super().__init__(problem, settings, seed)
        module = user_code.load_module(settings.module or "")
        self._init, self._step = (user_code.function_in(module, name) for name in ("init", "step"))
        self._steps = settings.steps
        if settings.budget:
            self._steps = min(settings.steps, self._steps_within(settings.budget))
        self.plan = Plan(
            chains=settings.chains,
            draws_per_chain=self._steps - settings.burn_in,
            work=self._steps,
            unit="step",
            is_mcmc=settings.is_mcmc,
            execution="your own init and step",
            shorten_with="method.steps",
        )

    @classmethod
    def keys_for_budget(cls, given: Mapping[str, Any], passes: int) -> dict[str, Any]:
        is_unset = given["steps"] == CustomMethodSettings.steps
        return {"budget": passes} | ({"steps": _ANY_NUMBER_OF_STEPS} if is_unset else {})

    def _steps_within(self, budget: int) -> int:
        """By the cost of a trial step. What is kept of the draws is spaced by their number."""
        seen, start = self.problem.rows_seen, self.init()
        cost = self._advance(start)[0].rows - start.rows
        self.problem.rows_seen = seen
        if not cost:
            raise UsageError(f"{_UNKNOWN_COST} So it cannot keep to a budget. Use those calls.")
        steps = math.ceil((budget * self.problem.rows - start.rows) / cost)
        if steps <= self.settings.burn_in:
            raise self._spent_too_soon(max(0, steps))
        return steps

    def _spent_too_soon(self, steps: int) -> UsageError:
        return UsageError(
            f"method.budget={self.settings.budget} is spent after {steps} steps, before any draw. "
            f"Use method.burn_in={steps // 4}, or a larger budget."
        )

    def init(self) -> CustomState:
        seen = self.problem.rows_seen
        with self._calling("init", 0):
            users = self._init(self.problem, self.settings.chains, **self.settings.options)
        return CustomState(0, users, self.problem.rows_seen - seen)

    def step(self, state: CustomState) -> tuple[CustomState, Step]:
        self.problem.rows_seen += state.rows * (state.steps == 0)  # those of `init`
        after, draws = self._advance(state)
        is_spent = after.rows >= (self.settings.budget or math.inf) * self.problem.rows
        if is_spent and draws is None:
            raise self._spent_too_soon(after.steps)
        return after, Step(work=self._steps - state.steps if is_spent else 1, draws=draws)

    def _advance(self, state: CustomState) -> tuple[CustomState, Draws | None]:
        seen = self.problem.rows_seen
        with self._calling("step", state.steps):
            result = self._step(self.problem, state.users, **self.settings.options)
        shape = (self.settings.chains, self.problem.size)
        theta = result[1] if isinstance(result, tuple) and len(result) == 2 else None
        if not isinstance(theta, torch.Tensor) or theta.shape != shape:
            raise UsageError(
                f"Your step must return (state, theta), with theta of shape {list(shape)}."
            )
        if not theta.isfinite().all():
            raise NonFiniteError(f"Your step returned non-finite values in step {state.steps + 1}.")
        index, theta = (
            state.steps - self.settings.burn_in,
            theta.detach().to(self.problem.device, torch.float32),
        )
        draws = Draws.one_per_chain(theta, index) if index >= 0 else None
        rows = state.rows + self.problem.rows_seen - seen
        return CustomState(state.steps + 1, result[0], rows), draws

    def report(self, state: CustomState) -> Report:
        if state.rows:
            return Report()
        return Report(metrics={"passes": math.nan}, notes=[Remark("unknown_cost", _UNKNOWN_COST)])

    @contextmanager
    def _calling(self, function: str, position: int) -> Iterator[None]:
        """Torch's own generator is seeded for each call, so plain `torch.randn` resumes exactly."""
        device, seed = (
            self.problem.device,
            int(derive(self.seed, function, position).integers(2**63)),
        )
        gpus = [device] if device.type != "cpu" else []
        with (
            torch.random.fork_rng(gpus, device_type=device.type),
            user_code.blamed_on(f"Your {function}"),
        ):
            if gpus:
                torch.manual_seed(seed)
            else:
                torch.default_generator.manual_seed(seed)
            computed = self.problem.network.rows_computed
            yield
            self.problem.rows_seen += self.problem.network.rows_computed - computed
