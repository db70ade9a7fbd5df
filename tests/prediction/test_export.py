"""A run's chains in ArviZ."""

import resource

import arviz_stats
import numpy as np
import pytest
import torch
import xarray
from scipy import stats
from torch import nn

import bdlrun as api

QUIET = ["reference=none", "report.enabled=false"]
HMC = ["method=hmc", "method.iterations=60", "method.leapfrog_steps=8"]


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
def test_an_exported_run_has_our_rhat_and_loo_runs_on_it(bdlrun):
    run = bdlrun(*HMC, *QUIET, "dataset.train_size=50", "model.hidden=[3]")
    assert bdlrun("export", run.folder, "--out", "chains/run.nc").status == 0
    tree = xarray.open_datatree("chains/run.nc")
    rhat, sampler = arviz_stats.rhat(tree), tree["sample_stats"]
    assert rhat["prediction"].max() == pytest.approx(run.metrics["rhat_predictions"], abs=1e-3)
    assert rhat["mean_log_likelihood"] == pytest.approx(
        run.metrics["rhat_log_likelihood"], abs=1e-3
    )
    assert sampler["diverging"].sum() == run.metrics["divergences"]
    assert sampler["lp"].shape == tree["log_likelihood"]["y"].shape[:2] == (4, 45)
    assert np.isfinite(arviz_stats.loo(tree).elpd)
    assert len(arviz_stats.summary(tree, var_names=["prediction"])) == 64
    assert tree.attrs["notes"] == ""


@pytest.mark.usefixtures("bdlrun")
def test_parameters_have_their_names_and_the_likelihood_the_targets_unit():
    inputs = torch.linspace(-1, 1, 30)[:, None]
    targets, keys = (
        50 * inputs[:, 0] + 7,
        ["likelihood.noise_std=0.5", "dataset.standardize=targets"],
    )
    result = api.fit(nn.Linear(1, 1), inputs, targets, *HMC, *QUIET, *keys, test=(inputs, targets))
    tree, std = result.to_arviz(), float(targets.std(correction=0))
    weight, bias = (tree["posterior"][name].values.reshape(4, 45, 1) for name in ("weight", "bias"))
    means = 7 + std * (weight * inputs[:, 0].numpy() + bias)
    expected = stats.norm.logpdf(targets.numpy(), means, 0.5 * std)
    np.testing.assert_allclose(tree["log_likelihood"]["y"], expected, atol=1e-4)


def test_it_says_what_the_draws_are_not(bdlrun):
    np.savez("rows", x=np.arange(20.0)[:, None], y=np.arange(20.0) / 3)
    keys = ["dataset=arrays", "dataset.path=rows.npz", "model.hidden=[]", "posterior.max_bytes=800"]
    run = bdlrun(*keys, *QUIET, "method=vi", "method.budget=20")
    np.savez("rows", x=np.arange(20.0)[:, None], y=np.arange(20.0) / 4)
    said = bdlrun("export", run.folder, "--out", "run.nc").err
    assert all(words in said for words in ("not a Markov chain", "thinned", "data has changed"))
    assert "log_likelihood" not in xarray.open_datatree("run.nc")
    assert bdlrun("export", run.folder, "--out", "rows.npz").status == 2


def test_a_disk_that_fills_gives_a_message_and_leaves_nothing(bdlrun, tmp_path):
    np.savez("rows", x=np.arange(20.0)[:, None], y=np.arange(20.0) / 3)
    run = bdlrun("dataset=arrays", "dataset.path=rows.npz", "model.hidden=[]", *QUIET, *HMC)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        outcome = bdlrun("export", run.folder, "--out", "out/run.nc")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (outcome.status, list((tmp_path / "out").iterdir())) == (1, [])
    assert "Cannot write out/run.nc" in outcome.err
