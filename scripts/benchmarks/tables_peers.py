"""The models that the `tables` benchmark compares bdlrun with.

Each takes the training inputs, their targets and the test inputs. It returns arrays with an entry
for each test row, which are kept: `probs`, `quantiles`, or `mean` and `std`.
"""

import contextlib
import io
from collections.abc import Callable
from functools import partial
from typing import Any

import catboost
import ngboost
import numpy as np
import pandas as pd
from ngboost.distns import Normal, k_categorical
from quantile_forest import RandomForestQuantileRegressor
from scipy import stats
from sklearn import ensemble, gaussian_process, linear_model
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel
from sklearn.impute import SimpleImputer
from sklearn.model_selection import KFold, cross_val_predict, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeRegressor
from tables_scores import Arrays, Predictive

Peer = Callable[[pd.DataFrame, np.ndarray, pd.DataFrame], Arrays]

# scikit-learn has each of these for both tasks.
SCIKIT_LEARN = ("linear", "GP", "forest", "boosting")
# Tuning a length for each input takes rows^2 x inputs, and beyond this over about ten seconds.
MAX_GP_WORK = 6e6
# A classifier's Gaussian process has one length, and takes that long with this many rows.
MAX_GP_CLASSIFIER_ROWS = 1400
# Tuning a process for each of this many classes would take minutes.
MANY_CLASSES = 5
# Rarer categories share one indicator.
MIN_CATEGORY_ROWS = 5
# Boosting chooses its number of rounds on this fraction of the training rows, and then fits all.
HELD_OUT_FRACTION = 0.2
# It stops after so many rounds without a gain on them, or at the limit.
PATIENCE = 50
MAX_ROUNDS = 2000
# With early stopping, a smaller rate mainly takes more rounds.
LEARNING_RATE = 0.04
# A quantile forest's predictive is kept as this many quantiles.
QUANTILES = 500
# A smaller leaf shows no spread to a quantile forest, and lets NGBoost chase single rows.
MIN_LEAF_ROWS = 5
# A forest and NGBoost all but rule out some true classes, which would cost them a huge NLL.
LEAST_PROBABILITY = 1e-3


class Gaussians:
    """Gaussians of the target, or of log(target + `log_shift`)."""

    def __init__(self, kept: Arrays) -> None:
        mean, std = kept["mean"], kept["std"]
        self._rows = len(mean)
        if "log_shift" in kept:
            self._frozen = stats.lognorm(std, -kept["log_shift"], np.exp(mean))
        else:
            self._frozen = stats.norm(mean, std)

    def cdf(self, values: np.ndarray) -> np.ndarray:
        return self._frozen.cdf(values)

    def log_prob(self, values: np.ndarray) -> np.ndarray:
        return self._frozen.logpdf(values)

    def sample(self, count: int) -> np.ndarray:
        return self._frozen.rvs((count, self._rows), np.random.default_rng(0)).T


class Quantiles:
    """Equal masses on each row's quantiles."""

    def __init__(self, kept: Arrays) -> None:
        self._quantiles = kept["quantiles"]

    def cdf(self, values: np.ndarray) -> np.ndarray:
        return np.mean(self._quantiles <= values[:, None], 1)

    def log_prob(self, values: np.ndarray) -> None:
        return None

    def sample(self, count: int) -> np.ndarray:
        rows, quantiles = self._quantiles.shape
        picks = np.random.default_rng(0).integers(quantiles, size=(rows, count))
        return np.take_along_axis(self._quantiles, picks, 1)


def predictive_of(kept: Arrays) -> Predictive:
    return Quantiles(kept) if "quantiles" in kept else Gaussians(kept)


