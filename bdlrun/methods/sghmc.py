"""Stochastic-gradient HMC (Chen, Fox and Guestrin 2014) with cyclical steps (Zhang et al. 2020).

With g a minibatch estimate of the negative log-posterior's gradient, each update is

    m <- (1 - friction) m - h g + N(0, 2 friction h temperature);    theta <- theta + m
    h = cycle * lr * friction / (rms(g) + damping),  for each coordinate.

rms(g) is frozen after burn-in. There is no accept/reject step, so the chain targets
posterior ** (1 / temperature) only as `lr` goes to 0.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bdlrun.bayes.problem import Problem
from bdlrun.devices import sharing_cores
from bdlrun.errors import NonFiniteError
from bdlrun.methods.base import Draws, Plan, Report, Step
from bdlrun.methods.trainer import Trainer, Training
from bdlrun.randomness import derive_on
from bdlrun.settings import MapSettings, SghmcSettings

_RMS_MEMORY = 100  # steps


@dataclass
class SghmcState:
    """The chains are the members of `warm_start`, which stays on as their position."""

    epoch: int
    warm_start: Training
    momentum: Tensor
    mean_square: Tensor


class Sghmc:
    def __init__(self, problem: Problem, settings: SghmcSettings, seed: int) -> None:
        self.problem, self.settings, self.seed = problem, settings, seed
        fit = MapSettings(
            batch_size=settings.batch_size,
            holdout=0,
            group_size=settings.group_size,
            compile=settings.compile,
        )
        self.trainer = Trainer(problem, fit, seed, settings.budget)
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
        theta = self.trainer.initial(chains)
        warm_start = self.trainer.start(chains, 0, theta, anchors=torch.zeros_like(theta))
        return SghmcState(0, warm_start, torch.zeros_like(theta), torch.zeros_like(theta))

    def step(self, state: SghmcState) -> tuple[SghmcState, Step]:
        settings, theta = self.settings, state.warm_start.theta
        if state.epoch < settings.map_epochs:
            fit = self.trainer.run_epoch(state.warm_start, settings.optimizer, settings.map_epochs)
        else:
            with sharing_cores(self.trainer.gradients.has_own_threads):
                fits = self.sample_epoch(state)
            self._require_finite(state, fits)
            fit = fits.mean().item()
        index = state.epoch - self._first_draw
        state.epoch += 1
        return state, Step(
            work=len(theta),
            passes=len(theta),
            draws=Draws.one_per_chain(theta.clone(), index) if index >= 0 else None,
            status={"train_nll": -fit},
        )

    def report(self, state: SghmcState) -> Report:
        temperature = self.settings.temperature
        note = f"At temperature {temperature:g}, SGHMC aims at a tempered posterior."
        return Report(metrics={"epochs": self.plan.work}, notes=(note,) if temperature != 1 else ())

    def sample_epoch(self, state: SghmcState) -> Tensor:
        problem, settings, batches = self.problem, self.settings, self.trainer.batches
        theta, momentum, chains = state.warm_start.theta, state.momentum, state.warm_start.chains
        rows = batches.epoch([(chain, 0, state.epoch) for chain in chains], problem.device)
        targets = problem.targets[rows]
        generators = [derive_on(problem.device, self.seed, "sghmc", c, state.epoch) for c in chains]
        first_step = (state.epoch - settings.map_epochs) * batches.per_epoch
        noise, fits = torch.empty_like(theta), []
        peak_step, peak_noise_std = self._peak_scales(state.mean_square)
        for batch in range(batches.per_epoch):
            fit, gradient = self.trainer.gradients.on_batch(theta, rows[batch], targets[batch])
            gradient.mul_(-problem.rows / batches.size).add_(
                theta, alpha=1 / problem.prior.variance
            )
            if state.epoch < self._first_draw:
                weight = 1 / min(first_step + batch + 1, _RMS_MEMORY)
                state.mean_square.lerp_(gradient.square(), weight)
                peak_step, peak_noise_std = self._peak_scales(state.mean_square)
            for chain_noise, generator in zip(noise, generators, strict=True):
                chain_noise.normal_(generator=generator)
            cycle = self._cycle(first_step + batch)
            momentum.mul_(1 - settings.friction).addcmul_(peak_step, gradient, value=-cycle)
            momentum.addcmul_(peak_noise_std, noise, value=math.sqrt(cycle))
            theta.add_(momentum)
            fits.append(fit)
        return torch.stack(fits).mean(0) / batches.size

    def _peak_scales(self, mean_square: Tensor) -> tuple[Tensor, Tensor]:
        """h, and the noise's deviation, at the top of a cycle."""
        settings = self.settings
        step = settings.lr * settings.friction / (mean_square.sqrt() + settings.damping)
        return step, (2 * settings.friction * settings.temperature * step).sqrt()

    def _cycle(self, step: int) -> float:
        length = self.settings.cycle_epochs * self.trainer.batches.per_epoch
        return (1 + math.cos(math.pi * (step % length) / length)) / 2 if length else 1.0

    def _require_finite(self, state: SghmcState, fits: Tensor) -> None:
        sound = (fits + state.warm_start.theta.sum(1) + state.mean_square.amax(1)).isfinite()
        if not sound.all():
            raise NonFiniteError(
                f"SGHMC turned non-finite in epoch {state.epoch + 1} of chain "
                f"{np.flatnonzero(~sound.cpu().numpy())[0]}. Lower method.lr."
            )
