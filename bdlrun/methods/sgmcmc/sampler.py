"""What SGHMC and SGLD share: a MAP fit, the warm start, a burn-in, and a draw after each epoch."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bdlrun.backends.gradients import PosteriorGradients
from bdlrun.backends.scan import Scan
from bdlrun.backends.streams import Streams
from bdlrun.checks import Count, at_least, auto_or_positive, enough_budget, positive, setting
from bdlrun.core.devices import precise, sent_to
from bdlrun.core.randomness import derive
from bdlrun.core.remarks import Remark
from bdlrun.errors import NonFiniteError
from bdlrun.methods.adaptation import step_tuning
from bdlrun.methods.adaptation.curvature import along, from_axes
from bdlrun.methods.adaptation.step_tuning import TunedStep
from bdlrun.methods.adaptation.temperature import Readings, configurational_temperature
from bdlrun.methods.base import Draws, Phase, Plan, Report, Step
from bdlrun.methods.pace import seconds_for_an_epoch
from bdlrun.methods.training.map_fit import MapFitState, MapStartedMethod
from bdlrun.methods.training.trainer import Trainer
from bdlrun.methods.warm_start import part_of_warmup, usable_allowance

# A cycle lasts at least this many lifetimes of the momentum. If the step size changes faster than
# the momentum can follow, the chain runs too hot.
_SHORTEST_CYCLE = 20
# At most this many random numbers are drawn in advance, so that they stay in the CPU's cache.
_NOISE_AT_ONCE = 250_000
# Scoring a few draws costs about as much as scoring one. So a step of the sampling takes as many
# epochs as last about this long,
_SECONDS_FOR_A_STEP = 0.25
# but at most this many,
_MOST_EPOCHS_IN_A_STEP = 32
# and it adds at most this fraction to the draws, so that the cost curve keeps its early points.
_GROWTH_IN_A_STEP = 0.125
# Reading the temperatures is slow, so a long chain skips epochs, but keeps this many readings.
_ENOUGH_READINGS = 128
# However long the chain is, it reads the temperatures once in this many epochs.
_MOST_EPOCHS_FOR_A_READING = 3


class Chains(NamedTuple):
    theta: Tensor
    momentum: Tensor
    # The sum over the epoch's batches so far.
    log_likelihood: Tensor
    # The gradient that the last step followed.
    gradient: Tensor


class Batch(NamedTuple):
    rows: Tensor
    # This is standard normal.
    noise: Tensor
    # The step's fraction of the peak step, which follows the cycle.
    fraction: Tensor


class StepSize(NamedTuple):
    # The step h of each coordinate at the top of a cycle.
    peak_step: Tensor
    # Each chain's basis, along which h and the momentum are given. None means the coordinate axes.
    axes: Tensor | None = None


def langevin_step(
    update: Callable[..., tuple[Tensor, Tensor]],
    gradients: PosteriorGradients,
    chains: Chains,
    batch: Batch,
    size: StepSize,
    **kernel_options: float,
) -> tuple[Chains, None]:
    """Takes a batch's gradient, and hands it to the sampler's `update`."""
    theta, momentum, total, _ = chains
    log_likelihood, g = gradients.with_likelihood(theta, batch.rows)
    h = batch.fraction * size.peak_step
    if size.axes is None:
        theta, momentum = update(theta, momentum, g, batch.noise, h)
    else:
        origin = torch.zeros_like(theta)
        move, momentum = update(origin, momentum, along(size.axes, g), batch.noise, h)
        theta = theta + from_axes(size.axes, move)
    return Chains(theta, momentum, total + log_likelihood, g), None


@dataclass(kw_only=True)
class SamplerState(MapFitState):
    momentum: Tensor
    # The running mean of the squared gradients, for SGHMC's preconditioner.
    mean_square: Tensor
    # This is None where `lr` is a number.
    tuned: TunedStep | None
    kinetic: Readings = field(default_factory=Readings)
    configurational: Readings = field(default_factory=Readings)


@dataclass
class _Epoch:
    """An epoch that is under way. The first three fields have an entry for each of its steps."""

    rows: Tensor
    fractions: list[float]
    # The steps' numbers, counted from the start of the burn-in.
    numbers: range
    # Gives the standard normal noise of the next steps, `[steps, chains, parameters]`.
    noise: Callable[[range], Tensor]
    chains: Chains


def _mean(by_chain: Tensor) -> float:
    """For a few values, Python's sum takes far less time than a call of torch."""
    values = by_chain.tolist()
    return sum(values) / len(values)