def peers_for(x: pd.DataFrame, y: np.ndarray, has_classes: bool) -> dict[str, Peer]:
    """The peers that can take these training rows."""
    if has_classes:
        can_afford_gp = len(x) <= MAX_GP_CLASSIFIER_ROWS
        peers = {name: _encoded(partial(_classifier, name)) for name in SCIKIT_LEARN}
        peers |= {"CatBoost": _catboost_classifier, "NGBoost": _encoded(_ngboost_classifier)}
    else:
        can_afford_gp = len(x) ** 2 * _encoder(x).fit_transform(x).shape[1] <= MAX_GP_WORK
        fits = _bayesian_ridge, _gaussian_process, _forest, _boosting
        peers = dict(zip(SCIKIT_LEARN, map(_encoded, fits), strict=True))
        for name, peer in (("CatBoost", _catboost), ("NGBoost", _encoded(_ngboost))):
            peers[name] = _standardised(peer)
            if y.min() >= 0:
                peers[f"log {name}"] = _on_a_log_scale(peers[name])
        peers["quantile forest"] = _encoded(_quantile_forest)
    return {name: peer for name, peer in peers.items() if name != "GP" or can_afford_gp}


def _categories(x: pd.DataFrame) -> list[str]:
    return list(x.select_dtypes(exclude="number"))


def _encoder(x: pd.DataFrame) -> Any:
    numbers = make_pipeline(SimpleImputer(strategy="median", add_indicator=True), StandardScaler())
    indicators = OneHotEncoder(
        drop="if_binary",
        min_frequency=MIN_CATEGORY_ROWS,
        handle_unknown="infrequent_if_exist",
        sparse_output=False,
    )
    return make_column_transformer(
        (numbers, list(x.select_dtypes("number"))), (indicators, _categories(x))
    )


def _encoded(fit: Callable[[np.ndarray, np.ndarray, np.ndarray], Arrays]) -> Peer:
    def peer(x: pd.DataFrame, y: np.ndarray, new: pd.DataFrame) -> Arrays:
        encoder = _encoder(x)
        return fit(encoder.fit_transform(x), y, encoder.transform(new))

    return peer


def _standardised(fit: Peer) -> Peer:
    def peer(x: pd.DataFrame, y: np.ndarray, new: pd.DataFrame) -> Arrays:
        kept = fit(x, (y - y.mean()) / y.std(), new)
        return _gaussians(y.mean() + y.std() * kept["mean"], y.std() * kept["std"])

    return peer


def _on_a_log_scale(fit: Peer) -> Peer:
    def peer(x: pd.DataFrame, y: np.ndarray, new: pd.DataFrame) -> Arrays:
        shift = np.array(0.0 if y.min() > 0 else 1.0)
        return fit(x, np.log(y + shift), new) | {"log_shift": shift}

    return peer


def _gaussians(mean: np.ndarray, std: np.ndarray | float) -> Arrays:
    return {"mean": mean, "std": np.broadcast_to(std, mean.shape)}


