"""A subset of rows sees every kind of row, even where the kinds take turns."""

import numpy as np
import pandas as pd
import torch

from bdlrun.core.randomness import random_subset
from bdlrun.core.rows import Rows
from bdlrun.data.own.table import kinds
from bdlrun.metrics.traces import Tracer
from bdlrun.settings import TableSettings
from tests.problems import make_problem, random_dataset


def test_a_subset_is_sorted_repeatable_and_blind_to_any_period():
    rows = random_subset(12_000, 600)
    assert len(np.unique(rows)) == 600
    assert np.array_equal(rows, np.sort(random_subset(12_000, 600)))
    for period in (2, 3, 4, 5, 10):
        assert np.bincount(rows % period, minlength=period).min() > 0.6 * 600 / period
    assert random_subset(3, 5).tolist() == [0, 1, 2]


def test_the_example_of_alternating_rows_has_both_kinds():
    rows = Rows(np.arange(400)[:, None] % 2, np.zeros(400))
    assert set(rows.example(20).flat) == {0, 1}


def test_the_traced_predictions_of_alternating_rows_have_both_kinds():
    problem = make_problem(random_dataset())
    inputs = problem.inputs[torch.arange(127) % 2]
    probes = Tracer(problem, inputs, 64).values(problem.initial(0, [0]))["probes"]
    assert (probes[0] - probes[0, 0]).abs().max() > 1e-3


def test_dates_are_found_although_every_tenth_cell_is_a_number():
    days = pd.date_range("2001-01-01", periods=10 * kinds._CELLS_TO_JUDGE_DATES)
    column = pd.Series(days.strftime("%Y-%m-%d"), name="seen", dtype="string[pyarrow]")
    column.iloc[::10] = "0"
    assert (
        kinds.date_kind(column, TableSettings(path="t.csv", target="y", missing=["0"])) is not None
    )
