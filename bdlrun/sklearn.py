"""Bayesian neural networks as scikit-learn estimators. Unlike `sample`, they standardise."""

import copy
from collections.abc import Sequence
from dataclasses import fields, is_dataclass, replace
from numbers import Integral
from typing import Any, Literal, Self

import numpy as np
import torch
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_regressor
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import nn
from torch.distributions import Distribution

from bdlrun import checks, likelihoods, methods
from bdlrun.core.network import adoption
from bdlrun.core.network.mlp import USUAL_HIDDEN, mlp
from bdlrun.core.rows import Rows, as_row_weights
from bdlrun.core.wording import listed
from bdlrun.errors import UsageError
from bdlrun.given_data import builder_for, checked_targets, prior_of, read_rows
from bdlrun.likelihoods import Likelihood
from bdlrun.methods import Method
from bdlrun.posterior import dtype_of
from bdlrun.preprocessing.preprocessor import Preprocessor
from bdlrun.problem_builder import ProblemBuilder, model_of_architecture
from bdlrun.sampling import sample_problem
from bdlrun.selection.candidates import TargetOptions

# The outputs of all draws are held for so many rows at a time.
_ROWS_AT_ONCE = 2048
# Whole weights become copies of their rows, unless that would multiply the rows by more than this.
# A minibatch of copies has a less noisy gradient than one of weighted rows.
_MOST_COPIES = 4
_INPUT_FORMS = {"accept_sparse": "csr", "dtype": np.float64}
_INNER_KEYS = ("method__", "prior__", "likelihood__")


