"""Runs on a user's Datasets and loaders, with row weights, and without test rows."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics as sklearn_metrics
from torch import nn
from torch.utils import data

import bdlrun as library
from bdlrun.core import streams
from bdlrun.errors import UsageError
from bdlrun.runs.result import Result
from tests.library.linear import ROWS, TwoInputs, X, Y
from tests.library.test_loaders import NAMED, Bag, Rows, jittered, padded, sentences
from tests.runs.tiny import assert_same_result
from tests.steps import after_each_step

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork.*:DeprecationWarning")
SGHMC = ["method=sghmc", "method.budget=24", "method.search_lr=false", "method.map_epochs=2"]
SGHMC += ["method.chains=1", "method.batch_size=32"]
QUIET = ["reference=none", "report.enabled=false", "threads=1"]
LINEAR = [*SGHMC, *QUIET, "likelihood.noise_std=0.5"]
FACTORY = """
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

def pictures(shift=0.0):
    labels = torch.arange(80) % 2
    rows = TensorDataset(torch.rand(80, 1, 6, 6) + labels[:, None, None, None] + shift, labels)
    train, test = random_split(rows, [60, 20])
    return DataLoader(train, 16, shuffle=True), test

def named():
    return [{"left": torch.randn(2), "right": i % 3, "labels": i % 3 / 2 + 0.1} for i in range(60)]

class Both(nn.Module):
    def __init__(self, input_shape, outputs):
        super().__init__()
        self.left, self.right = nn.Linear(*input_shape["left"], outputs), nn.Embedding(3, outputs)

    def forward(self, left, right):
        return self.left(left) + self.right(right)
