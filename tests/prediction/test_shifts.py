"""Other labelled rows score alike as a shift, afterwards, and as a run's own test rows."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

QUICK = ["method=mclmc", "method.budget=60", "method.chains=2", "model=mlp", "model.hidden=[4]"]
QUICK += ["prior.variance=1", "method.arrival=none", "reference=none", "report.enabled=false"]
SCORES = {"accuracy", "nll", "ece", "brier", "entropy", "rmse", "crps", "coverage", "variance"}


def rows(seed):
    rng = np.random.default_rng(seed)
    inputs = rng.normal(seed, 1 + seed, (40, 2))
    return inputs, 10 * inputs[:, 0] + rng.normal(size=40), rng.choice(["red", "green", "blue"], 40)


def arrays(name, seed, target):
    inputs, values, words = rows(seed)
    targets = {"values": values, "words": words, "codes": 1 + (values > 10 * seed)}
    np.savez(name, x=inputs, y=(targets | {"pair": np.c_[values, -(values**2)]})[target])
    return f"{name}.npz", ["dataset=arrays"]


def table(name, seed, target):
    inputs, values, words = rows(seed)
    inputs[3, 1] = np.nan
    frame = pd.DataFrame({"a": inputs[:, 0], "b": inputs[:, 1], "colour": words})
    frame["price"] = [f"${abs(value):.2f}" for value in values]
    frame["big"], frame["odd"] = np.where(values > 10 * seed, "yes", "no"), 1 + np.arange(40) % 2
    if seed:  # other columns first, another spelling, and a row without its target
        frame = frame.iloc[:, ::-1].assign(colour=frame.colour.str.upper())
        frame.loc[5, target.strip("[]").split(",")[0]] = None
    frame.to_csv(f"{name}.csv", index=False)
    return f"{name}.csv", ["dataset=table", f"dataset.target={target}"]


def bare_table(name, seed, target):
    np.savetxt(f"{name}.txt", np.c_[rows(seed)[:2]])
    return f"{name}.txt", ["dataset=table", f"dataset.target={target}"]


def pictures(name, seed, _):
    for number, pixels in enumerate(np.random.default_rng(seed).integers(256, size=(12, 9, 11))):
        (folder := Path(name, ("cat", "dog", "eel")[seed // 2 + number % (3 - seed // 2)])).mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")
    return name, ["dataset=images", "dataset.size=6"]


@pytest.mark.parametrize(
    ("write", "target"),
    [
        *((arrays, target) for target in ("values", "words", "codes", "pair")),
        *((table, target) for target in ("price", "colour", "odd", "[big,odd]")),
        (bare_table, "3"),
        (pictures, None),
    ],
)
def test_the_three_ways_agree(bdlrun, write, target):
    (train, keys), test, shifted = (
        write(n, s, target) for s, n in enumerate(("train", "test", "far"))
    )
    keys = [*keys, *QUICK, f"dataset.path={train}"]
    own = bdlrun(*keys, f"dataset.test_path={shifted[0]}").metrics
    run = bdlrun(*keys, f"dataset.test_path={test[0]}", f"+shifts.far={shifted[0]}")
    assert run.status == 0, run.err
    assert bdlrun("score", run.folder, "--on", shifted[0], "--out", "later.json").status == 0
    later = json.loads(Path("later.json").read_text())
    assert SCORES & set(own) <= set(later)
    assert later == pytest.approx({name: own[name] for name in later}, rel=1e-4)
    assert {name: run.metrics[f"far_{name}"] for name in later} == pytest.approx(later, rel=1e-4)
    assert run.metrics["nll"] != pytest.approx(later["nll"])


def test_a_tables_unseen_class_is_refused_with_its_row(bdlrun):
    path, keys = table("train", 0, "odd")
    frame = pd.read_csv(path)
    frame.loc[4, "odd"] = 3
    frame.to_csv("far.csv", index=False)
    outcome = bdlrun(*keys, *QUICK, f"dataset.path={path}", "+shifts.far=far.csv")
    assert outcome.status == 2
    assert "'3' in row 6, a class that the training file lacks" in outcome.err


def test_a_shift_is_in_the_identity_the_report_and_a_pool_but_not_in_the_reference(bdlrun):
    for seed, name in enumerate(("train", "far")):
        arrays(name, seed, "words")
    keys = ["dataset=arrays", "dataset.path=train.npz", *QUICK[:-2], "reference_hmc.iterations=8"]
    plain, first = bdlrun(*keys, QUICK[-1]), bdlrun(*keys, "+shifts.far=far.npz")
    assert len(list(Path("data/references").iterdir())) == 1
    assert first.metrics["nll"] == plain.metrics["nll"]
    assert (first.folder / "figures" / "shifts.svg").exists()
    second = bdlrun(*keys, "+shifts.far=far.npz", "seed=1", QUICK[-1])
    assert "far_nll" in bdlrun("pool", first.folder, second.folder, "--out", "pool").metrics
    arrays("far", 2, "words")
    assert bdlrun(*keys, "+shifts.far=far.npz", QUICK[-1]).folder != first.folder
    assert "has changed" in bdlrun("pool", first.folder, second.folder, "--out", "other").err


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ({"x": np.zeros((2, 2)), "y": np.array(["red", "pink"])}, "far", "lacks: pink"),
        ({"x": np.zeros((2, 3)), "y": np.array(["red"] * 2)}, "far", "shape"),
        ({"x": np.zeros((2, 2)), "y": np.array(["red"] * 3)}, "far", "Give [2]"),
        ({"x": np.zeros((2, 2))}, "far", "must hold"),
        ({"x": np.zeros((2, 2)), "y": np.array(["red"] * 2)}, "val", "but not"),
    ],
)
def test_rows_that_do_not_fit_are_refused_before_any_work(bdlrun, content, name, message):
    arrays("train", 0, "words")
    np.savez("far", **content)
    outcome = bdlrun("dataset=arrays", "dataset.path=train.npz", *QUICK, f"+shifts.{name}=far.npz")
    assert (outcome.status, message in outcome.err, Path("outputs").exists()) == (2, True, False)
