import shutil

import numpy as np
import pytest

from bdlrun.cli.main import main
from bdlrun.core.network.flat import FlatNetwork
from bdlrun.data import load_dataset
from bdlrun.runs.files import read_csv
from bdlrun.runs.posterior import RunPosterior
from bdlrun.runs.result import Result
from bdlrun.settings import data_folder
from tests.runs.tiny import GIBBS, METHODS, config_of, regression_overrides, run_in, stored_draws


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    return run_in(tmp_path_factory.mktemp("judge"), config_of(*METHODS["hmc"]))


@pytest.fixture(scope="module")
def config(judge):
    return config_of(*GIBBS, "method.chains=1", f"reference={judge.folder}")


@pytest.fixture(scope="module")
def runs(config, tmp_path_factory):
    """80, 240 and 80 draws."""
    return [
        run_in(tmp_path_factory.mktemp("run"), config, seed=seed, method={"sweeps": sweeps})
        for seed, sweeps in enumerate([100, 260, 100])
    ]


def pool_status(members, out, *options):
    return main(["pool", *(str(run.folder) for run in members), "--out", str(out), *options])


def pooled(members, out, *options):
    assert pool_status(members, out, *options) == 0
    return Result.load(out)


def test_every_draw_weighs_the_same_in_the_metrics_and_in_the_store(runs, judge, config, tmp_path):
    pool = pooled(runs[:2], tmp_path)
    short, long = (run.predictions()["probs"] for run in runs[:2])
    expected, targets = (short + 3 * long) / 4, pool.predictions()["targets"]
    np.testing.assert_allclose(pool.predictions()["probs"], expected)
    assert pool.metrics["nll"] == pytest.approx(-np.log(expected[range(1200), targets]).mean())
    distance = np.abs(expected - judge.predictions()["probs"]).sum(1).mean() / 2
    assert pool.metrics["total_variation"] == pytest.approx(distance)
    assert pool.metrics["floor_total_variation"] == pytest.approx(np.abs(short - long).mean())
    assert pool.metrics["draws"] == 320
    assert pool.metrics["seconds"] == runs[0].metrics["seconds"] + runs[1].metrics["seconds"]
    assert pool.record["identity"]["pooled_from"] == sorted(run.record["id"] for run in runs[:2])
    inputs = load_dataset(config.dataset, data_folder()).test.inputs
    np.testing.assert_allclose(RunPosterior(tmp_path).predict(inputs).probs, expected, atol=1e-5)


@pytest.mark.parametrize(("room", "expected"), [(1000, [10, 30]), (20, [5, 15]), (0, [0, 0])])
def test_runs_that_were_thinned_differently_keep_their_weights(
    room, expected, runs, config, tmp_path
):
    draw_bytes = 4 * runs[0].record["parameters"]
    thinned = run_in(
        tmp_path / "thinned",
        config,
        seed=1,
        method={"sweeps": 260},
        posterior={"max_bytes": 30 * draw_bytes},
    )
    pool = pooled([runs[0], thinned], tmp_path / "pool", f"--max-bytes={room * draw_bytes}")
    stored = stored_draws(pool)
    indices = [sorted(index for chain, index in stored if chain == c) for c in (0, 1)]
    assert [len(in_chain) for in_chain in indices] == expected
    assert all(len(set(np.diff(in_chain))) <= 1 for in_chain in indices)
    originals = [stored_draws(run) for run in runs[:2]]
    assert all(theta == originals[c][0, index] for (c, index), theta in stored.items())


def test_a_pool_can_be_pooled_and_order_does_not_matter(runs, tmp_path):
    at_once = pooled(runs[::-1], tmp_path / "all")
    in_turn = pooled([runs[2], pooled(runs[:2], tmp_path / "two")], tmp_path / "three")
    assert in_turn.metrics == pytest.approx(at_once.metrics)
    assert in_turn.seeds == [0, 1, 2]
    assert pooled(runs, tmp_path / "all") == at_once