"""


def test_a_fit_through_a_loader_is_the_fit_of_its_arrays(bdlrun):
    module, loader = nn.Linear(2, 1), data.DataLoader(data.TensorDataset(X, Y), 7, True)
    expected = library.fit(module, X, Y, *LINEAR)
    for given in ((loader,), (loader.dataset,), ((X, Y),), (loader, Y)):
        assert library.fit(module, *given, *LINEAR).folder == expected.folder
    with pytest.raises(UsageError, match="the dataset's own"):
        library.fit(module, loader, -Y, *LINEAR)
    with pytest.raises(UsageError, match="targets are missing"):
        library.fit(module, X, *LINEAR)


@pytest.mark.parametrize("is_augmented", [False, True])
def test_a_streamed_run_resumes_to_the_same_bits(bdlrun, monkeypatch, is_augmented):
    monkeypatch.setattr(streams, "MOST_HELD_BYTES", 0)
    module, keys = nn.Linear(2, 1), [*LINEAR, "checkpoint_seconds=0", "dataset.validation=0.2"]
    rows = Rows(jittered) if is_augmented else data.TensorDataset(X, Y)
    unbroken = library.fit(module, rows, *keys, "run_dir=unbroken", "report.enabled=true")
    assert "read in each pass" in " ".join(unbroken.record["notes"])

    for stop_at in (5, 6):
        steps = []

        def stop(*_, steps=steps, stop_at=stop_at):
            steps.append(None)
            if len(steps) == stop_at:
                raise KeyboardInterrupt

        with after_each_step(stop), pytest.raises(KeyboardInterrupt):
            library.fit(module, rows, *keys, "run_dir=stopped")
    other = Rows(lambda i: (rows[i][0] + (i == 50), Y[i]))
    with pytest.raises(UsageError, match="other data"):
        library.resume("stopped", module=module, inputs=other)
    in_workers = data.DataLoader(rows, num_workers=1)
    resumed = library.resume("stopped", module=module, inputs=in_workers)
    assert len(resumed.record["attempts"]) == 3
    assert_same_result(resumed, unbroken)


def test_augmented_rows_get_no_reference_of_hmc(bdlrun):
    keys = [*LINEAR, "reference=auto"]
    result = library.fit(nn.Linear(2, 1), Rows(jittered), *keys, test=(X, Y))
    assert "HMC cannot follow a random augmentation" in " ".join(result.record["notes"])
    assert "scored are augmented" not in " ".join(result.record["notes"])


def test_a_run_with_named_inputs_predicts_from_them(bdlrun):
    test = {name: each[:9] for name, each in NAMED.items()}
    keys = [*LINEAR, "report.enabled=true"]
    result = library.fit(module := TwoInputs(), NAMED, Y, *keys, test=(test, Y[:9]))
    posterior, expected = library.load(result, module=module), result.predictions()["mean"]
    assert result.metrics["rmse"] < 1
    for found in (
        posterior.predict(test).in_target_units().mean,
        posterior.predict_frame(test).prediction,
        posterior.predictive(test).mean,
        posterior(test).mean(0)[:, 0],
    ):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_test_rows_may_be_longer_than_the_training_rows(bdlrun):
    train, test = (data.DataLoader(sentences(70, n), collate_fn=padded) for n in (4, 9))
    result = library.fit(module := Bag(), train, *SGHMC, *QUIET, test=test)
    found = library.load(result, module=module).predict(padded([test.dataset[i] for i in range(9)]))
    np.testing.assert_allclose(found.probs, result.predictions()["probs"][:9], atol=1e-5)


def test_test_rows_are_read_in_workers_if_the_training_rows_of_their_dataset_are(bdlrun):
    read_here = []
    rows = Rows(lambda i: read_here.append(i) or (X[i], Y[i]))
    train = data.DataLoader(data.Subset(rows, range(70)), num_workers=1)
    result = library.fit(nn.Linear(2, 1), train, *LINEAR, test=data.Subset(rows, range(70, ROWS)))
    assert (result.record["test_rows"], read_here) == (ROWS - 70, [])


def test_the_command_takes_a_factory(bdlrun):
    Path("mine.py").write_text(FACTORY)
    keys = ["dataset=custom", "dataset.factory=mine.py:pictures", *SGHMC, *QUIET]
    first = bdlrun(*keys)
    assert first.metrics["accuracy"] == 1
    assert Result.load(first.folder).record["test_rows"] == 20
    assert bdlrun(*keys).folder == first.folder
    pair = first.folder, bdlrun(*keys, "seed=1").folder
    assert "--trust-code" in bdlrun("pool", *pair, "--out", "pool").err
    assert bdlrun("pool", *pair, "--out", "pool", "--trust-code").status == 0
    assert "dataset.factory" in bdlrun("score", first.folder).err
    assert bdlrun(*keys, "+dataset.options.shift=1").folder != first.folder
    Path("mine.py").write_text(FACTORY.replace("+ shift", "- 1"))
    assert bdlrun(*keys).folder != first.folder

    keys = ["dataset=custom", "dataset.factory=mine.py:named", "method=map", *QUIET]
    assert "Use model=custom" in bdlrun(*keys).err
    named = bdlrun(*keys, "model=custom", "model.factory=mine.py:Both").folder
    rows = {"left": torch.zeros(2, 2), "right": torch.tensor([0, 2])}
    low, high = library.load(named, trust_code=True).predictive(rows).mean
    assert high > low + 0.3


def write_table(weights):
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "count": weights, "y": Y})
    frame.to_csv("rows.csv", index=False)
    frame.drop(columns="count")[:20].to_csv("test.csv", index=False)
    return frame, ["dataset=table", "dataset.path=rows.csv", "dataset.target=y", *QUIET]


def test_a_column_of_weights_counts_as_repeated_rows(bdlrun):
    frame, keys = write_table(np.arange(ROWS) % 3)
    keys += ["dataset.test_path=test.csv", "method=laplace", "model.hidden=[]", "method.chains=1"]
    keys += ["method.budget=150", "method.batch_size=null", "likelihood.noise_std=0.5"]
    keys += ["prior.variance=0.5"]  # two learned ones would differ by their chains' noise
    weighted = bdlrun(*keys, "dataset.weight=count").metrics
    frame.loc[frame.index.repeat(frame["count"])].to_csv("rows.csv", index=False)
    repeated = bdlrun(*keys, "dataset.ignore=count", "dataset.split=random").metrics
    for name in ("rmse", "nll", "model_variance"):
        assert weighted[name] == pytest.approx(repeated[name], rel=2e-3)


@pytest.mark.parametrize(("bad", "shown"), [(-1, "-1"), (np.nan, "row 7"), ("heavy", "heavy")])
def test_a_bad_weight_is_named_with_its_row(bdlrun, bad, shown):
    _, keys = write_table([1] * 5 + [bad] + [2] * (ROWS - 6))
    outcome = bdlrun(*keys, "dataset.weight=count")
    assert (outcome.status, shown in outcome.err, "'count'" in outcome.err) == (2, True, True)


@pytest.mark.parametrize("target", ["y", "count"])
def test_without_test_rows_all_are_fitted_and_none_is_scored(bdlrun, target):
    _, keys = write_table(np.where(Y > 0, "high", "low"))
    keys = [*keys[:2], f"dataset.target={target}", *SGHMC, "dataset.test_share=0"]
    outcome = bdlrun(*keys)
    result = Result.load(outcome.folder)
    assert (result.record["train_rows"], result.record["test_rows"]) == (ROWS, 0)
    assert set(pd.read_csv(outcome.folder / "split.csv").part) == {"train"}
    assert "rhat_predictions" in result.metrics
    assert not {"nll", "entropy", "variance", "floor_w1"} & set(result.metrics)
    assert {len(each) for each in result.predictions().values()} == {0}
    assert bdlrun("predict", outcome.folder, "rows.csv", "--out", "new.csv").status == 0
    assert len(pd.read_csv("new.csv")) == ROWS
    assert "there are none" in bdlrun(*keys, "reference=hmc").err
    assert "no test rows" in bdlrun("score", outcome.folder).err
    others = bdlrun(*keys, "seed=1", "report.enabled=false").folder
    assert bdlrun("pool", outcome.folder, others, "--out", "pool").status == 0
    assert bdlrun("table", "outputs").status == 0
    assert bdlrun("export", outcome.folder, "--out", "run.nc").status == 0


def test_the_reference_is_made_at_the_methods_temperature(bdlrun):
    keys = ["dataset=noisy_xor", "dataset.train_size=60", "model.hidden=[3]", *SGHMC, QUIET[1]]
    keys += ["reference=hmc", "reference_hmc.iterations=12", "reference_hmc.leapfrog_steps=2"]

    def temperatures():
        records = (json.loads(each.read_text()) for each in Path("data").rglob("run.json"))
        return sorted(each["identity"]["method.temperature"] for each in records)

    cold = bdlrun(*keys, "method.temperature=0.5").folder
    assert temperatures() == [0.5]
    assert bdlrun(*keys, "method.temperature=0.5", "reference_temperature=1").folder != cold
    assert temperatures() == [0.5, 1]
    notes = Result.load(bdlrun(*keys, f"reference={cold}").folder).record["notes"]
    assert "is at temperature 0.5" in " ".join(notes)
    assert "reference_temperature" in bdlrun(*keys, "reference_hmc.temperature=2").err


def test_scores_for_unequal_classes_are_scikit_learns(bdlrun):
    _, keys = write_table(np.where(Y + X[:, 1].flip(0) > 1, "rare", "common"))
    result = Result.load(bdlrun(*keys, "dataset.target=count", *SGHMC).folder)
    probs, labels = (result.predictions()[name] for name in ("probs", "targets"))
    assert {
        name: result.metrics[name] for name in ("balanced_accuracy", "auroc", "average_precision")
    } == pytest.approx(
        {
            "balanced_accuracy": sklearn_metrics.balanced_accuracy_score(labels, probs.argmax(1)),
            "auroc": sklearn_metrics.roc_auc_score(labels, probs[:, 1]),
            "average_precision": sklearn_metrics.average_precision_score(labels, probs[:, 1]),
        }
    )
    assert np.isnan(library.metrics.auroc(probs, 0 * labels))
