import csv
import itertools
import re
import shlex
from pathlib import Path
from unittest.mock import Mock

import pytest

from bdlrun.cli.composition import compose_config
from bdlrun.data import load_dataset
from bdlrun.experiment.papers import costs
from bdlrun.experiment.papers.catalogue import EXHIBITS, commands_of, part_of
from bdlrun.experiment.papers.sheet import JobRuns, Sheet
from bdlrun.runs.result import Result
from tests.runs.records import write_run

XOR = ("paper", "gibbs_batches", "--scale", "smoke", "--rows", "one_hidden_layer", "--out", "out")
XOR_JOB, UCI_JOB = EXHIBITS["gibbs_batches"].jobs[1], EXHIBITS["sae_fidelity"].jobs[-1]
SHORT_REFERENCE = (
    "reference_checked.budget=8000",
    "evaluation.mixture_size=16",
    "report.enabled=false",
)
BRIEF = ("method.sweeps=30", "method.burn_in=0", "report.enabled=false")


def written(name):
    return list(csv.DictReader(Path(f"out/{name}.csv").read_text().splitlines()))


def tick_the_clock(monkeypatch, seconds):
    monkeypatch.setattr(costs, "time", Mock(perf_counter=itertools.count(0, seconds).__next__))


def test_the_list_names_every_exhibit_with_its_cost(bdlrun, monkeypatch):
    tick_the_clock(monkeypatch, 0.06)
    listing = bdlrun("paper", "dataset.train_size=4").out
    assert len(EXHIBITS) == 9
    assert all(name in listing for name in EXHIBITS)
    assert re.search(r"gibbs_accuracy +2 runs, [\d.]+ (minutes|hours)", listing)


@pytest.mark.parametrize(("job", "length"), [(XOR_JOB, "sweeps"), (UCI_JOB, "budget")])
def test_a_cost_is_the_measured_pace_times_the_length(monkeypatch, job, length):
    def seconds(tick, count):
        tick_the_clock(monkeypatch, tick)
        overrides = [f"method.{length}={count}", "method.chains=1"]
        return costs.Costs().seconds(compose_config(commands_of(job, False, 1, overrides)[0]))

    usual = seconds(0.06, 20_000)
    assert usual > 0
    assert seconds(0.09, 20_000) == pytest.approx(1.5 * usual)
    assert seconds(0.06, 40_000) == pytest.approx(2 * usual)


def test_the_stand_in_for_a_dataset_has_its_shape():
    config = compose_config(["dataset=noisy_xor"])
    real, shape = load_dataset(config.dataset, Path()), costs.SHAPES["noisy_xor"]
    stand_in = shape.random("noisy_xor", shape.rows)
    assert stand_in.train.inputs.shape == real.train.inputs.shape
    assert stand_in.class_names == real.class_names


@pytest.mark.parametrize("name", [name for name, exhibit in EXHIBITS.items() if exhibit.jobs])
def test_every_job_composes_at_both_scales(name):
    for job in EXHIBITS[name].jobs:
        full, smoke = (compose_config(commands_of(job, scale, 1, [])[0]) for scale in (False, True))
        length = "sweeps" if full.method.kind == "gibbs" else "budget"
        assert 100 * getattr(smoke.method, length) < getattr(full.method, length)


def test_commands_are_the_missing_runs_and_then_it_only_collects(bdlrun):
    commands = bdlrun(*XOR, *BRIEF, "--commands").out.splitlines()
    assert len(commands) == 4
    runs = [bdlrun(*shlex.split(commands[0])[1:]).folder]
    assert bdlrun(*XOR, *BRIEF, "--commands").out.splitlines() == commands[1:]
    partial = bdlrun(*XOR, *BRIEF, "--collect").out
    assert "(1 of 2 seeds) [s]" in partial
    assert "not run" in partial

    runs += [bdlrun(*shlex.split(command)[1:]).folder for command in commands[1:]]
    outcome = bdlrun(*XOR, *BRIEF)
    assert (outcome.status, outcome.err) == (0, "")
    first, second = (100 * Result.load(run).metrics["accuracy"] for run in runs[:2])
    exact = written("gibbs_batches")[0]
    assert float(exact["ours"]) == pytest.approx((first + second) / 2)
    assert float(exact["standard_error"]) == pytest.approx(abs(first - second) / 2)
    assert "method.sweeps=30" in exact["note"]
    assert r"\toprule" in Path("out/gibbs_batches.tex").read_text()


def test_ours_stands_beside_the_published_value(bdlrun):
    assert bdlrun("paper", "sae_members", "--columns", "sae_per_chain", "--out", "out").status == 0
    found = [
        [float(row[k]) for k in ("ours", "published", "difference")]
        for row in written("sae_members")
    ]
    assert found == [[51, 50, 1], [76, 75, 1], [117, 117, 0], [451, 450, 1]]
    assert "| published | 450 |" in Path("out/sae_members.md").read_text()


