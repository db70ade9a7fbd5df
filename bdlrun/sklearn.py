"""Bayesian neural networks as scikit-learn estimators. Unlike `sample`, they standardise."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import nn
from torch.distributions import Distribution

from bdlrun import likelihoods
from bdlrun.core.network import adoption
from bdlrun.core.network.mlp import mlp
from bdlrun.given_data import checked_targets, prior_of, read_rows
from bdlrun.likelihoods import Likelihood
from bdlrun.methods import Method
from bdlrun.preprocessing.preprocessor import Preprocessor
from bdlrun.problem_builder import ProblemBuilder, model_of_architecture
from bdlrun.sampling import sample, sample_problem

# The outputs of all draws are held for so many rows at a time.
_ROWS_AT_ONCE = 2048


class _BayesianNetwork(BaseEstimator):
    preprocessor_: Preprocessor

    def __init__(
        self,
        *,
        hidden: Sequence[int] = (32, 32),
        activation: str = "gelu",
        module: nn.Module | None = None,
        method: Method[Any] | None = None,
        prior: Any = None,
        likelihood: Any = None,
        random_state: Any = 0,
    ) -> None:
        self.hidden, self.activation, self.module = hidden, activation, module
        self.method, self.prior, self.likelihood = method, prior, likelihood
        self.random_state = random_state

    def _sample(self, X: np.ndarray, y: np.ndarray, likelihood: Likelihood) -> None:
        """Draws from the posterior of the rows as the fitted `preprocessor_` scales them."""
        fitted, seed = self.preprocessor_, self.random_state
        inputs, targets = fitted.scale_inputs(X), fitted.scale_targets(y)
        if not isinstance(seed, Integral):
            seed = check_random_state(seed).randint(2**31 - 1)
        if self.module is not None:
            self.posterior_ = sample(
                self.module, (inputs, targets), self.method, self.prior, likelihood, seed=int(seed)
            )
            return

        def architecture(outputs: int) -> nn.Module:
            with torch.random.fork_rng(devices=[]):
                return mlp(X.shape[1:], self.hidden, self.activation, outputs)

        rows, unscaled = read_rows((inputs, targets))
        classes = len(fitted.class_names)
        rows = replace(rows, targets=checked_targets(rows.targets, likelihood, classes))
        model = model_of_architecture(architecture, copy.copy(likelihood), classes, 1)
        builder = ProblemBuilder(rows, model, prior_of(self.prior), torch.device("cpu"))
        # In float64, a row's prediction does not depend on the other rows of its batch.
        self.posterior_ = sample_problem(builder, unscaled, self.method, int(seed), torch.float64)

    def _outputs_of_module(self, X: np.ndarray) -> int | None:
        if self.module is None:
            return None
        return adoption.count_outputs(adoption.own_copy(self.module), torch.zeros(2, X.shape[1]))

    @torch.no_grad()
    def _predict(self, X: Any, *names: str) -> list[np.ndarray]:
        """Gives these attributes of the predictive distribution, on the standardised scale."""
        check_is_fitted(self, "posterior_")
        X = validate_data(self, X, reset=False, dtype=np.float64)
        parts = []
        for rows in torch.from_numpy(self.preprocessor_.scale_inputs(X, np.float64)).split(
            _ROWS_AT_ONCE
        ):
            predictive: Distribution = self.posterior_.predictive(rows)
            parts.append([getattr(predictive, name).cpu().numpy() for name in names])
        return [np.concatenate(values) for values in zip(*parts, strict=True)]


class BayesianRegressor(RegressorMixin, _BayesianNetwork):
    """A network for one quantity, with the uncertainty of its predictions.

    Args:
        hidden: The widths of the hidden layers of an MLP.
        activation: Its activation, as for `model.activation`.
        module: A network of your own in place of that MLP. It sees standardised inputs and targets.
        method: As for `bdlrun.sample`.
        prior: As for `bdlrun.sample`.
        likelihood: As for `bdlrun.sample`. None is Gaussian, with a noise that is shared or
            predicted as the rows favour. A `noise_std` is in deviations of the target, which under
            a heavy-tailed likelihood ignore outliers. Counts are left as they are.
        random_state: The seed, a NumPy `RandomState`, or None for a random one.

    Attributes:
        posterior_: The `Posterior`, of the standardised data.
        preprocessor_: Its `input_scaling` and `target_scaling` hold the means and deviations.
    """

    def fit(self, X: Any, y: Any) -> Self:
        """Draw from the posterior, given the rows `X` and their targets `y`."""
        X, y = validate_data(self, X, y, y_numeric=True, dtype=np.float64, ensure_min_samples=2)
        given = self.likelihood or likelihoods.Gaussian(noise_std="auto")
        likelihood = likelihoods.Custom.of_any(given, self._outputs_of_module(X) or 1)
        y = y.astype(float)
        self.preprocessor_ = Preprocessor().fit(X, y).for_likelihood(likelihood.for_targets(0), y)
        self._sample(X, y, likelihood)
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The predictive mean, and with `return_std` its deviation, which includes the noise."""
        mean, variance = self._predict(X, "mean", "variance")
        scaling = self.preprocessor_.target_scaling
        mean = scaling.undo(mean)
        return (mean, scaling.std * np.sqrt(variance)) if return_std else mean


class BayesianClassifier(ClassifierMixin, _BayesianNetwork):
    """A network for classes, whose probabilities are averaged over the posterior.

    Args:
        hidden: The widths of the hidden layers of an MLP.
        activation: Its activation, as for `model.activation`.
        module: A network of your own in place of that MLP. It sees standardised inputs, and gives
            a logit for each of `classes_`, or one for two classes.
        method: As for `bdlrun.sample`.
        prior: As for `bdlrun.sample`.
        likelihood: As for `bdlrun.sample`.
        random_state: The seed, a NumPy `RandomState`, or None for a random one.

    Attributes:
        classes_: The labels, in the order of the probabilities.
        posterior_: The `Posterior`, of the standardised inputs.
        preprocessor_: Its `input_scaling` holds their means and deviations.
    """

    def fit(self, X: Any, y: Any) -> Self:
        """Draw from the posterior, given the rows `X` and their labels `y`."""
        X, y = validate_data(self, X, y, dtype=np.float64, ensure_min_samples=2)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if (classes := len(self.classes_)) < 2:
            raise ValueError("The labels hold only one class. A classifier needs two or more.")
        if (found := self._outputs_of_module(X) or 0) > classes:
            raise ValueError(f"The module has {found} outputs, and the labels {classes} classes.")
        given = self.likelihood or likelihoods.Auto()
        self.preprocessor_ = Preprocessor(class_names=tuple(map(str, self.classes_))).fit(X, labels)
        self._sample(X, labels, likelihoods.Custom.of_any(given, found or classes))
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """`[rows, classes]`, in the order of `classes_`."""
        (probs,) = self._predict(X, "probs")
        return np.c_[1 - probs, probs] if probs.ndim == 1 else probs

    def predict(self, X: Any) -> np.ndarray:
        """Each row's most probable label."""
        most_probable = self.predict_proba(X).argmax(1)
        return self.classes_[most_probable]
