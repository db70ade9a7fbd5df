"""A run's `importance.csv` and `effects.csv`: which rows and draws they use, and at what cost."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from bdlrun.core.randomness import random_subset
from bdlrun.core.remarks import Remark
from bdlrun.core.user_code import blamed_on
from bdlrun.data.dataset import Dataset
from bdlrun.errors import UsageError
from bdlrun.experiment.assembly import ConfiguredProblem
from bdlrun.explanation.drawn_model import DrawnModel, ScoredRows
from bdlrun.explanation.effects import DRAWS_OF_A_BAND, effects_table
from bdlrun.explanation.importance import importance_table
from bdlrun.explanation.parts import find_repeats, parts_of
from bdlrun.methods.base import Table
from bdlrun.runs.stored_draws import StoredDraws
from bdlrun.settings import EvaluationSettings
from bdlrun.settings.dataset import OWN_KINDS

# Each of the two tables may take this many multiplications, which is about a second,
_MULTIPLICATIONS = 2e10
# or this many evaluations for each gradient of a row that the run took, if that is more.
_EVALUATIONS_PER_GRADIENT = 0.05
# More evaluations than this would hardly change the importance.
_MOST_FOR_IMPORTANCE = 1e6
# The values of a column are taken from at most this many training rows.
_MOST_TRAINING_ROWS = 10_000
# Finding the columns that repeat one another takes the square of the number of features.
_MOST_FEATURES = 4000


@dataclass(frozen=True)
class Explanation:
    tables: dict[str, Table] = field(default_factory=dict)
    # If a table is missing from a run that should have it, this says why.
    notes: list[Remark] = field(default_factory=list)


def explain(
    setup: ConfiguredProblem, settings: EvaluationSettings, folder: Path, passes: float
) -> Explanation:
    """Works out what the inputs do, from the stored draws of a run that took so many passes."""
    dataset, problem = setup.dataset, setup.problem
    if not _is_wanted(setup):
        return Explanation()
    if dataset.input_shape[0] > _MOST_FEATURES:
        return _left_out(f"the rows have over {_MOST_FEATURES:,} inputs.")
    if (draws := StoredDraws(folder).at_random(DRAWS_OF_A_BAND)) is None:
        return _left_out("the run stored no draws. Raise posterior.max_bytes.")
    likelihood = problem.likelihood.unweighted
    model = DrawnModel(problem.network, draws.to(problem.device), likelihood, dataset.preprocessor)
    earned = _EVALUATIONS_PER_GRADIENT * np.nan_to_num(passes) * problem.rows
    evaluations = max(_MULTIPLICATIONS / model.cost, earned)
    rows = dataset.train.inputs[_training_positions(dataset)]
    repeats = find_repeats(parts_of(dataset.preprocessor), rows)
    # A user's module may refuse a row that mixes two others, which must not cost them the run.
    try:
        with blamed_on("running the model on shuffled rows"):
            scored = _scored_rows(dataset, settings)
            for_importance = min(evaluations, _MOST_FOR_IMPORTANCE)
            importance = importance_table(model, rows, scored, repeats, for_importance)
            effects = []
            # The distribution of a vector observation need not have a mean.
            with suppress(NotImplementedError):
                level = settings.interval
                effects = effects_table(model, rows, importance, repeats, level, evaluations)
    except UsageError as error:
        return _left_out(str(error))
    if not importance:
        return _left_out("computing them would take longer than the run itself.")
    return Explanation({"importance": importance} | ({"effects": effects} if effects else {}))


def _is_wanted(setup: ConfiguredProblem) -> bool:
    """A built-in set under a given prior is a benchmark of methods, whose inputs nobody studies."""
    dataset = setup.dataset
    is_studied = dataset.preprocessor.dataset_kind in OWN_KINDS or setup.choices.prior is not None
    is_in_memory = all(isinstance(split.inputs, np.ndarray) for split in dataset.splits.values())
    is_table = dataset.preprocessor.input_columns and not setup.problem.network.layout
    return bool(is_studied and is_in_memory and is_table)


def _left_out(reason: str) -> Explanation:
    text = f"The columns' importance and effects are left out: {reason}"
    return Explanation(notes=[Remark("not_explained", text)])


def _training_positions(dataset: Dataset) -> np.ndarray:
    """A row with the weight 0 is no part of the data."""
    weights = dataset.train.weights
    if weights is None or not weights.any():
        weights = np.ones(len(dataset.train))
    counted = np.flatnonzero(weights)
    return counted[random_subset(len(counted), _MOST_TRAINING_ROWS)]


def _scored_rows(dataset: Dataset, settings: EvaluationSettings) -> ScoredRows:
    """Takes the test rows if their targets may be used, or else the next best."""
    if dataset.test.targets is not None and not settings.hide_test_scores:
        part, split = "test", dataset.test
    elif dataset.validation is not None:
        part, split = "validation", dataset.validation
    else:
        part, split = "train", dataset.train.take(_training_positions(dataset))
    assert split.targets is not None
    groups = np.arange(len(split)) if split.groups is None else split.groups
    return ScoredRows(part, split.inputs, split.targets, dict(split.facts), groups)
