"""The one way from rows, a network, a prior and a likelihood to a `Problem`.

`sample`, the estimators and the command all come through here. They differ only in where the rows
and the network come from, and the command also caches what is learned.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from bdlrun import given_weights, priors
from bdlrun.core.network import adoption, weights
from bdlrun.core.remarks import Remark
from bdlrun.core.rows import Rows
from bdlrun.errors import UsageError
from bdlrun.likelihoods import Likelihood
from bdlrun.methods import empirical_bayes
from bdlrun.priors import Prior
from bdlrun.problem import Problem

# Builds a fresh network with the given number of outputs.
Architecture = Callable[[int], nn.Module]

# What `likelihood.noise_std=auto` can choose, by the reason that a run stores.
_NOISE_CHOICES = {
    "few": "one noise for all rows, because they are too few to predict it",
    "coarse": "one noise for all rows, because many targets are equal",
    "steady": "one noise for all rows, because a predicted one hardly varies over them",
    "varying": "a noise that the network predicts, because it varies over the rows",
}


@dataclass(frozen=True, kw_only=True)
class Model:
    """A network, and the likelihood that takes its outputs."""

    module: nn.Module
    # The likelihood as the user chose it, which may still say `auto`.
    chosen_likelihood: Likelihood
    # The form of it that computes, for these targets and this module's outputs.
    likelihood: Likelihood
    # Each target's number of classes, which is 0 for regression.
    classes: int
    # The inferred parameters that start from their given values.
    kept: frozenset[str] = frozenset()
    # Where the rows may choose between a predicted and a shared noise, this builds the network
    # that has no output for the noise.
    with_shared_noise: Callable[[], "Model"] | None = None


def model_of_architecture(
    architecture: Architecture, chosen: Likelihood, classes: int, target_count: int
) -> Model:
    """Builds one of our own networks, with the outputs that the likelihood takes."""
    likelihood = chosen.for_targets(classes, target_count)

    def with_shared_noise() -> Model:
        shared = chosen.with_noise("shared")
        return model_of_architecture(architecture, shared, classes, target_count)

    is_noise_open = chosen.noise_std == "auto" and likelihood.of_one_target.has_noise
    return Model(
        module=architecture(likelihood.model_outputs),
        chosen_likelihood=chosen,
        likelihood=likelihood,
        classes=classes,
        with_shared_noise=with_shared_noise if is_noise_open else None,
    )


def model_of_module(
    module: nn.Module, outputs: int, chosen: Likelihood, classes: int, rows: Rows, start: str
) -> Model:
    """Checks that a user's module suits the likelihood, and finds the weights that it starts from.

    Args:
        module: A copy that `adoption.adopt` has taken in.
        outputs: Its number of outputs.
        chosen: The likelihood as the user chose it.
        classes: Each target's number of classes, or 0.
        rows: The training rows, on the scale on which the module is to see them.
        start: `fresh`, `weights`, or `auto` for the weights if they have been trained.
    """
    likelihood = chosen.for_targets(classes, rows.target_count, outputs)
    if outputs != likelihood.model_outputs:
        remedy = "Change the size of its last layer."
        if likelihood.of_one_target.has_noise and outputs == rows.target_count:
            remedy = 'For means alone, give it a noise_std: a number, or "shared".'
        raise UsageError(
            f"The module has {outputs} outputs, and this likelihood takes "
            f"{likelihood.model_outputs} for these targets. {remedy}"
        )
    trials = adoption.trial_outputs(module, torch.from_numpy(rows.example(3)))
    if likelihood.of_one_target.kind != "custom":
        adoption.check_range(module, trials, rows.targets, are_classes=bool(classes))
    if start == "auto":
        scored = given_weights.scored_rows(rows, classes)
        start = "weights" if given_weights.are_trained(module, scored, likelihood) else "fresh"
    # A pretrained network may have been given a new last layer, for another number of classes.
    fresh_layer = f"{getattr(module, 'fresh_layer', '')}."
    trained = [name for name in weights.inferred(module) if not name.startswith(fresh_layer)]
    return Model(
        module=module,
        chosen_likelihood=chosen,
        likelihood=likelihood,
        classes=classes,
        kept=frozenset(trained if start == "weights" else ()),
    )


def unsupported_targets(targets: np.ndarray, likelihood: Likelihood) -> np.ndarray:
    """Gives the positions of the targets that a likelihood of quantities cannot give."""
    return np.argwhere(~likelihood.allows(torch.tensor(targets)).numpy())


@dataclass(frozen=True)
class LearnedChoices:
    """What the training rows say about `prior.variance=auto` and `likelihood.noise_std=auto`."""

    # A key of `_NOISE_CHOICES`, if there was a choice.
    noise: str | None = None
    prior: empirical_bayes.Learned | None = None

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "LearnedChoices":
        return cls(stored["noise"], stored["prior"] and empirical_bayes.Learned(**stored["prior"]))

    @property
    def is_noise_shared(self) -> bool:
        return self.noise not in (None, "varying")

    @property
    def notes(self) -> list[Remark]:
        notes = [self.prior.note] if self.prior else []
        if self.noise:
            text = f"likelihood.noise_std=auto chose {_NOISE_CHOICES[self.noise]}."
            notes.insert(0, Remark("chosen_noise", text))
        return notes


@dataclass
class ProblemBuilder:
    """Builds a problem in two steps: `learn` settles what was left open, and `build` applies it."""

    rows: Rows
    model: Model
    prior: Prior
    device: torch.device
    # The problem before anything is learned. It is the final one if nothing was left open.
    draft: Problem = field(init=False)

    def __post_init__(self) -> None:
        self.draft = self._problem_of(self.model)

    @property
    def has_open_choices(self) -> bool:
        return self._is_prior_open or self.model.with_shared_noise is not None

    def learn(self, progress_bar: bool | None = None) -> LearnedChoices:
        """Chooses the kind of noise, and then learns the prior's variances under it."""
        noise, trial = None, None
        if self.model.with_shared_noise:
            noise = empirical_bayes.need_a_shared_noise(self.rows.targets)
        if self.model.with_shared_noise and noise is None:
            # Whether the noise varies shows only under a prior that suits the rows.
            prior = self.prior if self._is_prior_open else priors.Gaussian(variance="auto")
            trial = empirical_bayes.learn(self.draft.under(prior), prior, False, progress_bar)
            noise = "varying" if trial.noise_varies else "steady"
        if not self._is_prior_open:
            return LearnedChoices(noise)
        if noise == "varying":
            return LearnedChoices(noise, trial)
        problem = self._with_shared_noise if noise else self.draft
        is_noise_open = self.model.chosen_likelihood.noise_std == "auto"
        learned = empirical_bayes.learn(problem, self.prior, is_noise_open, progress_bar)
        return LearnedChoices(noise, learned.after(trial))

    def build(self, choices: LearnedChoices) -> Problem:
        problem = self._with_shared_noise if choices.is_noise_shared else self.draft
        return problem.under(self.fixed_prior(choices)) if choices.prior else problem

    def fixed_prior(self, choices: LearnedChoices) -> Prior:
        return choices.prior.fixed(self.prior) if choices.prior else self.prior

    @cached_property
    def _is_prior_open(self) -> bool:
        return empirical_bayes.is_open(self.draft, self.prior)

    @cached_property
    def _with_shared_noise(self) -> Problem:
        assert self.model.with_shared_noise
        return self._problem_of(self.model.with_shared_noise())

    def _problem_of(self, model: Model) -> Problem:
        return Problem.build(
            self.rows, model.module, self.prior, model.likelihood, self.device, model.kept
        )
