"""SMC against a closed form and against quadrature."""

import numpy as np
import pytest

from bdlrun import experiment
from bdlrun.errors import UsageError
from bdlrun.methods.mcmc.particles import Populations
from tests.references.known_answers import linear, two_modes


def run(known, folder, *keys):
    config, setup = known.assembled("method=smc", "reference=none", f"run_dir={folder}", *keys)
    result = experiment.run(config, setup)
    return result, known.error_of(result.predictions()[setup.scorer.values_name], setup.scorer)


@pytest.mark.parametrize(("make", "limit"), [(linear, 0.035), (two_modes, 0.02)])
def test_the_evidence_and_the_predictions_are_the_known_ones(make, limit, tmp_path):
    known = make(0)
    # From four runs, the stated error would itself be off by half too often.
    result, error = run(known, tmp_path, "method.particles=256", "method.chains=8")
    stated = result.metrics["log_evidence_mcse"]
    assert abs(result.metrics["log_evidence"] - known.log_evidence) < 3 * stated < 0.3
    assert error < limit
    assert not result.record["warnings"]


def test_without_its_weights_it_misjudges_the_modes(tmp_path, monkeypatch):
    def forget(self, wanted, rng):
        self.log_weights = (0 * self.log_weights).log_softmax(1)

    monkeypatch.setattr(Populations, "_resample", forget)
    assert run(two_modes(0), tmp_path, "method.particles=256", "method.ess_share=0.3")[1] > 0.03


def test_a_tempered_sample_is_never_a_result_and_the_remedy_works(tmp_path):
    with pytest.raises(UsageError, match="not yet at 1") as refusal:
        run(linear(0), tmp_path / "short", "method.budget=70000")
    assert not (tmp_path / "short" / "metrics.json").exists()
    remedy = str(refusal.value).partition("Try ")[2].partition(",")[0]
    assert np.isfinite(run(linear(0), tmp_path / "long", remedy)[0].metrics["log_evidence"])


def test_few_ancestors_and_disagreeing_runs_are_warned_of(tmp_path):
    keys = ["method.particles=4", "method.ess_share=0.3", "method.leapfrog_steps=1"]
    result, _ = run(linear(0), tmp_path, *keys, "method.chains=8")
    assert {"few_ancestors", "runs_disagree"} <= set(dict(result.remarks("warning")))


def test_a_pool_has_the_evidence_of_all_its_runs(bdlrun):
    keys = ["dataset.train_size=12", "model.hidden=[]", "reference=none", "report.enabled=false"]
    keys += ["method=smc", "method.particles=8", "method.chains=1", "method.ess_share=0.5"]
    runs = [bdlrun(*keys, f"seed={seed}") for seed in (0, 1)]
    pool = bdlrun("pool", *(run.folder for run in runs), "--out", "pool")
    expected = np.logaddexp(*(run.metrics["log_evidence"] for run in runs)) - np.log(2)
    assert pool.metrics["log_evidence"] == pytest.approx(expected)
    judged = bdlrun(*keys, "seed=2", f"reference={pool.folder}").metrics
    assert min(judged["reference_floor_total_variation"], judged["total_variation_mcse"]) > 0