def _noise_of_steps(streams: Streams, size: int, first_step: int, steps: range) -> Tensor:
    noise = streams.normal((first_step + steps.start) * size, len(steps) * size)
    return noise.view(-1, len(steps), size).transpose(0, 1)


@dataclass(kw_only=True)
class MinibatchSampler(MapStartedMethod[SamplerState]):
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

    tempers_problem = False  # the update scales its noise instead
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
    def has_built_in_update(self) -> bool:
        """Any other `update` may keep values in Python, so it is called at every step."""
        return False

    @property
    def momentum_loss(self) -> float:
        """The fraction of the momentum that a step loses. Without a momentum, that is all of it."""
        return 1.0

    def fixed_step(self, state: SamplerState) -> Tensor:
        """The step h at the top of a cycle, where `lr` is a number."""
        return torch.full_like(state.momentum, self.lr)

    def observe(self, state: SamplerState, gradient: Tensor, step: int) -> None:
        """This is called with each gradient of the burn-in, where `lr` is a number."""

    @property
    def _tuning_passes(self) -> int:
        search = self.search_passes if self.map_epochs else 0
        return search + (self.chains * step_tuning.PASSES if self.lr == "auto" else 0)

    def prepare(self) -> Plan:
        problem, chains = self.problem, self.chains
        self.trainer = Trainer(problem, self.batching, self.seed, self.budget, members=chains)
        self.batches, self.gradients = self.trainer.batches, self.trainer.gradients
        self.warm_start = self.plan_warm_start(usable_allowance(part_of_warmup(self.burn_in)))
        self.search = self.trainer.plan_search(self.warm_start)
        self._first_draw = self.map_epochs + self.burn_in
        self._cycle_steps = self.cycle_epochs * self.batches.per_epoch
        if self._cycle_steps and self.lr == "auto":
            self._cycle_steps = max(self._cycle_steps, round(_SHORTEST_CYCLE / self.momentum_loss))
        self._streams = Streams.of(self.seed, "sghmc", chains, problem.device)
        self._scan = Scan(
            self.batches.repeated,
            partial(langevin_step, self.update),
            kernel="langevin" if self.has_built_in_update else None,
            traceable=self.has_built_in_update,
            friction=self.momentum_loss,
            temperature=self.temperature,
        )
        epochs = (self.budget - self._tuning_passes) // chains
        draws = epochs - self._first_draw
        # Streamed rows get a new augmentation at each step, which each epoch must have.
        self._most_epochs = 1.0
        if not problem.is_streamed:
            seconds = seconds_for_an_epoch(problem, chains, self.batches.size)
            self._most_epochs = min(_SECONDS_FOR_A_STEP / seconds, _MOST_EPOCHS_IN_A_STEP)
        # Under a cycle, evenly spaced readings might all fall into its lower half.
        spacing = 1 if self._cycle_steps else draws // _ENOUGH_READINGS
        self._epochs_for_a_reading = min(max(1, spacing), _MOST_EPOCHS_FOR_A_READING)
        return Plan(
            chains=chains,
            draws_per_chain=draws,
            work=epochs * chains,
            unit="epoch",
            is_mcmc=True,
            execution=self.trainer.describe(chains),
            shorten_with="method.budget",
        )

    def init(self) -> SamplerState:
        training = self.first_training(self.trainer, self.chains)
        return SamplerState(
            training=training,
            momentum=torch.zeros_like(training.theta),
            mean_square=torch.zeros_like(training.theta),
            tuned=TunedStep.at(training.theta) if self.lr == "auto" else None,
        )

    def phases(self) -> list[Phase[SamplerState]]:
        return [
            self.map_fit_phase(self.trainer, self.map_epochs, self.warm_start),
            self.plateau_phase(self.trainer, self.search),
            self.warm_start.phase(self.gradients, finish=self._leave_warm_start),
            Phase("burn-in", self._burn_in, self._is_burnt_in, backend=self.gradients),
            Phase("sampling", self._sample, backend=self.gradients),
        ]

    def work_done(self, state: SamplerState) -> int:
        return state.epoch * self.chains

    def _is_burnt_in(self, state: SamplerState) -> bool:
        return state.epoch >= self._first_draw

    def _leave_warm_start(self, state: SamplerState) -> None:
        state.epoch = self._burn_in_epochs(state).start
        state.training.best_theta = state.theta.clone()

    def _burn_in(self, state: SamplerState) -> Step:
        if state.tuned and state.epoch in step_tuning.tuning_epochs(self._burn_in_epochs(state)):
            self._tune(state, state.tuned)
        epoch = self.begin_epoch(state)
        if state.tuned:
            self.take_steps(state, epoch, 0, len(epoch.rows))
        else:
            self._take_adapting_steps(state, epoch)
        return Step(status=self._end_epoch(state, epoch))

    def _sample(self, state: SamplerState) -> Step:
        first = state.epoch - self._first_draw
        epochs = max(1, int(min(_GROWTH_IN_A_STEP * first, self._most_epochs)))
        indices, draws = range(first, min(first + epochs, self.plan.draws_per_chain)), []
        for _ in indices:
            status = self._sample_epoch(state)
            # A divergence in an epoch's last steps shows only in the next, so the draws lag by one.
            draws.append(state.tuned.last_stable if state.tuned else state.theta)
        chains = list(range(self.chains))
        labels = chains * len(indices), [index for index in indices for _ in chains]
        return Step(draws=Draws(torch.cat(draws), *labels), status=status)

    def _sample_epoch(self, state: SamplerState) -> dict[str, float]:
        """The temperatures are read at each step of an epoch in turn, in a cycle's upper half."""
        epoch, steps, temperatures = self.begin_epoch(state), self.batches.per_epoch, None
        reading, since_reading = divmod(state.epoch, self._epochs_for_a_reading)
        read_at = reading % steps
        if since_reading == 0 and epoch.fractions[read_at] >= 0.5:
            self.take_steps(state, epoch, 0, read_at)
            temperatures = self.take_measured_step(state, epoch, read_at)
            self.take_steps(state, epoch, read_at + 1, steps)
        else:
            self.take_steps(state, epoch, 0, steps)
        return self._end_epoch(state, epoch, temperatures)

    def begin_epoch(self, state: SamplerState) -> _Epoch:
        """The epoch works on a copy of the position, so that a divergence can be undone."""
        theta, chains = state.theta.clone(), range(self.chains)
        rows = self.batches.epoch([(chain, 0, state.epoch) for chain in chains])
        first = (state.epoch - self._burn_in_epochs(state).start) * self.batches.per_epoch
        numbers = range(first, first + self.batches.per_epoch)
        steps_before = state.epoch * self.batches.per_epoch
        total = precise(theta.new_zeros(self.chains))
        return _Epoch(
            rows=rows,
            fractions=[self._fraction_of_peak(number) for number in numbers],
            numbers=numbers,
            noise=partial(_noise_of_steps, self._streams, theta.shape[1], steps_before),
            chains=Chains(theta, state.momentum, total, torch.zeros_like(theta)),
        )

    def take_steps(self, state: SamplerState, epoch: _Epoch, first: int, stop: int) -> None:
        """Takes these steps of the epoch, none of which waits for the host."""
        size, theta = self._step_size(state), epoch.chains.theta
        at_once = max(1, _NOISE_AT_ONCE // theta.numel())
        for start in range(first, stop, at_once):
            end = min(start + at_once, stop)
            fractions = torch.from_numpy(np.array(epoch.fractions[start:end], np.float32))
            noise = epoch.noise(range(start, end))
            batches = Batch(epoch.rows[start:end], noise, sent_to(theta.device, fractions))
            epoch.chains, _ = self._scan(epoch.chains, batches, size)

    def take_measured_step(
        self, state: SamplerState, epoch: _Epoch, step: int
    ) -> dict[str, Tensor]:
        """Takes one step, and returns each chain's temperatures before it, by their names."""
        theta, size, temperatures = epoch.chains.theta.clone(), self._step_size(state), {}
        if self.momentum_loss < 1:
            # The factor takes out what a step of finite length adds.
            factor = (1 - self.momentum_loss / 2) / epoch.fractions[step]
            energies = epoch.chains.momentum.square() / size.peak_step
            temperatures["kinetic"] = factor * energies.mean(1)
        self.take_steps(state, epoch, step, step + 1)
        # Only a linear model has axes. A network's chain never gets far enough from its own start
        # to measure from there.
        origin = self.problem.prior.mean if size.axes is None else state.training.best_theta
        configurational = configurational_temperature(theta, epoch.chains.gradient, origin)
        return temperatures | {"configurational": configurational}

    def _take_adapting_steps(self, state: SamplerState, epoch: _Epoch) -> None:
        """An epoch of the burn-in with a number for `lr`, where h may follow each gradient."""
        theta, momentum, total, g = epoch.chains
        steps = zip(epoch.numbers, epoch.rows, epoch.fractions, strict=True)
        for step, (number, rows, fraction) in enumerate(steps):
            log_likelihood, g = self.batches.repeated.with_likelihood(theta, rows)
            self.observe(state, g, number)
            h = fraction * self.fixed_step(state)
            theta, momentum = self.update(
                theta, momentum, g, epoch.noise(range(step, step + 1))[0], h
            )
            total = total + log_likelihood
        epoch.chains = Chains(theta, momentum, total, g)

    def _end_epoch(
        self, state: SamplerState, epoch: _Epoch, temperatures: dict[str, Tensor] | None = None
    ) -> dict[str, float]:
        """Keeps the epoch's end, unless a chain has diverged. Returns the status."""
        theta, momentum, total, _ = epoch.chains
        row_fits = total / (len(epoch.rows) * self.batches.size)
        if state.tuned:
            fits = self.problem.rows * row_fits
            is_stable = state.tuned.undo_divergences(
                self.problem, theta, state.theta, fits, self.temperature
            )
            if not all(is_stable.tolist()):
                momentum, temperatures = momentum.where(is_stable[:, None], 0), None
        else:
            self._require_finite(state, row_fits + theta.sum(1) + state.mean_square.amax(1))
        for name, by_chain in (temperatures or {}).items():
            getattr(state, name).add([_mean(by_chain)])
        state.training.theta, state.momentum = theta, momentum
        state.epoch += 1
        return {"train_nll": -_mean(row_fits)}

    def _step_size(self, state: SamplerState) -> StepSize:
        tuned = state.tuned
        return StepSize(tuned.step, tuned.axes) if tuned else StepSize(self.fixed_step(state))

    def _fraction_of_peak(self, step: int) -> float:
        """The cosine cycle of Zhang et al. 2020."""
        length = self._cycle_steps
        return (1 + math.cos(math.pi * (step % length) / length)) / 2 if length else 1.0

    def _burn_in_epochs(self, state: SamplerState) -> range:
        """The epochs of the burn-in, without the first ones that paid for the warm start."""
        return range(self.map_epochs + self.warm_start.charged(state.warm_start), self._first_draw)

    def _tune(self, state: SamplerState, tuned: TunedStep) -> None:
        # This is the variance of a batch's gradient, over the Fisher information.
        noise = self.problem.rows / self.batches.size - 1
        if self.cycle_epochs:
            # The batches' noise grows as h^2 and the injected noise as h. Over a cosine cycle
            # those average 3/8 and 1/2 of their peaks.
            noise *= 3 / 4
        rng, loss = derive(self.seed, "curvature", state.epoch), self.momentum_loss
        steps = self.burn_in * self.batches.per_epoch / loss
        tuned.tune(self.gradients, state.theta, noise / (2 * loss), steps, rng)
        state.momentum.zero_()

    def _require_finite(self, state: SamplerState, by_chain: Tensor) -> None:
        if not (is_finite := by_chain.isfinite()).all():
            raise NonFiniteError(
                f"{self.title} turned non-finite in epoch {state.epoch + 1} of chain "
                f"{int(is_finite.int().argmin())}. Lower method.lr, or use method.lr=auto."
            )

    def snapshot(self, state: SamplerState) -> Draws:
        return Draws.one_per_chain(state.theta, 0)

    def report(self, state: SamplerState) -> Report:
        notes, warnings = [], []
        metrics: dict[str, float] = {"epochs": self.work_done(state)}
        if state.tuned:
            metrics["step_size"] = state.tuned.step.median().item()
            metrics["blow_ups"] = state.tuned.divergences
            text = f"The step h was tuned to {metrics['step_size']:.2g} for the median coordinate."
            notes.append(Remark("tuned", text))
        measured = {"configurational": state.configurational}
        if self.momentum_loss < 1:
            measured["kinetic"] = state.kinetic
        for name, readings in measured.items():
            if readings.count:
                metrics[f"{name}_temperature"] = readings.mean
                warnings += readings.warnings(name, self.temperature, "method.lr")
        report = Report(metrics=metrics, notes=notes, warnings=warnings[:1])
        report = self.warm_start.reported(state.warm_start, report, "method.budget")
        return self.search.reviewed(report, state.theta)
