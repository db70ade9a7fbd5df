"""Stochastic-gradient HMC (Chen, Fox and Guestrin 2014) with cyclical steps (Zhang et al. 2020).

With g a minibatch estimate of the log-posterior's gradient, each update is

    m <- (1 - friction) m + h g + N(0, 2 friction h temperature);    theta <- theta + m
    h = cycle * lr * friction / (rms(g) + damping),  for each coordinate.

rms(g) is frozen after burn-in. There is no accept/reject step, so the chain targets
posterior ** (1 / temperature) only as `lr` goes to 0.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from bdlrun.errors import NonFiniteError, UsageError
from bdlrun.methods.base import Draws, Method, Plan, Problem, Remark, Report, Step, Tensor, torch
from bdlrun.methods.trainer import Trainer, Training
from bdlrun.settings.checks import at_least, positive, proper_share, setting
from bdlrun.settings.method import MinibatchSettings
from bdlrun.support.devices import sharing_cores
from bdlrun.support.randomness import derive_on

_RMS_MEMORY = 100  # steps


@dataclass(kw_only=True)
class SghmcSettings(MinibatchSettings):
    kind: str = "sghmc"
    # Epochs over all chains.
    budget: int = 1000
    chains: int = setting(2, positive)
    # Each chain is first trained with `optimizer`, and then sampled for `burn_in` without a draw.
    map_epochs: int = setting(10, at_least, 0)
    burn_in: int = setting(10, positive)
    # The length of the cosine cycle. 0 keeps the step constant.
    cycle_epochs: int = setting(5, at_least, 0)
    # These four are named in the update above.
    lr: float = setting(1e-3, positive)
    friction: float = setting(0.05, proper_share)
    damping: float = setting(10.0, positive)
    temperature: float = setting(1.0, at_least, 0)

    def __post_init__(self) -> None:
        super().__post_init__()
        needed = self.chains * (self.map_epochs + self.burn_in + 1)
        if self.budget < needed:
            raise UsageError(
                f"method.budget={self.budget} is too small for a draw from each of {self.chains} "
                f"chains. Raise it to {needed}, or lower method.chains, method.map_epochs or "
                "method.burn_in."
            )


@dataclass
class SghmcState:
    """The chains are the members of `warm_start`, which stays on as their position."""

    epoch: int
    warm_start: Training
    momentum: Tensor
    mean_square: Tensor


class Sghmc(Method[SghmcState]):
    Settings = SghmcSettings
    title = "SGHMC"
    length_key = "budget"
    amount_keys = ("budget", "burn_in", "chains", "group_size", "compile")
    summed_metrics = ("epochs",)
    brief: ClassVar = {"map_epochs": 1, "burn_in": 1, "budget": 3, "chains": 1}
    settings: SghmcSettings

    def __init__(self, problem: Problem, settings: SghmcSettings, seed: int) -> None:
        super().__init__(problem, settings, seed)
        self.trainer = Trainer(problem, settings, seed, settings.budget, members=settings.chains)
        epochs = settings.budget // settings.chains
        self._first_draw = settings.map_epochs + settings.burn_in
        self.plan = Plan(
            chains=settings.chains,
            draws_per_chain=epochs - self._first_draw,
            work=epochs * settings.chains,
            unit="epoch",
            is_mcmc=True,
            execution=self.trainer.describe(settings.chains),
            shorten_with="method.budget",
        )

    def init(self) -> SghmcState:
        chains = list(range(self.settings.chains))
        theta = self.problem.initial(self.seed, chains)
        warm_start = self.trainer.start(chains, 0, theta)
        return SghmcState(0, warm_start, torch.zeros_like(theta), torch.zeros_like(theta))

    def step(self, state: SghmcState) -> tuple[SghmcState, Step]:
        settings, theta = self.settings, state.warm_start.theta
        if state.epoch < settings.map_epochs:
            log_likelihood = self.trainer.run_epoch(
                state.warm_start, settings.optimizer, settings.map_epochs
            )
        else:
            with sharing_cores(self.trainer.gradients.route.has_own_threads):
                log_likelihoods = self.sample_epoch(state)
            self._require_finite(state, log_likelihoods)
            log_likelihood = log_likelihoods.mean().item()
        index = state.epoch - self._first_draw
        state.epoch += 1
        return state, Step(
            work=len(theta),
            draws=Draws.one_per_chain(theta.clone(), index) if index >= 0 else None,
            status={"train_nll": -log_likelihood},
        )

    def report(self, state: SghmcState) -> Report:
        temperature = self.settings.temperature
        note = f"At temperature {temperature:g}, SGHMC aims at a tempered posterior."
        notes = [Remark("tempered", note)] if temperature != 1 else []
        return Report(metrics={"epochs": self.plan.work}, notes=notes)

    def sample_epoch(self, state: SghmcState) -> Tensor:
        problem, settings, batches = self.problem, self.settings, self.trainer.batches
        theta, momentum, chains = state.warm_start.theta, state.momentum, state.warm_start.chains
        rows = batches.epoch([(chain, 0, state.epoch) for chain in chains])
        targets = problem.targets[rows]
        generators = [derive_on(problem.device, self.seed, "sghmc", c, state.epoch) for c in chains]
        first_step = (state.epoch - settings.map_epochs) * batches.per_epoch
        noise, log_likelihoods = torch.empty_like(theta), []
        peak_step, peak_noise_std = self._peak_scales(state.mean_square)
        for batch in range(batches.per_epoch):
            log_likelihood, gradient = batches.gradients.ascent(
                theta, rows[batch], targets=targets[batch]
            )
            if state.epoch < self._first_draw:
                weight = 1 / min(first_step + batch + 1, _RMS_MEMORY)
                state.mean_square.lerp_(gradient.square(), weight)
                peak_step, peak_noise_std = self._peak_scales(state.mean_square)
            for chain_noise, generator in zip(noise, generators, strict=True):
                chain_noise.normal_(generator=generator)
            cycle = self._cycle(first_step + batch)
            momentum.mul_(1 - settings.friction).addcmul_(peak_step, gradient, value=cycle)
            momentum.addcmul_(peak_noise_std, noise, value=math.sqrt(cycle))
            theta.add_(momentum)
            log_likelihoods.append(log_likelihood)
        return torch.stack(log_likelihoods).mean(0) / batches.size

    def _peak_scales(self, mean_square: Tensor) -> tuple[Tensor, Tensor]:
        """h, and the noise's deviation, at the top of a cycle."""
        settings = self.settings
        step = settings.lr * settings.friction / (mean_square.sqrt() + settings.damping)
        return step, (2 * settings.friction * settings.temperature * step).sqrt()

    def _cycle(self, step: int) -> float:
        length = self.settings.cycle_epochs * self.trainer.batches.per_epoch
        return (1 + math.cos(math.pi * (step % length) / length)) / 2 if length else 1.0

    def _require_finite(self, state: SghmcState, log_likelihoods: Tensor) -> None:
        sound = (
            log_likelihoods + state.warm_start.theta.sum(1) + state.mean_square.amax(1)
        ).isfinite()
        if not sound.all():
            raise NonFiniteError(
                f"SGHMC turned non-finite in epoch {state.epoch + 1} of chain "
                f"{np.flatnonzero(~sound.cpu().numpy())[0]}. Lower method.lr."
            )
