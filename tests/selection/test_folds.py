"""Which training rows judge the candidates."""

import numpy as np
import pytest

from bdlrun.core.rows import Rows
from bdlrun.selection.folds import Folds

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(100, 3)), RNG.normal(size=100)


def folds_of(rows):
    return Folds(rows).all(most_fitted=10_000)


def test_each_row_is_held_out_once_and_not_in_its_order():
    folds = folds_of(Rows(X, Y))
    assert sorted(np.concatenate([fold.held_out for fold in folds])) == list(range(100))
    for fold in folds:
        assert sorted([*fold.fitted, *fold.held_out]) == list(range(100))
        assert len(set(np.diff(fold.held_out))) > 3


def test_copies_stay_together_and_count_once():
    rows = Rows(np.r_[X, X], np.r_[Y, Y])
    for fold in folds_of(rows):
        assert not set(fold.fitted % 100) & set(fold.held_out % 100)
    assert Folds(rows).weights.sum() == pytest.approx(100)


def test_rows_that_are_equal_by_chance_are_no_copies():
    coarse = Rows(RNG.integers(2, size=(400, 2)).astype(float), RNG.integers(2, size=400))
    assert Folds(coarse).repeats == 1
    assert [len(fold.held_out) for fold in folds_of(coarse)] == [80] * 5


def test_groups_stay_together():
    groups = np.arange(100) % 17
    for fold in folds_of(Rows(X, Y, groups=groups)):
        assert not set(groups[fold.fitted]) & set(groups[fold.held_out])


def test_a_series_is_judged_on_later_rows_than_it_is_fitted_to():
    times = RNG.permutation(100).astype(float)
    folds = folds_of(Rows(X, Y, times=times))
    assert len(folds) == 5
    assert all(times[fold.fitted].max() < times[fold.held_out].min() for fold in folds)


def test_rows_of_the_weight_zero_are_in_no_fold():
    for fold in folds_of(Rows(X, Y, weights=(np.arange(100) % 4).astype(float))):
        assert (np.r_[fold.fitted, fold.held_out] % 4).all()


@pytest.mark.parametrize("rows", [Rows(X[:2], Y[:2]), Rows(X, Y, groups=np.zeros(100))])
def test_rows_that_cannot_be_divided_give_no_fold(rows):
    assert folds_of(rows) == []


def test_copies_among_a_few_rows_count_in_full_but_their_weights_do_not():
    few = np.r_[0:6, 0, 0]
    assert Folds(Rows(X[few], Y[few])).repeats == 1
    assert Folds(Rows(X[few], Y[few], weights=np.full(8, 3.0))).repeats == 3
