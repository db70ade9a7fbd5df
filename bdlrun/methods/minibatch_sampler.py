"""What SGHMC and SGLD share. With g a minibatch estimate of the log-posterior's gradient,

    m <- (1 - friction) m + h g + N(0, 2 friction h temperature);    theta <- theta + m.

`step_tuning` has the automatic h.
"""

import math
from dataclasses import dataclass
from typing import Any

from bdlrun.errors import NonFiniteError
from bdlrun.methods import step_tuning, warm_start
from bdlrun.methods.arrival import Arrival, after_a_fit, share_of_warmup
from bdlrun.methods.base import Draws, Method, Plan, Problem, Remark, Report, Step, Tensor, torch
from bdlrun.methods.curvature import along, from_axes
from bdlrun.methods.step_tuning import TunedStep
from bdlrun.methods.temperature import Readings
from bdlrun.methods.trainer import Trainer, Training
from bdlrun.settings.checks import at_least, auto_or_positive, enough_budget, positive, setting
from bdlrun.settings.method import Length
from bdlrun.support.devices import precise, sharing_cores
from bdlrun.support.randomness import derive, derive_on

# In lifetimes of the momentum. A step that swings faster pumps energy into the chain.
_SHORTEST_CYCLE = 20


@dataclass(kw_only=True)
class SamplerSettings(warm_start.WarmStartSettings):
    chains: int = setting(2, positive)
    # Each chain is first trained with `optimizer`, and then has `burn_in` epochs without a draw.
    # Left out, they are a thirtieth and a tenth of the chain, and more of a short one.
    map_epochs: Length = setting(None, at_least, 0)
    burn_in: int | None = setting(None, positive)
    # The length of a cosine cycle of the step. 0 keeps it constant.
    cycle_epochs: int = setting(0, at_least, 0)
    # `auto` tunes h.
    lr: Any = setting("auto", auto_or_positive)
    temperature: float = setting(1.0, at_least, 0)

    def __post_init__(self) -> None:
        super().__post_init__()
        epochs = self.budget // self.chains
        if self.map_epochs is None:
            self.map_epochs = max(10, epochs // 30)
        self.burn_in = self.burn_in or max(1, epochs // 10, min(20, epochs // 4))
        needed = self.chains * (self.map_epochs + self.burn_in + 1) + self.tuning_passes
        enough_budget(self.budget, needed, "method.chains, method.map_epochs or method.burn_in")

    @property
    def tuning_passes(self) -> int:
        search = warm_start.SEARCH_PASSES if self.search_lr and self.map_epochs else 0
        return search + (self.chains * step_tuning.PASSES if self.lr == "auto" else 0)


@dataclass
class SamplerState:
    """The chains are the members of `warm_start`, which stays on as their position."""

    epoch: int
    warm_start: Training
    momentum: Tensor
    mean_square: Tensor
    # None where `lr` is a number.
    tuned: TunedStep | None
    kinetic: Readings
    configurational: Readings
    # Of the MAP fit, once it has been chosen.
    map_lr: float = 0.0


class MinibatchSampler(Method[SamplerState]):
    length_key = "budget"
    amount_keys = ("budget", "map_epochs", "burn_in", "chains", "group_size", "compile")
    inherited_keys = ("arrival", "map_epochs", "burn_in")
    summed_metrics = ("epochs", "blow_ups", "arrival_passes")
    friction: float

    def __init__(self, problem: Problem, settings: Any, seed: int) -> None:
        super().__init__(problem, settings, seed)
        self.trainer = Trainer(problem, settings, seed, settings.budget, members=settings.chains)
        self._first_draw = settings.map_epochs + settings.burn_in
        epochs = (settings.budget - settings.tuning_passes) // settings.chains
        allowance = after_a_fit(share_of_warmup(settings.burn_in))
        self.arrival = Arrival(problem, settings.arrival, allowance)
        self._cycle_steps = settings.cycle_epochs * self.trainer.batches.per_epoch
        if self._cycle_steps and settings.lr == "auto":
            self._cycle_steps = max(self._cycle_steps, round(_SHORTEST_CYCLE / self.friction))
        self._update = self.trainer.gradients.replayed(self._move)
        self.plan = Plan(
            chains=settings.chains,
            draws_per_chain=epochs - self._first_draw,
            work=epochs * settings.chains,
            unit="epoch",
            is_mcmc=True,
            execution=self.trainer.describe(settings.chains),
            shorten_with="method.budget",
        )

    def fixed_step(self, state: SamplerState) -> Tensor:
        """h at the top of a cycle, where `lr` is a number."""
        return torch.full_like(state.momentum, self.settings.lr)

    def observe(self, state: SamplerState, gradient: Tensor, step: int) -> None:
        """Each gradient of the burn-in, where `lr` is a number."""

    def init(self) -> SamplerState:
        chains = list(range(self.settings.chains))
        theta = self.problem.initial(self.seed, chains)
        return SamplerState(
            epoch=0,
            warm_start=self.trainer.start(chains, 0, theta),
            momentum=torch.zeros_like(theta),
            mean_square=torch.zeros_like(theta),
            tuned=TunedStep.at(theta) if self.settings.lr == "auto" else None,
            kinetic=Readings(),
            configurational=Readings(),
        )

    def step(self, state: SamplerState) -> tuple[SamplerState, Step]:
        training, index = state.warm_start, state.epoch - self._first_draw
        theta, is_fitting = training.theta, state.epoch < self.settings.map_epochs
        if not is_fitting and self.arrival.is_due(training.climb):
            self.trainer.climb(training, self.arrival)
            skipped = self.arrival.charged(training.climb) if training.climb.is_over else 0
            state.epoch += skipped
            return state, Step(work=skipped * len(theta))
        if state.epoch == self.settings.map_epochs and not training.climb.is_over:
            self.arrival.judge_without_climb(training.climb, training.gains)
        log_likelihood = self._fit(state) if is_fitting else self._sample(state)
        state.epoch += 1
        # A blow-up in an epoch's last steps shows only in the next, so the draws lag by one.
        theta = state.tuned.refuge if state.tuned else theta
        return state, Step(
            work=len(theta),
            draws=Draws.one_per_chain(theta.clone(), index) if index >= 0 else None,
            status={"train_nll": -log_likelihood},
        )

    def _first_epoch(self, state: SamplerState) -> int:
        """Of the burn-in."""
        return self.settings.map_epochs + self.arrival.charged(state.warm_start.climb)

    def _fit(self, state: SamplerState) -> float:
        optimizer = self.settings.optimizer
        if self.settings.search_lr:
            state.map_lr = state.map_lr or warm_start.searched(self.trainer, optimizer)
            optimizer = warm_start.with_rate(optimizer, state.map_lr)
        return self.trainer.run_epoch(state.warm_start, optimizer, self.settings.map_epochs)

    def _sample(self, state: SamplerState) -> float:
        theta, gradients, tuned = state.warm_start.theta, self.trainer.gradients, state.tuned
        with sharing_cores(gradients.route.has_own_threads):
            if tuned and state.epoch in TunedStep.epochs(
                self._first_epoch(state), self._first_draw
            ):
                # The variance of a batch's gradient, over the Fisher information.
                noise = self.problem.rows / self.trainer.batches.size - 1
                # The batches heat a chain as h^2 and the injected noise as h. Over a cosine cycle
                # those have 3/8 and 1/2 of their peaks.
                noise *= 3 / 4 if self.settings.cycle_epochs else 1
                rng = derive(self.seed, "curvature", state.epoch)
                steps = self.settings.burn_in * self.trainer.batches.per_epoch / self.friction
                tuned.tune(gradients, theta, noise / (2 * self.friction), steps, rng)
                state.momentum.zero_()
            before = theta.clone()
            log_likelihoods, temperatures = self.sample_epoch(state)
        if tuned:
            heat = self.settings.temperature
            sound = tuned.take_back_blow_ups(self.problem, theta, before, log_likelihoods, heat)
            state.momentum[~sound] = 0
            temperatures = temperatures if sound.all() else None
        else:
            self._require_finite(state, log_likelihoods)
        if temperatures is not None:
            state.kinetic.add(temperatures[:1].tolist())
            state.configurational.add(temperatures[1:].tolist())
        return log_likelihoods.mean().item()

    def sample_epoch(self, state: SamplerState) -> tuple[Tensor, Tensor | None]:
        """Each chain's mean log-likelihood of a row, and the two temperatures if they were read."""
        problem, settings, batches = self.problem, self.settings, self.trainer.batches
        theta, chains, momentum = state.warm_start.theta, state.warm_start.chains, state.momentum
        rows = batches.epoch([(chain, 0, state.epoch) for chain in chains])
        targets = problem.targets[rows]
        generators = [derive_on(problem.device, self.seed, "sghmc", c, state.epoch) for c in chains]
        first_step = (state.epoch - self._first_epoch(state)) * batches.per_epoch
        cycles = [self._cycle(first_step + batch) for batch in range(batches.per_epoch)]
        noise, gradient, temperatures = torch.empty_like(theta), torch.empty_like(theta), None
        total, heat = precise(theta.new_zeros(len(theta))), 2 * self.friction * settings.temperature
        peak = state.tuned.step if state.tuned else self.fixed_step(state)
        peak_noise, is_burning_in = (heat * peak).sqrt(), state.epoch < self._first_draw
        for batch, cycle in enumerate(cycles):
            for chain_noise, generator in zip(noise, generators, strict=True):
                chain_noise.normal_(generator=generator)
            if is_observed := is_burning_in and not state.tuned:
                # The step follows this very gradient, so the two halves of a move are taken apart.
                found, gradient = batches.gradients.ascent(
                    theta, rows[batch], targets=targets[batch]
                )
                self.observe(state, gradient, first_step + batch)
                peak, total = self.fixed_step(state), total + found
                peak_noise = (heat * peak).sqrt()
            scales = (
                (peak, peak_noise) if cycle == 1 else (cycle * peak, math.sqrt(cycle) * peak_noise)
            )
            if is_observed:
                self._push(theta, momentum, gradient, noise, *scales)
                continue
            if is_read := not is_burning_in and cycle >= 0.5 and batch == state.epoch % len(cycles):
                offset, kinetic = (
                    self._origin(state) - theta,
                    (momentum.square() / scales[0]).mean(),
                )
            inputs = [rows[batch], targets[batch], noise, *scales]
            if state.tuned and state.tuned.axes is not None:
                inputs.append(state.tuned.axes)
            self._update([theta, momentum, total, gradient], inputs)
            if is_read:
                kinetic *= 1 - self.friction / 2  # what a step of finite length adds
                temperatures = torch.stack([kinetic, (offset * gradient).mean()])
        return total / (batches.per_epoch * batches.size), temperatures

    def _origin(self, state: SamplerState) -> Tensor:
        """Of the configurational temperature. Any fixed point serves, but a far one adds noise.

        A network's chain never gets far enough from its own start to measure from there.
        """
        is_linear = state.tuned is not None and state.tuned.axes is not None
        return state.warm_start.best_theta if is_linear else self.problem.prior.mean

    def _move(
        self, theta: Tensor, momentum: Tensor, total: Tensor, gradient: Tensor, *inputs: Tensor
    ) -> None:
        rows, targets, *others = inputs
        log_likelihood, found = self.trainer.gradients.ascent(theta, rows, targets=targets)
        total += log_likelihood
        self._push(theta, momentum, gradient.copy_(found), *others)

    def _push(
        self,
        theta: Tensor,
        momentum: Tensor,
        gradient: Tensor,
        noise: Tensor,
        step: Tensor,
        noise_std: Tensor,
        axes: Tensor | None = None,
    ) -> None:
        momentum.mul_(1 - self.friction)
        momentum.addcmul_(step, along(axes, gradient)).addcmul_(noise_std, noise)
        theta.add_(from_axes(axes, momentum))

    def snapshot(self, state: SamplerState) -> Draws:
        return Draws.one_per_chain(state.warm_start.theta, 0)

    def report(self, state: SamplerState) -> Report:
        aim, notes, warnings = self.settings.temperature, [], []
        metrics: dict[str, float] = {"epochs": self.plan.work}
        if aim != 1:
            text = f"At temperature {aim:g}, {self.title} aims at a tempered posterior."
            notes.append(Remark("tempered", text))
        if state.tuned:
            metrics["step_size"] = state.tuned.step.median().item()
            metrics["blow_ups"] = state.tuned.blow_ups
            text = f"The step h was tuned to {metrics['step_size']:.2g} for the median coordinate."
            notes.append(Remark("tuned", text))
        for name in ("configurational", "kinetic")[: 1 + (self.friction < 1)]:
            if (readings := getattr(state, name)).count:
                metrics[f"{name}_temperature"] = readings.mean
                warnings += readings.warnings(name, aim, "method.lr")
        report = Report(metrics=metrics, notes=notes, warnings=warnings[:1])
        return self.arrival.reported(state.warm_start.climb, report, "method.budget")

    def _cycle(self, step: int) -> float:
        length = self._cycle_steps
        return (1 + math.cos(math.pi * (step % length) / length)) / 2 if length else 1.0

    def _require_finite(self, state: SamplerState, log_likelihoods: Tensor) -> None:
        sums = log_likelihoods + state.warm_start.theta.sum(1) + state.mean_square.amax(1)
        if not (sound := sums.isfinite()).all():
            raise NonFiniteError(
                f"{self.title} turned non-finite in epoch {state.epoch + 1} of chain "
                f"{int(sound.int().argmin())}. Lower method.lr, or use method.lr=auto."
            )