def test_a_longer_step_spans_more_and_each_gets_a_figure(bdlrun):
    bdlrun("paper", "sae_anchors", "--out", "out")
    spans = [float(row["ours"]) for row in written("sae_anchors")]
    assert spans == sorted(spans)
    assert len(list(Path("out").glob("*.svg"))) == 4


def test_gibbs_cells_are_read_from_their_runs(bdlrun, real_data):
    real = (f"data_dir={real_data('MNIST')}", "--scale", "smoke", "--out", "out", *BRIEF)
    real += ("evaluation.chain_lengths=[5,10,20,30]",)
    bdlrun("paper", "gibbs_accuracy", "--rows", "mnist", *real)
    cells = written("gibbs_accuracy")
    expected = [
        100 * float(row["accuracy"]) for row in Result.load(cells[0]["runs"]).table("chain_length")
    ]
    assert [float(cell["ours"]) for cell in cells] == expected
    assert bdlrun("paper", "gibbs_uncertainty", "--rows", "mnist", *real).err == ""  # the same run
    assert "not the paper" in Path("out/gibbs_uncertainty-mnist-unsure.svg").read_text()
    unscored = ("method.thin=10", "evaluation.chain_lengths=[]")
    outcome = bdlrun("paper", "gibbs_acceptance", "--rows", "600_keep_rejected", *real, *unscored)
    assert "[x] not a valid sampler" in outcome.out
    assert "likelihood unscaled" in outcome.out
    assert "No reference" not in outcome.out


def test_other_data_our_own_hmc_and_missing_data_are_marked(bdlrun, real_data):
    smoke = ("paper", "sae_fidelity", "--scale", "smoke", "--columns", "ae_1000", "--out", "out")
    assert bdlrun(*smoke, "--rows", "imdb").status == 0
    assert {row["note"] for row in written("sae_fidelity")} == {"not run"}
    for name in ("uci", "dermamnist", "hmc"):
        Path("data").mkdir(exist_ok=True)
        Path("data", name).symlink_to(real_data(name) / name)
    bdlrun(*smoke, "--rows", "dermamnist,uci", "--seeds", "1", *SHORT_REFERENCE)
    agreement, _, distance = written("sae_fidelity")
    upstream = Result.load(agreement["runs"]).record["data_files"][0]["upstream"]
    assert ("not upstream's" in agreement["note"]) != upstream
    assert "our own HMC" in distance["note"]
    assert "uci: The reference has an error of" in Path("out/sae_fidelity.md").read_text()
    assert float(distance["ours"]) == -Result.load(distance["runs"]).metrics["w1_by_samples"]


def uci_sheet(folder, metrics_of):
    """Two seeds of each ensemble, of which SAE's have a warning."""
    exhibit = part_of(EXHIBITS["sae_fidelity"], ["uci"], ["ae_1000", "sae_1000"])
    runs = {}
    for job, method in zip(exhibit.jobs, ("ae", "sae"), strict=True):
        made = []
        for seed in (0, 1):
            warnings = [f"A chain's anchors span 0.{seed}."] if method == "sae" else []
            metrics = metrics_of[method] | {"reference_error": 0.02}
            place = folder / f"{method}{seed}"
            made.append(write_run(place, metrics, method, seed, warnings=warnings, data_files=[]))
        runs[job] = JobRuns(made, 2)
    return Sheet(exhibit, runs, smoke=False, overrides=[])


def test_the_runs_warnings_stand_under_the_table_once_and_name_their_cells(tmp_path):
    sheet = uci_sheet(tmp_path, {"ae": {"w1": 0.3}, "sae": {"w1": 0.2}})
    for path in sheet.write(tmp_path, "table")[1:]:
        text = path.read_text()
        assert text.count("A chain's anchors span") == 1
        assert re.search(r"\n(- )?Warning: uci \(sae\\?_1000\): in 2 of 2 runs, such as: A", text)
        assert text.count("uci: The reference has") == 1  # both columns share it


def test_w1_is_between_samples_and_is_a_bound_where_it_is_not_resolved(tmp_path):
    metrics = {
        "ae": {"w1": 0.01, "w1_by_samples": 0.05},
        "sae": {"w1": 0.01, "w1_by_samples": 0.03},
    }
    ours = uci_sheet(tmp_path, metrics).table().rows[0]
    assert [cell.text for cell in ours[2:]] == ["-0.050 ± 0.000 [h]", "> -0.050 [h]"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nope", "gibbs_accuracy"),
        ("sae_fidelity --rows mnist", "Choose from cifar10"),
        ("sae_fidelity method.step_std=1", "For method=ae"),
        ("gibbs_batches seed=1", "--seeds"),
        ("gibbs_accuracy dataset=fmnist", "--rows"),
    ],
)
def test_mistakes_show_before_any_run(bdlrun, arguments, message):
    outcome = bdlrun("paper", *arguments.split())
    assert (outcome.status, message in outcome.err) == (2, True)
    assert not Path("outputs").exists()
