import errno
import json
import os
import signal
from functools import partial

import pytest

from bdlrun.errors import StoppedError, StorageError, UsageError
from bdlrun.runs.checkpoints import Checkpoints
from bdlrun.runs.signals import handling
from tests.runs.tiny import assert_same_result, run_in


def saved_sweeps(folder):
    return Checkpoints(folder).load()["progress"]["work"]


def status(folder):
    return json.loads((folder / "run.json").read_text())["status"]


@pytest.fixture(autouse=True)
def usual_ctrl_c():
    """A shell ignores SIGINT for what it starts in the background."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def stopped(tmp_path, gibbs, after_step):
    """A run with checkpoints after sweeps 40 and 60."""
    after_step(3, partial(signal.raise_signal, signal.SIGTERM))
    with pytest.raises(StoppedError):
        run_in(tmp_path, gibbs, checkpoint_seconds=0)
    return sorted((tmp_path / "checkpoint").glob("*.safetensors"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2])
def test_a_signal_saves_and_stops(number, tmp_path, gibbs, unbroken, after_step):
    after_step(2, partial(signal.raise_signal, number))
    with pytest.raises(KeyboardInterrupt if number == signal.SIGINT else StoppedError):
        run_in(tmp_path, gibbs)
    assert (saved_sweeps(tmp_path), status(tmp_path)) == (40, "interrupted")

    steps = after_step()
    assert_same_result(run_in(tmp_path, gibbs), unbroken)
    assert sum(step.work for step in steps) == 60


def test_a_second_ctrl_c_stops_at_once(tmp_path, gibbs, after_step):
    after_step(2, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    with pytest.raises(KeyboardInterrupt):
        run_in(tmp_path, gibbs)
    assert Checkpoints(tmp_path).load() is None


def test_a_launchers_handler_runs_after_the_checkpoint(tmp_path, gibbs, unbroken, after_step):
    seen = []
    after_step(2, partial(signal.raise_signal, signal.SIGUSR2))
    with handling([signal.SIGUSR2], lambda *_: seen.append(saved_sweeps(tmp_path))):
        assert_same_result(run_in(tmp_path, gibbs), unbroken)
        signal.raise_signal(signal.SIGUSR2)
    assert seen == [40, 100]


@pytest.mark.parametrize("suffix", [".safetensors", ".json"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(
    suffix, stopped, tmp_path, gibbs, unbroken, caplog
):
    path = stopped[-1].with_suffix(suffix)
    path.write_bytes(path.read_bytes()[:-3] + b"bad")
    assert_same_result(run_in(tmp_path, gibbs), unbroken)
    assert "is damaged" in caplog.text
    assert "Resuming at sweep 40" in caplog.text


def test_a_run_with_no_sound_checkpoint_is_not_silently_begun_again(stopped, tmp_path, gibbs):
    for path in stopped:
        path.write_bytes(b"")
    with pytest.raises(UsageError, match=r"Every checkpoint.*restart=true"):
        run_in(tmp_path, gibbs)


def test_a_full_disk_leaves_the_last_good_state(tmp_path, gibbs, unbroken, after_step, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        after_step(3, lambda: patch.setattr(os, "fsync", full))
        with pytest.raises(StorageError, match=r"No space left.*Free some space"):
            run_in(tmp_path, gibbs, checkpoint_seconds=0)
    assert saved_sweeps(tmp_path) == 40
    assert not list(tmp_path.rglob("*.partial"))
    assert_same_result(run_in(tmp_path, gibbs), unbroken)


def test_a_failure_is_recorded_with_its_traceback(tmp_path, gibbs, after_step):
    after_step(1, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run_in(tmp_path, gibbs)
    assert status(tmp_path) == "failed"
    assert "Traceback" in (tmp_path / "run.log").read_text()


def test_resuming_with_other_threads_warns(stopped, tmp_path, gibbs, caplog):
    run_in(tmp_path, gibbs, threads=2)
    assert "will not have the very bits" in caplog.text
