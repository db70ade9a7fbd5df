import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import load_iris
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.utils.estimator_checks import check_estimator
from torch import nn

from bdlrun import likelihoods, methods, priors
from bdlrun.errors import UsageError
from bdlrun.sklearn import BayesianClassifier, BayesianRegressor
from tests.networks.given import Applying

pytestmark = pytest.mark.filterwarnings("ignore::bdlrun.errors.InferenceWarning")
SHORT = {"hidden": (8,), "method": methods.MCLMC(budget=120)}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("estimator", [BayesianRegressor, BayesianClassifier])
def test_scikit_learns_own_checks_pass_with_no_exception(estimator):
    results = check_estimator(estimator(**SHORT), on_fail=None)
    assert len(results) > 40
    assert [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"] == []


def test_the_regressor_gives_the_closed_form_in_the_datas_own_units():
    rng = np.random.default_rng(0)
    inputs = rng.normal([1000, 0], [5, 0.01], (12, 2))
    targets = 300 + 8 * (inputs[:, 0] - 1000) + rng.normal(0, 20, 12)
    regressor = BayesianRegressor(
        hidden=(),
        method=methods.Laplace(chains=1, draws=20_000, usual_budget=100),
        prior=priors.Gaussian(variance=1),
        likelihood=likelihoods.Gaussian(noise_std=0.5),
    )
    mean, std = regressor.fit(inputs, targets).predict(inputs, return_std=True)
    design = np.c_[(inputs - inputs.mean(0)) / inputs.std(0), np.ones(12)]
    spread = design @ np.linalg.inv(design.T @ design / 0.25 + np.eye(3)) @ design.T
    np.testing.assert_allclose(
        mean, targets.mean() + spread @ (targets - targets.mean()) / 0.25, 2e-3
    )
    np.testing.assert_allclose(std, targets.std() * np.sqrt(0.25 + np.diag(spread)), 0.01)


def test_an_own_module_predicts_quantities_in_its_own_precision():
    module = nn.Sequential(Applying(lambda x: x.float()), nn.Linear(1, 1))
    regressor = BayesianRegressor(module=module, method=methods.MAP(usual_epochs=20))
    assert regressor.fit(np.arange(20)[:, None], np.full(20, 5)).predict([[3]]) == pytest.approx(
        5, abs=0.05
    )


def test_counts_are_not_standardised():
    inputs = np.linspace(-1, 1, 60)[:, None]
    counts = np.random.default_rng(0).poisson(np.exp(1 + inputs[:, 0]))
    regressor = BayesianRegressor(
        hidden=(), method=methods.MCLMC(), likelihood=likelihoods.Poisson()
    )
    assert regressor.fit(inputs, counts).predict([[1.0]]) == pytest.approx(np.exp(2), rel=0.2)


def test_the_classifier_takes_named_labels_and_a_module_of_one_logit():
    inputs, labels = load_iris(return_X_y=True)
    names = np.array(["setosa", "other", "other"])[labels]
    classifier = BayesianClassifier(module=nn.Linear(4, 1), method=methods.MCLMC(budget=200))
    assert cross_val_score(classifier, 1000 * inputs, names, cv=2).min() > 0.97
    with pytest.raises(ValueError, match="4 outputs, and the labels 2 classes"):
        classifier.set_params(module=nn.Linear(4, 4)).fit(inputs, names)


def test_weights_give_the_closed_form_of_weighted_rows():
    rng = np.random.default_rng(0)
    inputs, weights = rng.normal(size=(14, 1)), np.r_[rng.uniform(0.2, 3, 12), 0, 0]
    targets = np.r_[inputs[:12, 0] + rng.normal(size=12), 1e6, -1e3]
    regressor = BayesianRegressor(
        hidden=(),
        method=methods.Laplace(chains=1, draws=20_000, usual_budget=100),
        prior=priors.Gaussian(variance=1),
        likelihood=likelihoods.Gaussian(noise_std=0.5),
    )
    mean, std = regressor.fit(inputs, targets, weights).predict(inputs, return_std=True)

    def standardised(values):
        centre = np.average(values, weights=weights)
        scale = np.average(np.square(values - centre), weights=weights) ** 0.5
        return (values - centre) / scale, centre, scale

    design = np.c_[standardised(inputs[:, 0])[0], np.ones(14)]
    seen, centre, scale = standardised(targets)
    spread = design @ np.linalg.inv(design.T * weights @ design / 0.25 + np.eye(2)) @ design.T
    np.testing.assert_allclose(mean, centre + scale * spread @ (weights * seen) / 0.25, atol=0.02)
    np.testing.assert_allclose(std, scale * np.sqrt(0.25 + np.diag(spread)), 0.01)


@pytest.mark.parametrize("estimator", [BayesianRegressor, BayesianClassifier])
def test_a_sparse_matrix_gives_what_its_dense_form_gives(estimator):
    inputs = sparse.random(40, 5, 0.3, "coo", random_state=0)
    targets = inputs.toarray()[:, 0] > 0
    dense, found = (
        estimator(**SHORT, prior=priors.Gaussian()).fit(rows, targets).predict(rows)
        for rows in (inputs.toarray(), inputs)
    )
    np.testing.assert_array_equal(found, dense)


def test_a_search_sets_the_priors_variance():
    inputs = np.linspace(-1, 1, 30)[:, None]
    regressor = BayesianRegressor(hidden=(), method=methods.MCLMC(budget=200))
    grid = {"prior__variance": [1e-6, 1.0], "likelihood__noise_std": [0.1]}
    search = GridSearchCV(regressor, grid, cv=KFold(2, shuffle=True, random_state=0))
    scores = search.fit(inputs, 3 * inputs[:, 0]).cv_results_["mean_test_score"]
    assert scores[0] < 0.2 < 0.95 < scores[1]
    assert search.best_estimator_.posterior_.origin.prior.variance == 1


def test_an_inner_parameter_is_checked_and_leaves_the_given_object_alone():
    method = methods.AE()
    changed = BayesianRegressor(method=method).set_params(
        method__epochs=7, method__optimizer__beta1=0.5
    )
    assert (changed.method.epochs, changed.method.optimizer.beta1, method) == (7, 0.5, methods.AE())
    with pytest.raises(ValueError, match=r"prior__varience is not a parameter.*variance"):
        changed.set_params(prior__varience=1)
    with pytest.raises(UsageError, match="variance=-1"):
        changed.set_params(prior__variance=-1)