def test_regression_pools_without_the_model_and_checks_its_data(tmp_path, monkeypatch, capsys):
    config = config_of(*regression_overrides(tmp_path), *METHODS["ae"], "report.enabled=true")
    members = [
        run_in(tmp_path / str(seed), config, seed=seed, report={"enabled": False})
        for seed in (0, 1)
    ]
    settings = members[0].folder / "config.yaml"
    settings.write_text(settings.read_text().replace("enabled: false", "enabled: true"))
    monkeypatch.delattr(FlatNetwork, "__init__")
    moved = (tmp_path / "data.npz").rename(tmp_path / "moved.npz")

    pool = pooled(members, tmp_path / "pool", f"--path={moved}")
    means, stds = (np.array([run.predictions()[n] for run in members]) for n in ("mean", "std"))
    np.testing.assert_allclose(pool.predictions()["mean"], means.mean(0))
    np.testing.assert_allclose(pool.predictions()["std"] ** 2, (stds**2).mean(0) + means.var(0))
    assert (pool.folder / "report.html").exists()

    np.savez(tmp_path / "data.npz", x=np.load(moved)["x"], y=np.load(moved)["y"] + 1)
    assert pool_status(members, tmp_path / "other") == 2
    assert "The data is not what" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ({"prior": {"variance": 3}}, "prior.variance: 10 there, 3 here"),
        ({"method": {"batch_size": 10}}, "method.batch_size: null there, 10 here"),
        ({"method": {"keep_rejected": True}}, "method.keep_rejected"),
    ],
)
def test_another_problem_or_target_is_refused(change, difference, runs, config, tmp_path, capsys):
    other = run_in(tmp_path / "other", config, seed=9, **change)
    assert pool_status([runs[0], other], tmp_path / "pool") == 2
    assert difference in capsys.readouterr().err
    assert not (tmp_path / "pool").exists()


def test_draws_that_would_count_twice_are_refused(runs, config, tmp_path, capsys):
    first, longer = runs[0], {"sweeps": 120}
    duplicates = [
        first,
        Result.load(shutil.copytree(first.folder, tmp_path / "copy")),
        run_in(tmp_path / "longer", config, method=longer),
        run_in(tmp_path / "continued", config, method=longer, continue_from=str(first.folder)),
        pooled(runs[:2], tmp_path / "pool"),
    ]
    for duplicate in duplicates:
        assert pool_status([first, runs[2], duplicate], tmp_path / "out") == 2
        assert "both hold the draws of seed 0" in capsys.readouterr().err


def test_a_pool_replaces_nothing_unasked_and_never_a_member(runs, tmp_path, capsys):
    pooled(runs[:2], tmp_path)
    assert pool_status(runs, tmp_path) == 2
    assert "add --restart" in capsys.readouterr().err
    assert pooled(runs, tmp_path, "--restart").seeds == [0, 1, 2]
    assert pool_status(runs, runs[1].folder, "--restart") == 2
    assert Result.load(runs[1].folder) == runs[1]


def test_a_pool_of_an_invalid_sampler_stays_labelled(config, tmp_path, capsys):
    invalid = {"keep_rejected": True}
    members = [run_in(tmp_path / str(seed), config, seed=seed, method=invalid) for seed in (0, 1)]
    assert pooled(members, tmp_path / "pool").metrics["valid_sampler"] == 0
    assert "not a valid sampler" in capsys.readouterr().out


def test_the_table_counts_neither_a_pool_nor_a_continuation_as_a_seed(runs, config, tmp_path):
    pooled([runs[0], runs[2]], tmp_path / "pool")
    for name, earlier in (("continued", str(runs[0].folder)), ("longer", None)):
        run_in(tmp_path / name, config, method={"sweeps": 260}, continue_from=earlier)
    folders = [str(run.folder) for run in runs]
    assert main(["table", *folders, str(tmp_path), "--out", str(tmp_path / "table")]) == 0
    rows = read_csv(tmp_path / "table" / "table.csv")
    columns = ("method.sweeps", "seeds", "pool of seeds", "continued at")
    assert sorted(tuple(row[column] for column in columns) for row in rows) == [
        ("100", "1", "[0,2]", ""),
        ("100", "2", "", ""),
        ("260", "1", "", "[100]"),
        ("260", "2", "", ""),
    ]
