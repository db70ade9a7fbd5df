"""How `scripts/gpu-study` divides its work among calls, and which precision it lets pass."""

import importlib.util
import json
import sys
from pathlib import Path

import pytest

from bdlrun.cli.composition import compose_config

spec = importlib.util.spec_from_file_location(
    "gpu_study", Path(__file__).parents[2] / "scripts" / "gpu_study.py"
)
gpu_study = sys.modules["gpu_study"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(gpu_study)

# Like a run, this saves its state when it is asked to stop, and finishes when it is called again.
STOPS_ONCE = """
import pathlib, signal, sys, time
saved = pathlib.Path(sys.argv[1])
if not saved.exists():
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(saved.write_text("state") and 143))
    time.sleep(60)
"""


def step(name, *arguments, least_seconds=0):
    return gpu_study.Step(name, lambda: ["-c", *arguments], lambda: {"of": name}, least_seconds)


def finished(folder):
    return sorted(file.stem for file in folder.glob("*.json"))


def test_a_stopped_step_goes_on_in_the_next_call_and_a_finished_one_is_not_repeated(tmp_path):
    steps = [step("first", "print('ran')"), step("long", STOPS_ONCE, str(tmp_path / "saved"))]
    assert gpu_study.take_steps(steps, tmp_path, gpu_study.SECONDS_TO_SAVE + 3) == 3
    assert (finished(tmp_path), (tmp_path / "saved").read_text()) == (["first"], "state")
    assert gpu_study.take_steps(steps, tmp_path, 100) == 0
    assert finished(tmp_path) == ["first", "long"]
    assert (tmp_path / "first.log").read_text() == "ran\n"


def test_a_failed_step_leaves_no_result_and_does_not_hold_up_the_others(tmp_path):
    steps = [step("broken", "raise SystemExit('the cause')"), step("next", "pass")]
    assert gpu_study.take_steps(steps, tmp_path, 100) == 1
    assert finished(tmp_path) == ["next"]
    assert "the cause" in (tmp_path / "broken.log").read_text()


@pytest.mark.parametrize(
    ("shift", "used", "expected"),
    [(0.01, "bfloat16", "bfloat16"), (0.1, "bfloat16", "tf32"), (0, "float32", "tf32")],
)
def test_the_fastest_precision_within_the_noise_of_seeds_is_taken(tmp_path, shift, used, expected):
    exact = [1.00, 1.02, 0.98, 1.04]
    trials = {
        "float32": ("float32", 1, exact),
        "tf32": ("tf32", 2, exact),
        "bfloat16": (used, 3, [nll + shift for nll in exact]),
    }
    study = gpu_study.Study(tmp_path, tmp_path, tmp_path, is_rehearsal=False)
    assert study.best_precision("cifar10") == "float32"
    for name, values in trials.items():
        trial = dict(zip(("precision", "rows_a_second", "held_out_nll"), values, strict=True))
        (tmp_path / f"cifar10-trial-{name}.json").write_text(json.dumps(trial))
    assert study.best_precision("cifar10") == expected


@pytest.mark.parametrize("name", gpu_study.RUNS)
def test_each_run_at_its_full_size_is_a_valid_command(tmp_path, name):
    study = gpu_study.Study(tmp_path, tmp_path, tmp_path, is_rehearsal=False)
    (run,) = (step for step in study.steps() if step.name == name)
    config = compose_config(run.arguments()[2:])
    assert (config.device, config.method.budget >= 1000) == ("cuda", True)
