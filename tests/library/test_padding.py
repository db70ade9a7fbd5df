"""A row's output must not depend on how far a loader pads it."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data

import bdlrun as library
from bdlrun.core import streams
from bdlrun.errors import UsageError
from tests.library.linear import EXACT_METHODS, ROWS, X, Y, assert_exact, sampled
from tests.library.test_loaders import SHORT

KEYS = ["method=map", "method.epochs=2", "reference=none", "report.enabled=false", "threads=1"]
KEYS += ["likelihood.noise_std=0.5", "prior.variance=1"]


def series(length, side="right", with_mask=False, noise=0.0):
    """Each row of the linear model, repeated `length(row)` times, so that it is their mean."""

    def collate(rows):
        inputs, targets = zip(*rows, strict=True)
        padded = pad_sequence(list(inputs), batch_first=True, padding_side=side)
        mask = padded[..., :1] != 0
        padded = padded + noise * mask * torch.randn_like(padded) if noise else padded
        return (padded, mask) if with_mask else padded, torch.stack(targets)

    rows = [(X[row].expand(length(row), 2), Y[row]) for row in range(ROWS)]
    return data.DataLoader(rows, collate_fn=collate)


def varied(row):
    return 1 + row % 5


class Mean(nn.Linear):
    def __init__(self):
        super().__init__(2, 1)

    def forward(self, steps):
        return super().forward(steps.mean(1))


class MaskedMean(Mean):
    def forward(self, steps, mask=None):
        mask = steps[..., :1] != 0 if mask is None else mask
        return nn.Linear.forward(self, (steps * mask).sum(1) / mask.sum(1))


class SumOfSteps(Mean):
    """Its zero weights hide that each step of padding adds the bias."""

    def reset_parameters(self):
        nn.init.zeros_(self.weight), nn.init.zeros_(self.bias)

    def forward(self, steps):
        return nn.Linear.forward(self, steps).sum(1)


@pytest.mark.parametrize("keys", [{}, {"side": "left"}, {"with_mask": True}])
def test_a_module_that_ignores_the_padding_gives_the_closed_form(keys):
    assert_exact(sampled(series(varied, **keys), EXACT_METHODS["laplace"], MaskedMean()))


def test_every_minibatch_of_a_stream_is_padded_to_one_shape(monkeypatch):
    loader = series(lambda row: 9 if row in (3, 70) else 1)
    held = sampled(loader, SHORT, MaskedMean())
    monkeypatch.setattr(streams, "MOST_HELD_BYTES", 0)
    torch.testing.assert_close(sampled(loader, SHORT, MaskedMean()).theta, held.theta)


@pytest.mark.parametrize(
    ("module", "loader"),
    [
        (Mean(), series(varied)),
        (Mean(), series(varied, side="left", noise=0.1)),
        (Mean(), series(lambda row: 1 + row // 40)),
        (Mean(), series(lambda row: 4 if row == 77 else 5)),
        (SumOfSteps(), series(varied)),
    ],
)
def test_a_module_that_the_padding_affects_is_refused(module, loader):
    with pytest.raises(UsageError, match=r"changes when the row is padded.*mask"):
        sampled(loader, SHORT, module)


def test_a_collate_fn_may_not_cut_rows_to_the_shortest_of_their_batch():
    def collate(rows):
        shortest = min(len(steps) for steps, _ in rows)
        return data.default_collate([(steps[:shortest], target) for steps, target in rows])

    with pytest.raises(UsageError, match=r"unequal shapes|other rows of their batch"):
        sampled(data.DataLoader(series(varied).dataset, 3, collate_fn=collate), SHORT, Mean())


def test_a_random_collate_fn_is_not_taken_for_an_effect_of_padding():
    loader = series(varied, side="left", with_mask=True, noise=0.1)
    assert sampled(loader, SHORT, MaskedMean()).theta.isfinite().all()


class SumOfWords(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids).sum(1)


class TiedWords(SumOfWords):
    def forward(self, ids):
        return (super().forward(ids) @ self.weight.T).sum(1, keepdim=True)


def test_an_embedding_ignores_the_padding_only_with_a_padding_idx():
    def collate(rows):
        return pad_sequence(rows, batch_first=True), Y[[len(ids) for ids in rows]]

    loader = data.DataLoader([torch.arange(1, 2 + row % 4) for row in range(8)], collate_fn=collate)
    assert sampled(loader, SHORT, SumOfWords(5, 1, padding_idx=0)).theta.isfinite().all()
    # Its row for padding has a gradient through the tied output layer, but is held all the same.
    assert sampled(loader, SHORT, TiedWords(5, 1, padding_idx=0)).theta.isfinite().all()
    with pytest.raises(UsageError, match="changes when the row is padded"):
        sampled(loader, SHORT, SumOfWords(5, 1))


@pytest.mark.parametrize(("train", "test"), [(lambda _: 5, varied), (lambda _: 2, lambda _: 3)])
def test_a_fit_checks_the_padding_that_test_rows_get_or_cause(bdlrun, train, test):
    with pytest.raises(UsageError, match=r"changes when the row is padded.*mask"):
        library.fit(Mean(), series(train), *KEYS, test=series(test))


def test_the_command_checks_the_padding_of_a_factorys_loader(bdlrun):
    Path("mine.py").write_text(
        "from tests.library.test_padding import Mean, series, varied\n"
        "def rows(): return series(varied)\n"
        "def model(): return Mean()\n"
    )
    keys = ["dataset=custom", "dataset.factory=mine.py:rows", "model=custom"]
    outcome = bdlrun(*keys, "model.factory=mine.py:model", *KEYS)
    assert outcome.status == 2
    assert "changes when the row is padded" in " ".join(outcome.err.split())


def test_standardising_must_not_hide_the_padding_from_the_module(bdlrun):
    keys = [*KEYS, "model.unscaled_columns=[]"]
    with pytest.raises(UsageError, match=r"Use dataset\.standardize=targets"):
        library.fit(MaskedMean(), series(varied), *keys, "dataset.standardize=true")
    result = library.fit(MaskedMean(), series(varied), *keys, "dataset.standardize=targets")
    assert result.record["train_rows"] + result.record["test_rows"] == ROWS
