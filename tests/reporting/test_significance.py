"""The rule for a best method, against SciPy and by simulation."""

import numpy as np
import pytest
from scipy import stats

from bdlrun.reporting.tables.significance import Losses, leaders

TABLES = 1000


def ahead(scores, **known):
    return leaders(
        {key: Losses(dict(enumerate(map(float, row))), **known) for key, row in enumerate(scores)}
    )


def share_with_a_winner(tables, **known):
    return np.mean([len(ahead(scores, **known)) == 1 for scores in tables])


def test_two_methods_part_where_the_paired_t_test_parts_them():
    rng = np.random.default_rng(0)
    tables = rng.normal(size=(200, 2, 4)) + rng.normal(0, 5, (200, 1, 4)) + [[0], [1.5]]
    are_apart = stats.ttest_rel(tables[:, 0], tables[:, 1], axis=1).pvalue < 0.05
    assert 20 < are_apart.sum() < 180
    assert [len(ahead(scores)) == 1 for scores in tables] == are_apart.tolist()


@pytest.mark.parametrize("seeds", [2, 3, 5, 20])
@pytest.mark.parametrize("worse", [0, 4])
def test_one_of_two_equal_methods_wins_one_table_in_twenty(seeds, worse):
    tables = np.random.default_rng(seeds).normal(size=(TABLES, 2 + worse, seeds))
    tables[:, 2:] += 1000
    assert share_with_a_winner(tables) == pytest.approx(0.05, abs=0.02)


@pytest.mark.parametrize(("methods", "seeds"), [(3, 2), (5, 3), (14, 3), (14, 20)])
def test_the_luckiest_of_many_equals_wins_no_more_often_and_each_stays_in_the_tie(methods, seeds):
    tables = np.random.default_rng(0).normal(size=(TABLES // 2, methods, seeds))
    found = [ahead(scores) for scores in tables]
    assert np.mean([len(keys) == 1 for keys in found]) < 0.05
    assert np.mean([0 not in keys for keys in found]) < 0.05


def test_a_small_lead_on_every_fold_wins_however_much_the_folds_differ():
    rng = np.random.default_rng(0)
    assert ahead(rng.normal(10, 3, 12) + rng.normal([[0.1], [0]], 0.02, (2, 12))) == [1]


def test_counts_that_agree_by_chance_are_no_proof():
    tables = np.random.default_rng(0).binomial(100, 0.01, (TABLES, 2, 2)) / 100
    assert share_with_a_winner(tables, step=0.01) < 0.05 < share_with_a_winner(tables)
    assert ahead([[0.01, 0.01], [0.2, 0.2]], step=0.01) == [0]


def test_a_shared_error_never_makes_a_winner():
    for scores in np.random.default_rng(0).normal(size=(300, 2, 2)):
        assert len(ahead(scores, shared_error=0.1)) >= len(ahead(scores))


def test_a_single_seed_neither_wins_nor_loses():
    assert ahead([[0], [100]]) == ahead([[0], [100, 100.1]]) == ahead([[1, 1.1]]) == []
    assert ahead([[0, 0.1], [50, 50.1], [100]]) == [0, 2]


def test_other_seeds_are_compared_as_separate_samples():
    def share(lead):
        tables = np.random.default_rng(0).normal(size=(TABLES, 12))
        losses = (
            {
                "few": Losses({0: 5 * a - lead, 1: 5 * b - lead}),
                "many": Losses(dict(enumerate(c, 2))),
            }
            for a, b, *c in tables.tolist()
        )
        return np.mean([len(leaders(pair)) == 1 for pair in losses])

    assert share(0) < 0.06
    assert share(200) > 0.99