def _bayesian_ridge(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> Arrays:
    return _gaussians(*linear_model.BayesianRidge().fit(x, y).predict(new, return_std=True))


def _gaussian_process(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> Arrays:
    kernel = ConstantKernel() * RBF(np.full(x.shape[1], x.shape[1] ** 0.5)) + WhiteKernel(0.1)
    process = gaussian_process.GaussianProcessRegressor(kernel, normalize_y=True)
    return _gaussians(*process.fit(x, y).predict(new, return_std=True))


def _forest(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> Arrays:
    """Its deviation is that of its out-of-bag errors."""
    forest = ensemble.RandomForestRegressor(200, oob_score=True, random_state=0).fit(x, y)
    return _gaussians(forest.predict(new), np.std(y - forest.oob_prediction_))


def _boosting(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> Arrays:
    """Its deviation is that of its cross-validated errors."""
    trees = ensemble.GradientBoostingRegressor(n_estimators=300, random_state=0)
    held_out = cross_val_predict(clone(trees), x, y, cv=KFold(5, shuffle=True, random_state=0))
    return _gaussians(trees.fit(x, y).predict(new), np.std(y - held_out))


def _quantile_forest(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> Arrays:
    forest = RandomForestQuantileRegressor(
        200, min_samples_leaf=MIN_LEAF_ROWS, max_samples_leaf=None, max_features=0.5, random_state=0
    )
    levels = (np.arange(QUANTILES) + 0.5) / QUANTILES
    return {"quantiles": forest.fit(x, y).predict(new, list(levels), weighted_leaves=True)}


def _classifier(name: str, x: np.ndarray, y: np.ndarray, new: np.ndarray) -> Arrays:
    classes = y.max() + 1
    models = {
        "linear": linear_model.LogisticRegressionCV(scoring="neg_log_loss", max_iter=2000),
        "GP": gaussian_process.GaussianProcessClassifier(
            ConstantKernel() * RBF(x.shape[1] ** 0.5),
            optimizer="fmin_l_bfgs_b" if classes < MANY_CLASSES else None,
        ),
        "forest": ensemble.RandomForestClassifier(200, random_state=0),
        "boosting": ensemble.HistGradientBoostingClassifier(early_stopping=True, random_state=0),
    }
    probs = models[name].fit(x, y).predict_proba(new)
    return {"probs": _smoothed(probs) if 0 in probs else probs}


def _smoothed(probs: np.ndarray) -> np.ndarray:
    return (probs + LEAST_PROBABILITY) / (1 + LEAST_PROBABILITY * probs.shape[1])


def _hold_out(x: Any, y: np.ndarray) -> list[Any]:
    labels = y if y.dtype.kind == "i" else None
    return train_test_split(x, y, test_size=HELD_OUT_FRACTION, random_state=0, stratify=labels)


def _fitted_catboost(make: Callable[..., Any], x: pd.DataFrame, y: np.ndarray) -> Any:
    make = partial(
        make,
        learning_rate=LEARNING_RATE,
        cat_features=_categories(x),
        thread_count=1,
        verbose=False,
        allow_writing_files=False,
    )
    fit_x, held_x, fit_y, held_y = _hold_out(_with_named_gaps(x), y)
    trial = make(iterations=MAX_ROUNDS, early_stopping_rounds=PATIENCE)
    trial.fit(fit_x, fit_y, eval_set=(held_x, held_y))
    return make(iterations=trial.best_iteration_ + 1).fit(_with_named_gaps(x), y)


def _with_named_gaps(x: pd.DataFrame) -> pd.DataFrame:
    """CatBoost takes a missing number, but no missing category."""
    categories = _categories(x)
    return x.fillna(dict.fromkeys(categories, "missing")).astype(dict.fromkeys(categories, object))


def _catboost(x: pd.DataFrame, y: np.ndarray, new: pd.DataFrame) -> Arrays:
    make = partial(catboost.CatBoostRegressor, loss_function="RMSEWithUncertainty")
    model = _fitted_catboost(make, x, y)
    mean, variance = model.predict(_with_named_gaps(new), "RMSEWithUncertainty", thread_count=1).T
    return _gaussians(mean, np.sqrt(variance))


def _catboost_classifier(x: pd.DataFrame, y: np.ndarray, new: pd.DataFrame) -> Arrays:
    model = _fitted_catboost(catboost.CatBoostClassifier, x, y)
    return {"probs": model.predict_proba(_with_named_gaps(new), thread_count=1)}


def _fitted_ngboost(make: Callable[..., Any], x: np.ndarray, y: np.ndarray) -> Any:
    make = partial(
        make,
        Base=DecisionTreeRegressor(max_depth=3, min_samples_leaf=MIN_LEAF_ROWS, random_state=0),
        learning_rate=LEARNING_RATE,
        minibatch_frac=0.5,
        random_state=0,
        verbose=False,
    )
    fit_x, held_x, fit_y, held_y = _hold_out(x, y)
    with contextlib.redirect_stdout(io.StringIO()):  # It prints even when it is not verbose.
        trial = make(n_estimators=MAX_ROUNDS)
        trial.fit(fit_x, fit_y, held_x, held_y, early_stopping_rounds=PATIENCE)
    return make(n_estimators=trial.best_val_loss_itr + 1).fit(x, y)


def _ngboost(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> Arrays:
    predicted = _fitted_ngboost(partial(ngboost.NGBRegressor, Normal), x, y).pred_dist(new)
    return _gaussians(predicted.params["loc"], predicted.params["scale"])


def _ngboost_classifier(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> Arrays:
    make = partial(ngboost.NGBClassifier, k_categorical(int(y.max()) + 1))
    return {"probs": _smoothed(_fitted_ngboost(make, x, y).predict_proba(new))}
