"""The one way from rows, a network, a prior and a likelihood to a `Problem`.

`sample`, the estimators and the command all come through here. They differ only in where the rows
and the network come from, and the command also caches what is learned.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from bdlrun import given_weights, priors
from bdlrun.core.network import adoption, padding, weights
from bdlrun.core.network.cost import row_cost
from bdlrun.core.network.gradient_check import GradientCheck
from bdlrun.core.network.held_values import HeldValues, find_held_values
from bdlrun.core.network.trial_copy import TrialCopy
from bdlrun.core.remarks import Remark
from bdlrun.core.rows import Rows
from bdlrun.core.wording import listed
from bdlrun.errors import UsageError
from bdlrun.likelihoods import Likelihood
from bdlrun.methods import empirical_bayes
from bdlrun.priors import Prior
from bdlrun.problem import Problem

# Builds a fresh network with the given number of outputs.
Architecture = Callable[[int], nn.Module]

# The code of the note on parameters that do not reach the outputs.
UNUSED = "unused_parameters"
# A module's behaviour is checked on this many rows.
_CHECKED_ROWS = 3
# A parameter that those do not reach is tried on at most this many.
_MOST_ROWS_FOR_UNUSED = 256
# It is tried on fewer if a pass would take more multiplications than this.
_MULTIPLICATIONS_FOR_UNUSED = 200_000_000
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
    # The single weights that the module keeps fixed, such as a padding row.
    held: HeldValues = field(default_factory=HeldValues)
    # The name of a parameter whose gradient is not the slope of the outputs, if there is one.
    wrong_gradient: str | None = None
    # What the checks of a user's module have found.
    notes: Sequence[Remark] = ()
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
    """Checks how a user's module behaves, and finds the weights that it starts from.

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
    if not weights.inferred(module):
        raise UsageError(
            "The model has no parameter to infer. Let at least one require a gradient, or use "
            "model.infer=last_layer."
        )
    few_rows = torch.from_numpy(rows.example(_CHECKED_ROWS))
    with torch.random.fork_rng(devices=[]):
        trial = TrialCopy(module, few_rows)
        held = find_held_values(trial)
        trials = adoption.trial_outputs(module, few_rows, held)
        gradients = GradientCheck(trial, held, lambda: _more_rows(trial, rows))
    padding.require_padding_ignored(module, rows, held)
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
        held=held,
        wrong_gradient=gradients.wrong,
        notes=[*held.notes, *_notes_on_unused(gradients.unused)],
    )


def _more_rows(trial: TrialCopy, rows: Rows) -> torch.Tensor:
    weights.assign(trial.parameters.values(), trial.given)
    cost = row_cost(trial.module, trial.rows.clone(), len(trial.given)).multiplications
    count = np.clip(_MULTIPLICATIONS_FOR_UNUSED // cost, _CHECKED_ROWS, _MOST_ROWS_FOR_UNUSED)
    return torch.from_numpy(rows.example(int(count)))


def _notes_on_unused(names: Sequence[str]) -> list[Remark]:
    text = (
        f"No gradient reaches {listed(names)} from the outputs for the rows that were tried. The "
        "draws of an unused parameter only follow the prior. If that is meant, freeze it with "
        "requires_grad_(False)."
    )
    return [Remark(UNUSED, text)] if names else []


def note_on_inferred(module: nn.Module) -> Remark:
    """Tells the user which parameters are inferred, for when those are not the trainable ones."""
    names = listed(weights.inferred(module))
    return Remark("inferred", f"Only these parameters are inferred: {names}.")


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

    def require_gradient_for(self, method_kind: str) -> None:
        """Refuses a module with a wrong gradient, unless the posterior does not rest on it."""
        name = self.model.wrong_gradient
        if name and (method_kind != "gibbs" or self.has_open_choices):
            raise UsageError(
                f"The model's gradient in {name} is not the slope of its outputs, so a method that "
                "follows it would miss the posterior. A detach() on part of a path, a "
                "step such as round() or sign() with or without a straight-through estimator, a "
                "backward of your own or a hook on gradients does that. Remove it, freeze the "
                "parameters before it, or use method=gibbs with a number for the prior's variance "
                "and, in a run, with reference=none."
            )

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
            self.rows,
            model.module,
            self.prior,
            model.likelihood,
            self.device,
            model.kept,
            model.held,
        )
