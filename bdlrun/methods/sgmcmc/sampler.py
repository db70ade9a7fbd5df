"""What SGHMC and SGLD share: a MAP fit, the climb, a burn-in, and then a draw after each epoch."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from bdlrun.backends.compiling import clones
from bdlrun.checks import Count, at_least, auto_or_positive, enough_budget, positive, setting
from bdlrun.core.devices import precise, sent_to, sharing_cores
from bdlrun.core.randomness import derive, derive_on
from bdlrun.core.remarks import Remark
from bdlrun.errors import NonFiniteError
from bdlrun.methods.adaptation import step_tuning
from bdlrun.methods.adaptation.arrival import Climber, share_of_warmup, usable_allowance
from bdlrun.methods.adaptation.step_tuning import TunedStep
from bdlrun.methods.adaptation.temperature import Readings, configurational_temperature
from bdlrun.methods.base import Draws, Plan, Report, Step
from bdlrun.methods.sgmcmc.whole_epochs import RepeatedUpdate
from bdlrun.methods.training import warm_start
from bdlrun.methods.training.trainer import Trainer, Training

# In lifetimes of the momentum. If the step size changes faster than the momentum can follow, the
# chain runs too hot.
_SHORTEST_CYCLE = 20
_NOISE_AT_ONCE = 250_000


@dataclass
class SamplerState:
    """The chains' positions are `warm_start.theta`, during the MAP fit and after it."""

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


