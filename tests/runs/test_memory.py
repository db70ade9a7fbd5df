"""What is too large for memory goes to disk, and what cannot fit at all is refused."""

import numpy as np
import pytest

from bdlrun.core import large_arrays
from bdlrun.errors import UsageError
from bdlrun.runs.result import Result
from tests.runs.tiny import METHODS, changed, config_of, regression_overrides, run_in


def all_results(bdlrun, after_step, folder):
    """Of a run that is stopped and resumed, continued, and pooled, all against a reference."""
    folder.mkdir()
    config = config_of(*regression_overrides(folder), *METHODS["hmc"], "dataset.validation=0.2")
    reference = run_in(folder / "reference", config, seed=9)
    config = changed(config, reference=str(reference.folder), checkpoint_seconds=0)

    def stop():
        raise KeyboardInterrupt

    after_step(30, stop)
    with pytest.raises(KeyboardInterrupt):
        run_in(folder / "first", config)
    first = run_in(folder / "first", config, report={"enabled": True})
    longer = run_in(
        folder / "longer", config, continue_from=str(first.folder), method={"iterations": 40}
    )
    other = run_in(folder / "other", config, seed=1)
    return (
        first,
        longer,
        Result.load(bdlrun("pool", longer.folder, other.folder, "--out", folder / "pool").folder),
    )


def test_results_are_the_same_from_disk_and_in_blocks(bdlrun, after_step, tmp_path, monkeypatch):
    in_memory = all_results(bdlrun, after_step, tmp_path / "memory")
    monkeypatch.setattr(large_arrays, "LARGE_BYTES", 1000)
    monkeypatch.setattr(large_arrays, "ROWS_AT_ONCE", 4)
    for ours, theirs in zip(
        all_results(bdlrun, after_step, tmp_path / "disk"), in_memory, strict=True
    ):
        np.testing.assert_equal(ours.predictions(), theirs.predictions())
        # These two need all the reference's samples in memory.
        del theirs.metrics["reference_crps"], theirs.metrics["reference_coverage"]
        assert ours.metrics | {"seconds": 0} == pytest.approx(theirs.metrics | {"seconds": 0})
        assert isinstance(ours.stored_predictions()["samples"], large_arrays.OnDisk)
        assert (ours.folder / "checkpoint/components-test.float32").exists()
        assert not list(ours.folder.glob("*.partial"))
    (tmp_path / "disk/first/checkpoint/components-test.float32").write_bytes(b"")
    with pytest.raises(UsageError, match="cut short"):
        run_in(
            tmp_path / "again",
            in_memory[0].config,
            continue_from=str(tmp_path / "disk/first"),
            method={"iterations": 40},
        )


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ("model.hidden=[1000000,1000000]", "model.hidden"),
        ("method=hmc method.chains=1000000000", "method.chains"),
        ("method=gibbs method.chains=1000000000", "method.chains"),
        ("method.budget=10000000000 method.chains=1", "method.budget"),
    ],
)
def test_what_cannot_fit_is_refused_before_any_work(bdlrun, tmp_path, keys, named):
    outcome = bdlrun(*keys.split())
    assert (outcome.status, f"GB. Lower {named}." in outcome.err) == (2, True), outcome.err
    assert not list(tmp_path.iterdir())
