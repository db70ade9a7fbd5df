"""The gap between two models has an honest error, also where their runs' luck is most of it."""

import numpy as np
import pytest
import torch

from bdlrun.selection.scores import Gap, Scores

ROWS = 2000


def scores_of(by_chain, units=None):
    scores, rows = Scores(), by_chain.shape[1]
    units = np.arange(rows) if units is None else units
    scores.add_fold(torch.tensor(by_chain), np.ones(rows), units, len(by_chain) == 2)
    return scores


def lucky_run(rng, luck, level=0.0):
    """Each chain is better or worse on all the rows at once, by a deviation of `luck`."""
    return scores_of(level + luck * rng.normal(size=(2, 1)) + 0.2 * rng.normal(size=(2, ROWS)))


@pytest.mark.parametrize("luck", [0.0, 0.1])
def test_the_stated_error_is_the_spread_of_the_gaps_between_equal_models(luck):
    rng = np.random.default_rng(0)
    gaps = [lucky_run(rng, luck).behind(lucky_run(rng, luck)) for _ in range(300)]
    stated = np.sqrt(np.mean([gap.error**2 for gap in gaps]))
    assert stated == pytest.approx(np.std([gap.nats for gap in gaps]), rel=0.3)


def test_a_lead_counts_only_if_the_chains_disagree_by_less_than_it():
    rng = np.random.default_rng(0)
    noise = 0.2 * rng.normal(size=(2, ROWS))
    simple = scores_of(0.2 * rng.normal(size=(2, ROWS)))
    steady = simple.behind(scores_of(noise + 0.08))
    erratic = simple.behind(scores_of(noise + np.array([[0.25], [-0.13]])))
    assert erratic.nats == pytest.approx(steady.nats, abs=0.01)
    assert (steady.is_clear, steady.is_level) == (True, False)
    assert (erratic.is_clear, erratic.is_level) == (False, True)


def test_chains_that_differ_only_by_the_chance_of_few_rows_show_no_luck():
    rng = np.random.default_rng(0)
    runs = [scores_of(rng.standard_t(3, size=(2, 100))) for _ in range(200)]
    gaps = [run.behind(scores_of(np.zeros((1, 100)))) for run in runs]
    assert sum(gap.error_of_runs > 0 for gap in gaps) <= 2


def test_a_chain_that_missed_the_signal_does_not_excuse_its_model():
    noise = 0.2 * np.random.default_rng(0).normal(size=(2, ROWS))
    gap = scores_of(noise + np.array([[2.0], [0.0]])).behind(scores_of(noise + 2))
    assert gap.error_of_runs > gap.nats
    assert not gap.is_level


def test_copies_of_a_row_do_not_shrink_the_error():
    values = np.random.default_rng(0).normal(size=(1, 100))
    copied = scores_of(np.tile(values, 4), np.tile(np.arange(100), 4))
    assert copied.loss == pytest.approx(scores_of(values).loss)


def test_a_huge_gap_is_clear_although_one_row_makes_it():
    assert Gap(5.0, 5.0).is_clear
    assert not Gap(0.5, 0.5).is_clear