@dataclass(kw_only=True)
class MinibatchSampler(warm_start.WarmStartedMethod[SamplerState]):
    """A sampler that follows noisy gradients.

    Args:
        chains: How many chains share the budget.
        map_epochs: Each chain is first trained for so many. None is a thirtieth of the chain, and
            at least 10.
        burn_in: The epochs after those that give no draw. None is a tenth of the chain, and up to
            a quarter of a short one.
        cycle_epochs: The length of a cosine cycle of the step. 0 keeps the step constant.
        lr: A number that sets the step h, or `auto` to tune h from the curvature.
        temperature: The chain aims at the posterior to the power 1 / temperature.
    """

    chains: int = setting(2, positive)
    map_epochs: Count = setting(None, at_least, 0)
    burn_in: Count = setting(None, positive)
    cycle_epochs: int = setting(0, at_least, 0)
    lr: Any = setting("auto", auto_or_positive)
    temperature: float = setting(1.0, at_least, 0)

    length_key = "budget"
    amount_keys = ("budget", "map_epochs", "burn_in", "chains", "group_size", "compile")
    inherited_keys = ("arrival", "map_epochs", "burn_in")
    summed_metrics = ("epochs", "blow_ups", "arrival_passes")

    def __post_init__(self) -> None:
        super().__post_init__()
        epochs = self.budget // self.chains
        if self.map_epochs is None:
            self.map_epochs = max(10, epochs // 30)
        self.burn_in = self.burn_in or max(1, epochs // 10, min(20, epochs // 4))
        needed = self.chains * (self.map_epochs + self.burn_in + 1) + self._tuning_passes
        enough_budget(self.budget, needed, "method.chains, method.map_epochs or method.burn_in")

    @abstractmethod
    def update(
        self, theta: Tensor, momentum: Tensor, g: Tensor, xi: Tensor, h: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The next position and momentum, from the gradient, standard noise and the step."""

    @property
    def momentum_loss(self) -> float:
        """The share of the momentum that a step loses. Without a momentum, that is all of it."""
        return 1.0

    def fixed_step(self, state: SamplerState) -> Tensor:
        """h at the top of a cycle, where `lr` is a number."""
        return torch.full_like(state.momentum, self.lr)

    def observe(self, state: SamplerState, gradient: Tensor, step: int) -> None:
        """Sees each gradient of the burn-in, where `lr` is a number."""

    @property
    def _tuning_passes(self) -> int:
        search = self.search_passes if self.map_epochs else 0
        return search + (self.chains * step_tuning.PASSES if self.lr == "auto" else 0)

    def prepare(self) -> Plan:
        problem, chains = self.problem, self.chains
        self.trainer = Trainer(problem, self.batching, self.seed, self.budget, members=chains)
        self.batches, self.gradients = self.trainer.batches, self.trainer.gradients
        self.climber = Climber(
            problem, self.arrival, usable_allowance(share_of_warmup(self.burn_in))
        )
        self._first_draw = self.map_epochs + self.burn_in
        self._cycle_steps = self.cycle_epochs * self.batches.per_epoch
        if self._cycle_steps and self.lr == "auto":
            self._cycle_steps = max(self._cycle_steps, round(_SHORTEST_CYCLE / self.momentum_loss))
        is_built_in = self.update.__module__.startswith(f"{__package__}.")
        numbers = (self.momentum_loss, self.temperature) if is_built_in else None
        self._steps = RepeatedUpdate(self.batches.repeated, self.update, numbers)
        epochs = (self.budget - self._tuning_passes) // chains
        return Plan(
            chains=chains,
            draws_per_chain=epochs - self._first_draw,
            work=epochs * chains,
            unit="epoch",
            is_mcmc=True,
            execution=self.trainer.describe(chains),
            shorten_with="method.budget",
        )

    def init(self) -> SamplerState:
        chains = list(range(self.chains))
        theta = self.problem.initial(self.seed, chains)
        return SamplerState(
            epoch=0,
            warm_start=self.trainer.start(chains, 0, theta),
            momentum=torch.zeros_like(theta),
            mean_square=torch.zeros_like(theta),
            tuned=TunedStep.at(theta) if self.lr == "auto" else None,
            kinetic=Readings(),
            configurational=Readings(),
        )

    def step(self, state: SamplerState) -> tuple[SamplerState, Step]:
        training, index = state.warm_start, state.epoch - self._first_draw
        is_fitting = state.epoch < self.map_epochs
        if not is_fitting and self.climber.is_due(training.climb):
            self.trainer.climb(training, self.climber)
            skipped = self.climber.charged(training.climb) if training.climb.is_over else 0
            state.epoch += skipped
            return state, Step(work=skipped * self.chains)
        if state.epoch == self.map_epochs and not training.climb.is_over:
            self.climber.judge_without_climb(training.climb, training.gains)
        log_likelihood = self._fit(state) if is_fitting else self._sample(state)
        state.epoch += 1
        # A blow-up in an epoch's last steps shows only in the next, so the draws lag by one.
        theta = state.tuned.last_sound if state.tuned else training.theta
        return state, Step(
            work=self.chains,
            draws=Draws.one_per_chain(theta.clone(), index) if index >= 0 else None,
            status={"train_nll": -log_likelihood},
        )

    def _fit(self, state: SamplerState) -> float:
        optimizer = self.optimizer
        if self.search_lr:
            state.map_lr = state.map_lr or warm_start.best_learning_rate(self.trainer, optimizer)
            optimizer = warm_start.with_rate(optimizer, state.map_lr)
        return self.trainer.run_epoch(state.warm_start, optimizer, self.map_epochs)

    def _sample(self, state: SamplerState) -> float:
        """An epoch, with the tuning before it and the checks after it."""
        theta, tuned = state.warm_start.theta, state.tuned
        with sharing_cores(self.gradients.route.has_own_threads):
            if tuned and state.epoch in tuned.epochs(self._first_epoch(state), self._first_draw):
                self._tune(state, tuned)
            before = theta.clone()
            log_likelihoods, temperatures = self.sample_epoch(state)
        if tuned:
            fit = self.problem.rows * log_likelihoods
            sound = tuned.take_back_blow_ups(self.problem, theta, before, fit, self.temperature)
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
        theta, momentum, chains = state.warm_start.theta, state.momentum, state.warm_start.chains
        rows = self.batches.epoch([(chain, 0, state.epoch) for chain in chains])
        targets = self.problem.targets[rows]
        generators = [derive_on(theta.device, self.seed, "sghmc", c, state.epoch) for c in chains]
        first_step = (state.epoch - self._first_epoch(state)) * len(rows)
        shares = [self._share_of_peak(first_step + batch) for batch in range(len(rows))]
        is_burning_in, temperatures = state.epoch < self._first_draw, None
        total, g = precise(theta.new_zeros(len(theta))), torch.zeros_like(theta)
        peak = state.tuned.step if state.tuned else self.fixed_step(state)
        axes = state.tuned.axes if state.tuned else None
        # The temperatures are read at one step, which is therefore taken alone.
        read = state.epoch % len(rows)
        is_read = not is_burning_in and shares[read] >= 0.5
        is_adapting = is_burning_in and not state.tuned
        at_once = 1 if is_adapting else max(1, _NOISE_AT_ONCE // theta.numel())
        cuts = {*range(0, len(rows), at_once), len(rows), *((read, read + 1) if is_read else ())}
        for first, stop in pairwise(sorted(cuts)):
            xi = theta.new_empty(len(theta), stop - first, theta.shape[1])
            for own, generator in zip(xi, generators, strict=True):
                for noise in own.unbind():
                    noise.normal_(generator=generator)
            if is_adapting:  # the step follows this very gradient
                fit, g = self.batches.repeated.with_likelihood(
                    theta, rows[first], targets=targets[first]
                )
                self.observe(state, g, first_step + first)
                h = shares[first] * self.fixed_step(state)
                theta, momentum = self.update(theta, momentum, g, xi[:, 0], h)
                total = total + fit
                continue
            before = clones([theta, momentum]) if is_read and first == read else None
            some = sent_to(theta.device, torch.tensor(shares[first:stop], device="cpu"))
            steps = rows[first:stop], targets[first:stop], xi.transpose(0, 1), some
            theta, momentum, total, g = self._steps([theta, momentum, total, g], steps, peak, axes)
            if before:
                temperatures = self._temperatures(state, before[0], before[1], g, some * peak)
        state.warm_start.theta.copy_(theta)
        state.momentum.copy_(momentum)
        return total / (len(rows) * self.batches.size), temperatures

    def _share_of_peak(self, step: int) -> float:
        """The cosine cycle of Zhang et al. 2020."""
        length = self._cycle_steps
        return (1 + math.cos(math.pi * (step % length) / length)) / 2 if length else 1.0

    def _first_epoch(self, state: SamplerState) -> int:
        """Of the burn-in."""
        return self.map_epochs + self.climber.charged(state.warm_start.climb)

    def _tune(self, state: SamplerState, tuned: TunedStep) -> None:
        # The variance of a batch's gradient, over the Fisher information.
        noise = self.problem.rows / self.batches.size - 1
        if self.cycle_epochs:
            # The batches' noise grows as h^2 and the injected noise as h. Over a cosine cycle
            # those average 3/8 and 1/2 of their peaks.
            noise *= 3 / 4
        rng, loss = derive(self.seed, "curvature", state.epoch), self.momentum_loss
        steps = self.burn_in * self.batches.per_epoch / loss
        tuned.tune(self.gradients, state.warm_start.theta, noise / (2 * loss), steps, rng)
        state.momentum.zero_()

    def _temperatures(
        self, state: SamplerState, theta: Tensor, momentum: Tensor, g: Tensor, h: Tensor
    ) -> Tensor:
        # A network's chain never gets far enough from its own start to measure from there.
        is_linear = state.tuned is not None and state.tuned.axes is not None
        origin = state.warm_start.best_theta if is_linear else self.problem.prior.mean
        # The last factor takes out what a step of finite length adds.
        kinetic = (momentum.square() / h).mean() * (1 - self.momentum_loss / 2)
        return torch.stack([kinetic, configurational_temperature(theta, g, origin).mean()])

    def _require_finite(self, state: SamplerState, log_likelihoods: Tensor) -> None:
        sums = log_likelihoods + state.warm_start.theta.sum(1) + state.mean_square.amax(1)
        if not (sound := sums.isfinite()).all():
            raise NonFiniteError(
                f"{self.title} turned non-finite in epoch {state.epoch + 1} of chain "
                f"{int(sound.int().argmin())}. Lower method.lr, or use method.lr=auto."
            )

    def snapshot(self, state: SamplerState) -> Draws:
        return Draws.one_per_chain(state.warm_start.theta, 0)

    def report(self, state: SamplerState) -> Report:
        aim, notes, warnings = self.temperature, [], []
        metrics: dict[str, float] = {"epochs": state.epoch * self.chains}
        if state.tuned:
            metrics["step_size"] = state.tuned.step.median().item()
            metrics["blow_ups"] = state.tuned.blow_ups
            text = f"The step h was tuned to {metrics['step_size']:.2g} for the median coordinate."
            notes.append(Remark("tuned", text))
        measured = {"configurational": state.configurational}
        if self.momentum_loss < 1:
            measured["kinetic"] = state.kinetic
        for name, readings in measured.items():
            if readings.count:
                metrics[f"{name}_temperature"] = readings.mean
                warnings += readings.warnings(name, aim, "method.lr")
        report = Report(metrics=metrics, notes=notes, warnings=warnings[:1])
        return self.climber.reported(state.warm_start.climb, report, "method.budget")
