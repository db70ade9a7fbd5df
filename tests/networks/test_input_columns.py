"""Columns whose own values a module reads are not standardised."""

import numpy as np
import pytest
import torch
from torch import nn

import bdlrun as api
from bdlrun.core.network.probe import describe_rows, probe_rows
from bdlrun.errors import UsageError
from tests.networks.given import LABELS, Applying, X, fit, mlp, seeded, set_up

GROUPS = torch.arange(len(X)) % 6
ROWS = torch.stack([50 + 10 * X[:, 0], 1.0 + GROUPS, 3 + X[:, 1].exp(), (X[:, 2] > 0).float()], 1)


class Reading(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.read, self.layer, self.table = read, nn.Linear(4, 3), nn.Embedding(8, 3)

    def forward(self, rows):
        return self.layer(rows) + self.read(self, rows).reshape(len(rows), -1)


def written(_, rows):
    own = torch.zeros(len(rows), 2)
    own[:, 1] = rows[:, 1]
    return own.int().sum(1)


READERS = {
    "long": (lambda m, x: m.table(x[:, 1].long()), [1]),
    "to": (lambda m, x: m.table.weight[x.T[1].to(torch.int32)], [1]),
    "shifted": (lambda m, x: m.table((x.detach().split(1, 1)[1] - 1).round().long()), [1]),
    "cast like a weight": (lambda m, x: m.table(x.type_as(m.layer.bias).data[:, 1].long()), [1]),
    "one hot": (lambda _, x: nn.functional.one_hot(x[:, 3].long(), 3), [3]),
    "list": (lambda m, x: m.table(torch.tensor([int(each) for each in x[:, 1].tolist()])), [1]),
    "written": (written, [1]),
    "equal": (lambda _, x: x[:, 3] == 1, [3]),
    "threshold": (lambda _, x: torch.where(x[:, 0] > 55, x[:, 2], 0), [0]),
    "buckets": (lambda _, x: torch.bucketize(x[:, 2].clone(), torch.tensor([4.0, 5.0])), [2]),
    "remainder": (lambda _, x: x[:, 1] % 2, [1]),
    "floor": (lambda _, x: x[:, 1].floor(), [1]),
    "logarithm": (lambda _, x: x[:, 2].log(), [2]),
    "period": (lambda _, x: (x[:, 1] * 6.28 / 6).sin(), [1]),
    "own scale": (lambda _, x: (x[:, [0, 2]] - torch.tensor([50.0, 4.0])).sum(1), [0, 2]),
    "product": (lambda _, x: x[:, 0] * x[:, 1], []),
    "gaps": (lambda _, x: x.isnan().any(1) + torch.zeros_like(x[:, 0], dtype=torch.long), []),
    "inner values": (lambda m, x: (m.layer(x) > 0) * m.layer(x) * 0.5, []),
}


@pytest.mark.parametrize("name", READERS)
def test_just_the_columns_that_a_module_reads_keep_their_values(name):
    read, columns = READERS[name]
    setup = set_up(seeded(lambda: Reading(read)), ROWS)
    expected = (ROWS - ROWS.mean(0)) / ROWS.std(0, correction=0)
    expected[:, columns] = ROWS[:, columns]
    torch.testing.assert_close(setup.problem.inputs, expected)
    assert setup.settled["model"].unscaled_columns == columns


@pytest.mark.parametrize(
    ("keys", "columns"),
    [
        ("dataset.standardize=true", [3]),
        ("model.unscaled_columns=[]", []),
        ("model.unscaled_columns=2", [2]),
    ],
)
def test_the_user_may_decide(keys, columns):
    module = seeded(lambda: Reading(lambda _, x: (x[:, 3] == 1) + x[:, 0] / 50))
    inputs = set_up(module, ROWS, LABELS, keys).problem.inputs
    assert (inputs == ROWS).all(0).nonzero()[:, 0].tolist() == columns


@pytest.mark.parametrize(
    ("first", "is_given"),
    [
        (nn.BatchNorm1d(4, affine=False), False),
        (Applying(lambda x: x * torch.tensor([1.0, 0, 1, 1])), False),
        (Applying(lambda x: (x - ROWS.mean(0)) / ROWS.std(0)), True),
        (Applying(torch.sqrt), True),
    ],
)
def test_a_module_that_prepares_its_inputs_gets_them_as_given(first, is_given):
    problem = set_up(nn.Sequential(first, mlp()), ROWS).problem
    assert torch.equal(problem.inputs, ROWS) == is_given


class Effects(nn.Module):
    def __init__(self):
        super().__init__()
        self.effects = nn.Parameter(torch.zeros(7))

    def forward(self, rows):
        return self.effects[rows[:, 1].long()]


def test_each_group_gets_its_own_effect_in_the_run_and_in_predict():
    targets = torch.tensor([3.0, -1, 4, 1, -5, 9])[GROUPS] + 0.1 * X[:, 3]
    keys = ("likelihood.noise_std=0.05",)
    posterior = api.load(fit(Effects(), ROWS, targets, *keys), module=Effects())
    predicted = posterior.predict_frame(ROWS[:6])["prediction"]
    effects = posterior.preprocessor.target_scaling.undo(
        next(posterior.draws()).theta[0, 1:].numpy()
    )
    np.testing.assert_allclose(predicted, effects, atol=1e-5)
    assert len(set(effects)) == 6
    with pytest.raises(UsageError, match="index 12 is out of bounds"):
        posterior.predict(2 * ROWS[5:6])


def test_an_index_beyond_the_modules_table_stops_the_run_before_it_starts():
    (rows := ROWS.clone())[100, 1] = 7
    with pytest.raises(UsageError, match="index 7 is out of bounds"):
        set_up(Effects(), rows, X[:, 0], "likelihood.noise_std=1")


def test_the_probe_of_rows_too_large_to_store_has_real_indices():
    inputs = np.random.default_rng(0).normal(size=(8, 5000))
    inputs[:, 2] = np.arange(8) % 3
    assert probe_rows(describe_rows(inputs, [2]))[:, 2].tolist() == [2, 2]
