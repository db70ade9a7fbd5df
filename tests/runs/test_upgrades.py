"""What a later release may change without orphaning a run."""

from dataclasses import dataclass, field, replace

import pytest

from bdlrun.experiment import run
from bdlrun.runs.formats import settings_identity
from bdlrun.runs.result import Result
from bdlrun.settings import AdamSettings, Config, PriorSettings, SaeSettings, method_class
from tests.runs.tiny import GIBBS, METHODS, PROBLEM, assert_same_result, changed, config_of, run_in


@dataclass(kw_only=True)
class LaterSae(SaeSettings):
    momentum: float = 0.5
    last_optimizer: AdamSettings = field(default_factory=lambda: AdamSettings(lr=0.3))


@dataclass(kw_only=True)
class LaterPrior(PriorSettings):
    family: str = "gaussian"


@dataclass(kw_only=True)
class OtherPrior(LaterPrior):
    family: str = "laplace"


@pytest.mark.parametrize(
    ("later", "added"),
    [
        ({"method": LaterSae(), "prior": LaterPrior()}, {}),
        ({"method": LaterSae(momentum=0.0)}, {"method.momentum": 0}),
        ({"method": LaterSae(last_optimizer=AdamSettings())}, {"method.last_optimizer.lr": 0.01}),
        ({"prior": OtherPrior()}, {"prior.family": "laplace"}),
    ],
)
def test_a_new_setting_counts_only_off_its_default(later, added):
    assert settings_identity(replace(Config(), **later)) == settings_identity(Config()) | added


@pytest.fixture
def raise_version(monkeypatch):
    def of(kind):
        monkeypatch.setattr(method_class(kind), "version", method_class(kind).version + 1)

    return of


@pytest.mark.parametrize("raised", ["gibbs", "hmc"])
def test_a_stopped_run_resumes_in_its_folder_after_a_new_version(
    tmp_path, after_step, raise_version, raised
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
    resumed = run(config)
    assert resumed.folder == folder
    assert_same_result(resumed, unbroken)
    assert ("earlier_version" in dict(resumed.remarks("warning"))) == (raised == "gibbs")
    assert run(config).folder != folder


def test_a_finished_run_opens_by_name_after_a_new_version(bdlrun, raise_version, caplog):
    old = run_in("old", config_of(*GIBBS))
    raise_version("gibbs")
    assert run_in("old", old.config).metrics == old.metrics
    assert "from version 1 of method=gibbs" in caplog.text
    new = bdlrun(*PROBLEM, *GIBBS, "seed=1")
    assert "from version" not in new.out
    for command in (
        ["continue_from=old", "method.sweeps=120"],
        ["pool", "old", new.folder, "--out", "p"],
    ):
        assert "earlier_version" in dict(Result.load(bdlrun(*command).folder).remarks("warning"))
