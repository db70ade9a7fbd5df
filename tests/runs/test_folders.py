import json
import shutil

import numpy as np
import pytest
from filelock import FileLock

from bdlrun.cli.main import main
from bdlrun.errors import UsageError
from bdlrun.experiment import run
from bdlrun.runs.result import Result
from bdlrun.runs.store import StoreState
from bdlrun.settings.conf_folder import method_class
from tests.runs.tiny import (
    GIBBS,
    PROBLEM,
    changed,
    config_of,
    regression_overrides,
    run_in,
    stored_draws,
)


@pytest.fixture
def finished(unbroken, tmp_path):
    return shutil.copytree(unbroken.folder, tmp_path / "run")


def test_the_folder_follows_the_settings_that_change_the_result(tmp_path, gibbs, after_step):
    config = changed(gibbs, output_dir=str(tmp_path))
    first = run(config)
    steps = after_step()
    alike = [{"threads": 2}, {"checkpoint_seconds": 5}, {"prior": {"variance": 10}}]
    assert {run(changed(config, **change)).folder for change in alike} == {first.folder}
    assert steps == []

    others = [
        {"seed": 1},
        {"prior": {"variance": 2}},
        {"method": {"thin": 2}},
        {"dataset": {"seed": 1}},
    ]
    assert len({first.folder, *(run(changed(config, **change)).folder for change in others)}) == 5


def test_a_new_version_of_a_method_gets_new_runs_and_references(tmp_path, gibbs, monkeypatch):
    hmc = {"iterations": 8, "warmup": 4, "leapfrog_steps": 2}
    places = {"output_dir": str(tmp_path / "runs"), "data_dir": str(tmp_path)}
    config = changed(gibbs, reference="hmc", reference_hmc=hmc, **places)
    counts = []
    for kind in ("sae", "gibbs", "hmc"):
        monkeypatch.setattr(method_class(kind), "version", method_class(kind).version + 1)
        run(config)
        counts.append([len(list((tmp_path / name).iterdir())) for name in ("runs", "references")])
    assert counts == [[1, 1], [2, 1], [3, 2]]


def test_own_data_counts_by_its_content(tmp_path):
    config = config_of(*regression_overrides(tmp_path), *GIBBS, f"output_dir={tmp_path}")
    first = run(config)
    moved = (tmp_path / "data.npz").rename(tmp_path / "moved.npz")
    config = changed(config, dataset={"path": str(moved)})
    assert run(config).folder == first.folder
    arrays = dict(np.load(moved))
    arrays["y"][0] += 1
    np.savez(moved, **arrays)
    assert run(config).folder != first.folder


def test_other_settings_are_refused_with_the_difference(finished, gibbs, unbroken):
    with pytest.raises(UsageError, match=r"seed: 0 there, 3 here\n.*restart=true"):
        run_in(finished, gibbs, seed=3)
    assert Result.load(finished).metrics == unbroken.metrics


def test_a_refusal_is_one_message_and_status_2(finished, capsys):
    assert main([*PROBLEM, *GIBBS, f"run_dir={finished}", "seed=3"]) == 2
    assert capsys.readouterr().err.startswith(f"bdlrun: {finished} holds a run")


def test_restart_removes_the_run_but_not_the_users_files(finished):
    (finished / "mine.txt").write_text("keep")
    result = run_in(finished, config_of("method=map", "method.epochs=2"), restart=True)
    assert result.metrics["draws"] == result.metrics["stored_draws"] == 1
    assert not (finished / "acceptance.csv").exists()
    assert (finished / "mine.txt").read_text() == "keep"


@pytest.mark.parametrize("record", [None, {"tool": "another"}, {"format_version": 99}])
def test_restart_never_empties_a_folder_that_is_not_ours(record, tmp_path, gibbs):
    (tmp_path / "config.yaml").write_text("mine")
    if record:
        (tmp_path / "run.json").write_text(json.dumps(record))
    with pytest.raises(UsageError, match=r"holds no run|not written by bdlrun|Upgrade"):
        run_in(tmp_path, gibbs, restart=True)
    assert (tmp_path / "config.yaml").read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "content"),
    [("run.json", "{"), ("run.json", '{"format_version": 1}'), ("metrics.json", "[]")],
)
def test_a_damaged_file_is_explained_and_a_restart_mends_it(
    name, content, finished, gibbs, unbroken
):
    (finished / name).write_text(content)
    with pytest.raises(UsageError, match=rf"Cannot read .*{name}.*restart=true"):
        run_in(finished, gibbs)
    assert run_in(finished, gibbs, restart=True).metrics["nll"] == unbroken.metrics["nll"]


def test_a_live_folder_is_refused_even_to_a_restart(finished, gibbs):
    with FileLock(finished / ".lock"), pytest.raises(UsageError, match="Another process"):
        run_in(finished, gibbs, restart=True)
    assert (finished / "metrics.json").exists()


def test_a_job_that_slurm_requeued_is_not_restarted(finished, monkeypatch, after_step):
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    steps = after_step()
    assert main([*PROBLEM, *GIBBS, f"run_dir={finished}", "restart=true"]) == 0
    assert steps == []


def test_a_cap_thins_the_store_evenly_and_leaves_the_metrics(tmp_path, gibbs, unbroken):
    result = run_in(
        tmp_path, gibbs, posterior={"max_bytes": 4 * unbroken.record["parameters"] * 21}
    )
    everything = stored_draws(unbroken)
    assert stored_draws(result) == {
        (chain, index): everything[chain, index] for chain in (0, 1) for index in range(7, 80, 8)
    }
    assert result.metrics["nll"] == unbroken.metrics["nll"]
    assert any("20 of them are stored" in note for note in result.record["notes"])


def test_the_store_never_exceeds_its_cap_and_is_empty_only_without_room():
    for room in range(25):
        for chains, draws, earlier in np.ndindex(4, 20, 4):
            if earlier <= draws:
                state = StoreState.fitting(4 * room, 1, chains + 1, draws + 1, earlier + 1)
                assert min(room, 1) <= state.chains * ((draws + 1) // state.stride) <= room