class _BayesianNetwork(BaseEstimator):
    preprocessor_: Preprocessor

    def __init__(
        self,
        *,
        hidden: Sequence[int] | Literal["auto"] = "auto",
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

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def set_params(self, **params: Any) -> Self:
        """Sets parameters, also those inside the method, prior or likelihood, as `prior__variance`.

        The object that you gave is copied, and left as it is.
        """
        inner = {key: value for key, value in params.items() if key.startswith(_INNER_KEYS)}
        super().set_params(**{key: value for key, value in params.items() if key not in inner})
        for part in {key.partition("__")[0] for key in inner}:
            setattr(self, part, _with_values(self._part(part), f"{part}__", inner))
        return self

    def _part(self, name: str) -> Any:
        """Gives the method, the prior or the likelihood, with its default in place of None."""
        if (given := getattr(self, name)) is not None:
            return given
        if name == "likelihood" and is_regressor(self):
            return likelihoods.Auto(noise_std="auto")
        return {"method": methods.Auto(), "prior": prior_of(None)}.get(name, likelihoods.Auto())

    def _training_rows(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, Any, Any]:
        """Gives dense rows, their targets, and their weights unless all are 1.

        The same rows then give the same draws, whether they come sparse, in another order, or
        with small whole weights in place of copies.
        """
        X, y = validate_data(
            self, X, y, y_numeric=is_regressor(self), ensure_min_samples=2, **_INPUT_FORMS
        )
        X, weights = _dense(X), np.ones(len(y))
        if sample_weight is not None:
            try:
                weights = as_row_weights(sample_weight, len(y), "sample_weight")
            except UsageError as error:
                raise ValueError(str(error)) from error
        if not weights.any():
            raise ValueError("Every sample_weight is zero. Give some rows a higher weight.")
        are_copies = (weights % 1 == 0).all() and weights.mean() <= _MOST_COPIES
        rows = np.repeat(np.arange(len(y)), weights.astype(int) if are_copies else weights > 0)
        rows = rows[np.lexsort((y[rows], *X[rows].T))]
        return X[rows], y[rows], None if are_copies else weights[rows]

    def _sample(self, X: np.ndarray, y: np.ndarray, weights: Any, likelihood: Likelihood) -> None:
        """Draws from the posterior of the rows as the fitted `preprocessor_` scales them."""
        fitted, seed = self.preprocessor_, self.random_state
        data = fitted.scale_inputs(X), fitted.scale_targets(y)
        seed = int(seed if isinstance(seed, Integral) else check_random_state(seed).randint(2**31))
        rows, unscaled = read_rows(data, weights)
        if self.module is None:
            builder, dtype = self._builder_of_mlp(rows, likelihood), torch.float64
        else:
            builder = builder_for(
                self.module, rows, self.prior, likelihood, "auto", None, is_regressor(self)
            )
            dtype = dtype_of(self.module)
        if not fitted.class_names:
            # Bounds and steps are read off the targets in the user's units, and with all digits.
            may_warp = self.module is None
            options = TargetOptions(scaling=fitted.target_scaling, warp=None if may_warp else False)
            rows = replace(builder.rows, targets=data[1])
            builder = replace(builder, rows=rows, target_options=options)
        # In float64, a row's prediction does not depend on the other rows of its batch.
        self.posterior_ = sample_problem(builder, unscaled, self.method, seed, dtype)

    def _builder_of_mlp(self, rows: Rows, likelihood: Likelihood) -> ProblemBuilder:
        prior, is_auto = prior_of(self.prior), isinstance(self.hidden, str)
        checks.require(
            not is_auto or self.hidden == "auto", "hidden", self.hidden, "a list of widths, or auto"
        )
        given: Any = USUAL_HIDDEN if is_auto else self.hidden

        def architecture(outputs: int, hidden: Any) -> nn.Module:
            with torch.random.fork_rng(devices=[]):
                widths = given if hidden is None else hidden
                return mlp(rows.inputs.shape[1:], widths, self.activation, outputs)

        classes = len(self.preprocessor_.class_names)
        rows = replace(rows, targets=checked_targets(rows.targets, likelihood, classes))
        # A prior's `layers` name the usual ones.
        hidden = USUAL_HIDDEN if is_auto and not prior.layers else None
        model = model_of_architecture(architecture, copy.copy(likelihood), classes, 1, hidden)
        return ProblemBuilder(rows, model, prior, torch.device("cpu"))

    def _outputs_of_module(self, X: np.ndarray) -> int | None:
        if self.module is None:
            return None
        return adoption.count_outputs(adoption.own_copy(self.module), torch.zeros(2, X.shape[1]))

    @torch.no_grad()
    def _predict(self, X: Any, *names: str) -> list[np.ndarray]:
        """Gives these attributes of the predictive distribution, on the standardised scale."""
        check_is_fitted(self, "posterior_")
        X = validate_data(self, X, reset=False, **_INPUT_FORMS)
        parts = []
        for start in range(0, X.shape[0], _ROWS_AT_ONCE):
            rows = _dense(X[start : start + _ROWS_AT_ONCE])
            scaled = torch.from_numpy(self.preprocessor_.scale_inputs(rows, np.float64))
            predictive: Distribution = self.posterior_.predictive(scaled)
            parts.append([getattr(predictive, name).cpu().numpy() for name in names])
        return [np.concatenate(values) for values in zip(*parts, strict=True)]


class BayesianRegressor(RegressorMixin, _BayesianNetwork):
    """A network for one quantity, with the uncertainty of its predictions.

    Args:
        hidden: The widths of the hidden layers of an MLP. `auto` is two of 32, unless held-out rows
            prefer one of 8, or none.
        activation: Its activation, as for `model.activation`.
        module: A network of your own in place of that MLP. It sees standardised inputs and targets.
        method: As for `bdlrun.sample`.
        prior: As for `bdlrun.sample`.
        likelihood: As for `bdlrun.sample`. None is the one that held-out rows prefer: a Gaussian
            or a mixture, on the targets' own scale or on a warped one. A
            `noise_std` is in deviations of the target, which under
            a heavy-tailed likelihood ignore outliers. Counts are left as they are.
        random_state: The seed, a NumPy `RandomState`, or None for a random one.

    Attributes:
        posterior_: The `Posterior`, of the standardised data.
        preprocessor_: Its `input_scaling` and `target_scaling` hold the means and deviations.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Draw from the posterior, given the rows `X` and their targets `y`.

        A `sample_weight` of 2 is as good as a repeated row, and 0 leaves the row out.
        """
        X, y, weights = self._training_rows(X, y, sample_weight)
        y, outputs = y.astype(float), self._outputs_of_module(X)
        likelihood = likelihoods.Custom.of_any(self._part("likelihood"), outputs or 1)
        fitted = Preprocessor().fit(X, y, weights)
        self.preprocessor_ = fitted.for_likelihood(likelihood.for_targets(0), y, weights)
        self._sample(X, y, weights, likelihood)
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
        hidden: The widths of the hidden layers of an MLP. `auto` is two of 32, unless held-out rows
            prefer one of 8, or none.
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

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Draw from the posterior, given the rows `X` and their labels `y`.

        A `sample_weight` of 2 is as good as a repeated row, and 0 leaves the row out.
        """
        X, y, weights = self._training_rows(X, y, sample_weight)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if (classes := len(self.classes_)) < 2:
            raise ValueError("The labels hold only one class. A classifier needs two or more.")
        if (found := self._outputs_of_module(X) or 0) > classes:
            raise ValueError(f"The module has {found} outputs, and the labels {classes} classes.")
        likelihood = likelihoods.Custom.of_any(self._part("likelihood"), found or classes)
        unfitted = Preprocessor(class_names=tuple(map(str, self.classes_)))
        self.preprocessor_ = unfitted.fit(X, labels, weights)
        self._sample(X, labels, weights, likelihood)
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """`[rows, classes]`, in the order of `classes_`."""
        (probs,) = self._predict(X, "probs")
        return np.c_[1 - probs, probs] if probs.ndim == 1 else probs

    def predict(self, X: Any) -> np.ndarray:
        """Each row's most probable label."""
        most_probable = self.predict_proba(X).argmax(1)
        return self.classes_[most_probable]


def _dense(X: Any) -> np.ndarray:
    """Standardising fills in a sparse matrix's zeros, so nothing is gained by keeping it sparse."""
    return X.toarray() if sparse.issparse(X) else X


def _with_values(settings: Any, prefix: str, params: dict[str, Any]) -> Any:
    """Gives a copy of a dataclass with those of the `params` that begin with `prefix`."""
    known = (
        [field.name for field in fields(settings) if field.init] if is_dataclass(settings) else []
    )
    # Unlike `replace`, a copy keeps the function or the distribution of a user's own object.
    settings = copy.deepcopy(settings)
    for key, value in params.items():
        if not key.startswith(prefix):
            continue
        name, _, deeper = key.removeprefix(prefix).partition("__")
        if name not in known:
            raise ValueError(
                f"{key} is not a parameter. Those of {type(settings).__name__} are: "
                f"{listed(known, 30) or 'none'}. Set one of them, or give a whole object as "
                f"{prefix.removesuffix('__')}."
            )
        if deeper:
            value = _with_values(getattr(settings, name), f"{prefix}{name}__", params)
        setattr(settings, name, value)
    # The values are checked together, since one may be valid only beside another.
    getattr(settings, "__post_init__", lambda: None)()
    return settings
