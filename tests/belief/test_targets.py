"""Targets under heavy tails, and several labels in the user's own words."""

import numpy as np
import pandas as pd
import pytest
from torch.distributions import Laplace, Normal, StudentT

import bdlrun
from bdlrun.cli.composition import compose_config
from bdlrun.errors import UsageError
from bdlrun.experiment.assembly import assemble

X = np.random.default_rng(0).normal(size=(400, 2))
WITH_OUTLIERS = np.where(np.arange(400) % 20, 5 + 2 * X[:, 0], 1e6)
NOTHING_LEARNED = "prior.variance=1", "likelihood.noise_std=null"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    quick = "reference=none", "report.enabled=false", "method=map", "method.epochs=30"
    return lambda *keys: bdlrun.run(*quick, *NOTHING_LEARNED, *keys)


def target_scaling(tmp_path, targets, *keys, own=None):
    np.savez(tmp_path / "d.npz", x=X, y=targets)
    data = "dataset=arrays", f"dataset.path={tmp_path / 'd.npz'}"
    config = compose_config([*data, *NOTHING_LEARNED, *keys])
    config.likelihood.given = own
    scaling = assemble(config).dataset.preprocessor.target_scaling
    return np.array([scaling.mean, scaling.std])


@pytest.mark.parametrize(
    ("keys", "own", "is_robust"),
    [
        (["likelihood=student_t"], None, True),
        (["likelihood=student_t", "likelihood.df=30"], None, True),
        (["likelihood=student_t", "dataset.target_scale=deviation"], None, False),
        (["likelihood=gaussian"], None, False),
        (["dataset.target_scale=robust"], None, True),
        (["likelihood=custom"], lambda out: StudentT(3.0, out[..., 0], 0.1), True),
        (["likelihood=custom"], lambda out: Laplace(out[..., 0], 1.0), True),
        (["likelihood=custom"], lambda out: Normal(out[..., 0], 30.0), False),
    ],
)
def test_outliers_do_not_set_the_scale_under_heavy_tails(tmp_path, keys, own, is_robust):
    centre, spread = target_scaling(tmp_path, WITH_OUTLIERS, *keys, own=own)
    if is_robust:
        assert (centre, spread) == pytest.approx((5, 2), abs=0.4)
    else:
        assert spread > 1e5


def test_each_target_has_its_own_robust_scale_unless_none_is_wanted(tmp_path):
    mostly_zero = np.where(X[:, 1] > 1.2, 7.5, 0)
    targets = np.c_[WITH_OUTLIERS, mostly_zero]
    found = target_scaling(tmp_path, targets, "likelihood=student_t")
    np.testing.assert_allclose(found, [[5, 0], [2, 7.5 / 1.2816]], atol=0.4)
    unscaled = target_scaling(
        tmp_path, targets, "likelihood=student_t", "dataset.standardize=inputs"
    )
    assert unscaled.tolist() == [0, 1]


def test_several_labels_are_predicted_in_the_words_of_the_table(run):
    table = pd.DataFrame({"p": X[:, 0], "q": X[:, 1]})
    table = table.assign(a=1 + (table.p > 0), b=np.where(table.q > 0, "dry", "wet"))
    table.to_csv("t.csv", index=False)
    result = run("dataset=table", "dataset.path=t.csv", "dataset.target=[a,b]")
    found = bdlrun.load(result).predict_frame(table)
    assert (found.prediction_a.astype(int) == table.a).mean() > 0.9
    assert (found.prediction_b == table.b).mean() > 0.9
    assert ((found.prob_2_a > 0.5) == (table.a == 2)).mean() > 0.9
    assert ((found.prob_dry_b > 0.5) == (table.b == "dry")).mean() > 0.9


@pytest.mark.parametrize("labels", [X > 0, 1 + (X > 0), np.sign(X)], ids=["bool", "1 2", "-1 1"])
def test_a_matrix_of_labels_in_any_two_values_is_fitted_and_scored(run, labels):
    np.savez("d.npz", x=X, y=labels)
    result = run("dataset=arrays", "dataset.path=d.npz", "likelihood=bernoulli")
    posterior = bdlrun.load(result)
    assert posterior.score("d.npz")["accuracy"] > 0.9
    assert (posterior.predict_frame(X).prediction_y2.astype(int) == labels[:, 1]).mean() > 0.9


def test_targets_whose_scores_would_overwrite_each_other_are_refused(run):
    pd.DataFrame({"p": X[:, 0], "a": X[:, 1], "a_data": X.sum(1)}).to_csv("t.csv", index=False)
    with pytest.raises(UsageError, match="'a_data' would be mistaken"):
        run("dataset=table", "dataset.path=t.csv", "dataset.target=[a,a_data]")


def test_several_targets_have_a_report_while_their_test_scores_are_hidden(run):
    np.savez("d.npz", x=X[:40], y=X[:40])
    keys = "dataset.validation=0.2", "evaluation.hide_test_scores=true", "report.enabled=true"
    result = run("dataset=arrays", "dataset.path=d.npz", *keys)
    assert "y2" in (result.folder / "report.html").read_text()
    assert "y2_rmse" not in result.metrics
