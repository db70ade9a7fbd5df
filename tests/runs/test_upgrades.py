"""What a later release may change without orphaning a run."""

from unittest.mock import patch

import numpy as np
import pytest

from bdlrun.experiment import run
from bdlrun.problem import Problem
from bdlrun.runs.identity import settings_identity
from bdlrun.runs.result import Result
from bdlrun.settings.conf_folder import method_class
from tests.runs.tiny import GIBBS, METHODS, PROBLEM, changed, config_of, run_in


@pytest.fixture
def raise_version(monkeypatch):
    def of(kind):
        monkeypatch.setattr(method_class(kind), "version", method_class(kind).version + 1)

    return of


@pytest.mark.parametrize("raised", ["gibbs", "hmc"])
def test_a_stopped_run_resumes_in_its_folder_after_a_new_version(
    bdlrun, tmp_path, after_step, raise_version, raised
):
    hmc = {"iterations": 8, "warmup": 4, "leapfrog_steps": 2}
    config = changed(config_of(*METHODS["gibbs"]), data_dir=str(tmp_path), checkpoint_seconds=0)
    config = changed(config, reference="hmc", reference_hmc=hmc, output_dir=str(tmp_path / "runs"))
    unbroken = run_in(tmp_path / "unbroken", config)

    def stop():
        raise KeyboardInterrupt

    after_step(5, stop)
    with pytest.raises(KeyboardInterrupt):
        run(config)
    (folder,) = (tmp_path / "runs").iterdir()
    raise_version(raised)
    resumed = Result.load(bdlrun("resume", folder).folder)
    assert resumed.folder == folder
    np.testing.assert_equal(resumed.predictions(), unbroken.predictions())
    assert ("earlier_version" in dict(resumed.remarks("warning"))) == (raised == "gibbs")
    assert ("new_reference" in dict(resumed.remarks("note"))) == (raised == "hmc")
    assert len(list((tmp_path / "references").iterdir())) == 1 + (raised == "hmc")
    assert resumed.metrics["total_variation"] == unbroken.metrics["total_variation"]
    assert run(config).folder != folder


def test_a_finished_run_opens_by_name_after_a_new_version(bdlrun, raise_version):
    old = run_in("old", config_of(*GIBBS))
    raise_version("gibbs")
    assert bdlrun("resume", "old").metrics == old.metrics
    new = bdlrun(*PROBLEM, *GIBBS, "seed=1")
    assert "from version" not in new.out
    for command in (
        ["continue_from=old", "method.sweeps=120"],
        ["pool", "old", new.folder, "--out", "p"],
    ):
        assert "earlier_version" in dict(Result.load(bdlrun(*command).folder).remarks("warning"))


def test_a_setting_counts_at_its_default_too():
    """So that a changed default makes a new run."""
    config = config_of("method=mclmc")
    identity = settings_identity(config)
    assert {f"method.{key}" for key in ("budget", "chains", "arrival")} <= identity.keys()
    assert identity["prior.scaling"] == "none"
    assert settings_identity(changed(config, threads=2, output_dir="elsewhere")) == identity


@pytest.mark.parametrize(
    "keys", [["method=hmc", "method.iterations=24"], ["method=auto", "method.budget=1000"]]
)
def test_a_run_that_watched_every_third_row_resumes(bdlrun, tmp_path, after_step, keys):
    """Before format 5, HMC's tuning and `auto` watched a stride of the rows, which gave fewer."""

    def strided(problem, most):
        stride = -(-problem.rows // most)
        return problem.inputs[::stride], problem.targets[::stride]

    def stop():
        raise KeyboardInterrupt

    config = config_of(*keys, "dataset.train_size=150")
    after_step(4, stop)
    with patch.object(Problem, "some_rows", strided), pytest.raises(KeyboardInterrupt):
        run_in(tmp_path / "old", changed(config, checkpoint_seconds=0))
    assert bdlrun("resume", tmp_path / "old").metrics["draws"] > 0
