"""Bayesian neural networks as scikit-learn estimators. Unlike `sample`, they standardise."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.preprocessing import StandardScaler
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import nn
from torch.distributions import Distribution

from bdlrun import likelihoods
from bdlrun.assembly import learned_for, problem_of, rows_from
from bdlrun.core.network import adoption
from bdlrun.core.network.mlp import mlp
from bdlrun.methods import Method, empirical_bayes
from bdlrun.sampling import sample

_ROWS_AT_ONCE = 2048


class _BayesianNetwork(BaseEstimator):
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

    def _sample(
        self, X: np.ndarray, targets: np.ndarray, outputs: int, prior: Any, likelihood: Any
    ) -> None:
        module = self._mlp(X, outputs) if self.module is None else self.module
        seed = self.random_state
        if not isinstance(seed, Integral):
            seed = check_random_state(seed).randint(2**31 - 1)
        self.posterior_ = sample(
            module,
            (self._standardised(X), targets),
            self.method,
            prior,
            likelihood,
            seed=int(seed),
            start="fresh" if self.module is None else None,
        )
        if self.module is None:  # so that rounding does not depend on the other rows of a batch
            self.posterior_.double()

    def _mlp(self, X: np.ndarray, outputs: int) -> nn.Module:
        with torch.random.fork_rng(devices=[]):
            return mlp(X.shape[1:], self.hidden, self.activation, outputs)

    def _outputs_of_module(self, X: np.ndarray) -> int | None:
        if self.module is None:
            return None
        return adoption.count_outputs(adoption.own_copy(self.module), torch.zeros(2, X.shape[1]))

    def _standardised(self, X: np.ndarray) -> np.ndarray:
        # By hand, since `transform` follows the caller's choice of data frames as output.
        return (X - self.input_scaler_.mean_) / self.input_scaler_.scale_

    @torch.no_grad()
    def _predict(self, X: Any, *names: str) -> list[np.ndarray]:
        """These attributes of the predictive distribution."""
        check_is_fitted(self, "posterior_")
        X = validate_data(self, X, reset=False, dtype=np.float64)
        parts = []
        for rows in torch.from_numpy(self._standardised(X)).split(_ROWS_AT_ONCE):
            predictive: Distribution = self.posterior_.predictive(rows)
            parts.append([getattr(predictive, name).cpu().numpy() for name in names])
        return [np.concatenate(each) for each in zip(*parts, strict=True)]


class BayesianRegressor(RegressorMixin, _BayesianNetwork):
    """A network for one quantity, with the uncertainty of its predictions.

    Args:
        hidden: The widths of the hidden layers of an MLP.
        activation: Its activation, as for `model.activation`.
        module: A network of your own in place of that MLP. It sees standardised inputs and targets.
        method: As for `bdlrun.sample`.
        prior: As for `bdlrun.sample`.
        likelihood: As for `bdlrun.sample`. None is Gaussian, with a noise that is shared or
            predicted as the rows favour. A `noise_std` is in deviations of the target.
            Counts are left as they are.
        random_state: The seed, a NumPy `RandomState`, or None for a random one.

    Attributes:
        posterior_: The `Posterior`, of the standardised data.
    """

    def fit(self, X: Any, y: Any) -> Self:
        """Draw from the posterior, given the rows `X` and their targets `y`."""
        X, y = validate_data(self, X, y, y_numeric=True, dtype=np.float64, ensure_min_samples=2)
        self.input_scaler_, outputs = StandardScaler().fit(X), self._outputs_of_module(X)
        given = (
            likelihoods.Gaussian(noise_std="auto") if self.likelihood is None else self.likelihood
        )
        given = likelihoods.Custom.of_any(given, outputs or 1)
        likelihood, prior = given.for_targets(classes=0), self.prior
        y, self.target_mean_, self.target_std_ = y.astype(float), 0.0, 1.0
        if likelihood.is_unbounded:
            self.target_mean_, self.target_std_ = y.mean(), y.std() or 1.0
        targets = (y - self.target_mean_) / self.target_std_
        outputs = likelihood.model_outputs
        if self.module is None and likelihood.has_noise and given.noise_std == "auto":
            outputs, prior = self._with_favoured_noise(X, targets, given)
        self._sample(X, targets, outputs, prior, given)
        return self

    def _with_favoured_noise(
        self, X: np.ndarray, targets: np.ndarray, likelihood: Any
    ) -> tuple[int, Any]:
        """The MLP's outputs, of which a second predicts the noise, and the prior."""
        if empirical_bayes.need_a_shared_noise(targets):
            return 1, self.prior
        is_learned = self.prior is None or getattr(self.prior, "variance", None) == "auto"
        rows, own = rows_from((self._standardised(X), targets)), self.prior if is_learned else None
        problem, origin = problem_of(self._mlp(X, 2), rows, own, likelihood, "fresh", None)
        if (learned := learned_for(problem, origin)) and not learned.noise_varies:
            return 1, self.prior
        return 2, learned.fixed(origin.prior) if learned and is_learned else self.prior  # type: ignore[arg-type]

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The predictive mean, and with `return_std` its deviation, which includes the noise."""
        mean, variance = self._predict(X, "mean", "variance")
        mean = self.target_mean_ + self.target_std_ * mean
        return (mean, self.target_std_ * np.sqrt(variance)) if return_std else mean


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
    """

    def fit(self, X: Any, y: Any) -> Self:
        """Draw from the posterior, given the rows `X` and their labels `y`."""
        X, y = validate_data(self, X, y, dtype=np.float64, ensure_min_samples=2)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if (classes := len(self.classes_)) < 2:
            raise ValueError("The labels hold only one class. A classifier needs two or more.")
        given = likelihoods.Auto() if self.likelihood is None else self.likelihood
        outputs = likelihoods.Custom.of_any(given, classes).for_targets(classes).model_outputs
        if (found := self._outputs_of_module(X) or 0) > classes:
            raise ValueError(f"The module has {found} outputs, and the labels {classes} classes.")
        self.input_scaler_ = StandardScaler().fit(X)
        self._sample(X, labels, outputs, self.prior, self.likelihood)
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """`[rows, classes]`, in the order of `classes_`."""
        (probs,) = self._predict(X, "probs")
        return np.c_[1 - probs, probs] if probs.ndim == 1 else probs

    def predict(self, X: Any) -> np.ndarray:
        """Each row's most probable label."""
        most_probable = self.predict_proba(X).argmax(1)
        return self.classes_[most_probable]
