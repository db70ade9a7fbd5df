"""Every method with nothing set, on linear models whose inputs are as a user has them."""

import pytest

from bdlrun.cli.composition import compose_config
from tests.problems import BRIEF, RawRegression, all_draws

# Rows, the noise, and where the inputs lie, in units of about their spread.
PROBLEMS = [(20, 1.0, 3), (20, 0.02, 5), (300, 0.1, 20), (5000, 0.02, 5)]
# These hold a tenth of the rows out, so their theory is that of the others.
TRAINED = ("map", "deep_ensemble", "ae", "sae")
# Their spread is the posterior's too, and not only their mean.
EXACT = ("hmc", "smc", "mclmc", "sgld", "sghmc", "laplace")


def at_defaults(problem, kind, *keys):
    """With the presets that a user's own data gets."""
    config = compose_config(["dataset=arrays", "dataset.path=x.npz", f"method={kind}", *keys])
    method = config.method.bind(problem, seed=0)
    draws, state = all_draws(method)
    return method, draws, method.report(state)


@pytest.mark.parametrize("shape", PROBLEMS, ids=str)
@pytest.mark.parametrize("kind", BRIEF)
def test_the_predictive_mean_is_within_half_a_deviation(kind, shape):
    linear = RawRegression.make(*shape)
    method, draws, report = at_defaults(linear.problem, kind)
    rows = method.trainer.batches.rows if kind in TRAINED else slice(None)
    off, variance_ratio = linear.errors(draws, rows)
    assert off < 0.5
    assert report.metrics.get("arrived", 1) == 1
    assert not report.warnings
    assert not linear.problem.network.declined
    if kind in EXACT:
        assert 0.75 < variance_ratio < 1.3


@pytest.mark.parametrize("kind", ["map", "laplace", "ivon", "swag"])
def test_the_same_check_fails_without_the_warm_start(kind):
    linear = RawRegression.make(20, 0.02, 5)
    assert linear.errors(at_defaults(linear.problem, kind, "method.arrival=none")[1])[0] > 2


def test_swag_takes_an_outlier_among_its_resampled_rows_for_no_divergence():
    linear = RawRegression.make(100, 0.1, 0)
    linear.problem.targets[0] += 5
    assert at_defaults(linear.problem, "swag")[2].metrics["blow_ups"] < 8


def test_swag_has_a_spread_however_few_the_rows():
    linear = RawRegression.make(20, 1.0, 0)
    assert 0.5 < linear.errors(at_defaults(linear.problem, "swag")[1])[1] < 2
    _, draws, report = at_defaults(linear.problem, "swag", "method.resample=false")
    assert linear.errors(draws)[1] < 0.01
    assert [code for code, _ in report.warnings] == ["no_noise"]
