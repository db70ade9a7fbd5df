import shutil
import signal
from functools import partial

import numpy as np
import pytest
import yaml

from bdlrun.cli.main import main
from bdlrun.errors import StoppedError, UsageError
from bdlrun.runs.result import Result
from bdlrun.settings.conf_folder import method_class
from tests.runs.tiny import (
    METHODS,
    assert_same_result,
    config_of,
    regression_overrides,
    run_in,
    stored_draws,
)


@pytest.mark.parametrize("case", [*sorted(set(METHODS) - {"map"}), "gibbs regression"])
def test_a_continued_run_has_the_draws_of_a_longer_one(case, tmp_path, after_step):
    method, _, task = case.partition(" ")
    extra = {"sae": ["method.step_std=0.5"]}.get(method, [])
    config = config_of(*(regression_overrides(tmp_path) if task else []), *METHODS[method], *extra)
    key = method_class(method).length_key
    longer = {key: 2 * getattr(config.method, key)}
    short = run_in(tmp_path / "short", config)
    all_steps = after_step()
    long = run_in(tmp_path / "long", config, method=longer)

    steps = after_step()
    continued = run_in(tmp_path / "more", config, method=longer, continue_from=str(short.folder))

    assert len(steps) < len(all_steps)
    # Members fall into other groups than in the longer run, which may change their last bits.
    ours, theirs = stored_draws(continued), stored_draws(long)
    assert ours.keys() == theirs.keys()
    np.testing.assert_allclose([ours[label] for label in theirs], list(theirs.values()), atol=1e-5)
    for name, values in long.predictions().items():
        np.testing.assert_allclose(continued.predictions()[name], values, rtol=1e-6, atol=1e-9)
    assert continued.metrics["passes"] == pytest.approx(long.metrics["passes"])
    assert continued.metrics["seconds"] > short.metrics["seconds"]
    assert Result.load(short.folder) == short


def test_a_continued_run_can_itself_be_resumed(tmp_path, gibbs, unbroken, after_step):
    more = {
        "method": {"sweeps": 200},
        "evaluation": {"chain_lengths": [50, 150]},
        "continue_from": str(unbroken.folder),
    }
    expected = run_in(tmp_path / "a", gibbs, **more)
    after_step(2, partial(signal.raise_signal, signal.SIGTERM))
    with pytest.raises(StoppedError):
        run_in(tmp_path / "b", gibbs, **more)
    resumed = run_in(tmp_path / "b", gibbs, **more)
    assert_same_result(resumed, expected)
    assert [row["chain_length"] for row in resumed.table("chain_length")] == ["50"]
    assert any("chain lengths [150]" in note for note in resumed.record["notes"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, "already has method.sweeps=100"),
        ({"seed": 1, "method": {"sweeps": 200}}, "seed: 0 there, 1 here"),
    ],
)
def test_only_the_length_may_change(change, message, tmp_path, gibbs, unbroken):
    with pytest.raises(UsageError, match=message):
        run_in(tmp_path, gibbs, continue_from=str(unbroken.folder), **change)


def test_a_restart_cannot_delete_the_run_that_is_continued(gibbs, unbroken):
    more = {"method": {"sweeps": 200}, "continue_from": str(unbroken.folder)}
    with pytest.raises(UsageError, match="folder of its own"):
        run_in(unbroken.folder, gibbs, restart=True, **more)


def test_the_command_line_inherits_the_earlier_settings(tmp_path, unbroken):
    arguments = [f"continue_from={unbroken.folder}", "method.sweeps=140", "report.enabled=false"]
    assert main([*arguments, f"run_dir={tmp_path}"]) == 0
    result = Result.load(tmp_path)
    assert result.metrics["draws"] == 2 * (140 - 20)
    assert result.record["continued_at"] == [100]


@pytest.mark.parametrize(
    ("group", "settings", "key"),
    [
        ("model", {"kind": "custom", "factory": "theirs.py:build"}, "model.factory"),
        ("method", {"kind": "custom", "module": "theirs.py"}, "method.module"),
        ("model", {"kind": "../theirs"}, "model"),
    ],
)
def test_a_stored_run_cannot_name_code(
    group, settings, key, tmp_path, unbroken, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "theirs.py").write_text("open('imported', 'w').close()")
    folder = shutil.copytree(unbroken.folder, tmp_path / "run")
    (folder / "config.yaml").write_text(yaml.safe_dump(unbroken.settings | {group: settings}))
    assert main(["continue_from=run"]) == 2
    assert f"{key}=... on the command line" in capsys.readouterr().err
    assert not (tmp_path / "imported").exists()
