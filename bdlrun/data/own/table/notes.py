"""Words the notes in which a run says how it encoded and divided a table."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pandas as pd

from bdlrun.core.wording import counted, listed
from bdlrun.data.dataset import Dataset
from bdlrun.data.own.table.cells import quoted
from bdlrun.data.own.table.dates import date_text
from bdlrun.data.own.table.decisions import override
from bdlrun.data.own.table.kinds import is_named_like_date
from bdlrun.preprocessing.columns import CategoryInput, DateInput, Kind, NumberInput
from bdlrun.preprocessing.scaling import is_constant
from bdlrun.settings import TableSettings

# Fewer values count up by chance too often.
_FEWEST_ROW_NUMBERS = 10
# A spreadsheet numbers the days from 1970 to 2049 so.
_SERIAL_DATES = (25_569, 54_788)


def on_columns(dataset: Dataset, kinds: Sequence[Kind], values: pd.DataFrame) -> Iterator[str]:
    """`kinds` are the inputs before they were fitted, and `values` are those of all rows."""
    assert dataset.preprocessor.encoding is not None
    fitted = dataset.preprocessor.encoding.inputs
    training: pd.DataFrame = dataset.train.inputs
    kept = {kind.name for kind in fitted}
    for kind in kinds:
        if kind.name not in kept:
            yield f"Left out {quoted(kind.name)}: no training row has a value."
    numbers = [kind for kind in fitted if isinstance(kind, NumberInput)]
    if plain := [kind for kind in numbers if not isinstance(kind, DateInput)]:
        names = (quoted(kind.name) + (f" (in {kind.unit})" if kind.unit else "") for kind in plain)
        yield f"Numbers: {listed(names, 30)}."
    missing_counts = values.isna().sum().to_dict()
    fills = [
        f"{missing_counts[kind.name]:,} in {quoted(kind.name)} with {shown(kind, kind.fill)}"
        for kind in numbers
        if missing_counts[kind.name]
    ]
    if fills:
        yield f"Filled missing values with the training median: {listed(fills, 30)}."
    for kind in fitted:
        column = values[kind.name]
        if isinstance(kind, CategoryInput):
            yield _on_categories(kind, column)
        elif isinstance(kind, DateInput):
            yield _on_dates(kind, column)
        elif is_constant(kind.transform(training[kind.name])):
            yield f"{quoted(kind.name)} is the same in all training rows."
        elif len(column) >= _FEWEST_ROW_NUMBERS and (np.diff(column.to_numpy()) == 1).all():
            yield f"{quoted(kind.name)} counts up like a row number: see dataset.ignore."
        elif is_named_like_date(kind.name) and column.dropna().between(*_SERIAL_DATES).all():
            yield (
                f"{quoted(kind.name)} may hold dates as a spreadsheet's serial numbers. They count "
                "as a quantity, with no place in the week or year, unless you save them as dates."
            )
    trained = np.unique(np.asarray(dataset.train.targets))
    if absent := [quoted(name) for i, name in enumerate(dataset.class_names) if i not in trained]:
        yield f"No training row has the class {listed(absent)}."


def _on_dates(kind: DateInput, days: pd.Series) -> str:
    order = f" (read {kind.order.replace('_', ' ')})" if kind.order else ""
    cycles = f", and the place in these cycles: {listed(kind.cycles)}" if kind.cycles else ""
    return (
        f"Dates of {quoted(kind.name)}: from {date_text(days.min())} to "
        f"{date_text(days.max())}{order}. The inputs are the days since 1970{cycles}."
    )


def _on_categories(kind: CategoryInput, labels: pd.Series) -> str:
    note = f"Categories of {quoted(kind.name)}: {listed_labels(kind.categories)}."
    note += on_spellings(kind, labels)
    if len(unseen := labels[kind.needs_stand_in(labels)].fillna("")):
        note += (
            " Not in the training rows, so taken as an average category in "
            f"{counted(len(unseen), 'row')}: {listed_labels(sorted(unseen.unique()))}."
        )
    return note


def on_spellings(kind: CategoryInput, labels: pd.Series) -> str:
    """Says which labels differ only in how they are written, and whether they were merged."""
    by_key, fold = defaultdict(list), CategoryInput(kind.name).fold
    for label in sorted(labels.dropna().unique().tolist()):
        by_key[fold(label)].append(quoted(label))
    if not (alike := [spellings for spellings in by_key.values() if len(spellings) > 1]):
        return ""
    if kind.is_exact:
        return f" Kept apart: {listed(map(' and '.join, alike), 5)}."
    remedy = override("exact_labels", [kind.name])
    return f" Taken as one: {listed(map(' = '.join, alike), 5)}. {remedy} keeps them apart."


def on_sizes(dataset: Dataset, time: Kind | None, settings: TableSettings) -> str:
    """Says how many rows each part has, and how the test rows were chosen."""
    encoding, test = dataset.preprocessor.encoding, dataset.test
    if not len(test):
        how = "dataset.test_share=0"
    elif settings.test_path:
        how = "from dataset.test_path"
    elif dataset.gap and encoding:
        feature, low, high = dataset.gap
        kind = next(kind for kind in encoding.inputs if kind.name == dataset.feature_names[feature])
        how = f"where {quoted(kind.name)} is from {shown(kind, low)} to {shown(kind, high)}"
    elif test.groups is not None:
        how = f"all rows of {counted(len(np.unique(test.groups)), 'group')}"
    elif test.times is not None:
        how = f"the latest, from {shown(time, test.times.min())} on"
    else:
        how = "at random, stratified by class" if dataset.class_names else "at random"
    validation = f", {len(dataset.validation):,} for validation" if dataset.validation else ""
    note = f"{len(dataset.train):,} rows for training{validation} and {len(test):,} for testing"
    if settings.text:
        return f"{note} ({how})."
    is_scaled = settings.standardize not in (False, "targets")
    scaled = "standardised by the training rows" if is_scaled else "not standardised"
    return f"{note} ({how}). Numbers are {scaled}."


def shown(kind: Kind | None, value: float | None) -> str:
    """Writes a value of a column of numbers or of dates."""
    assert value is not None
    return date_text(value) if isinstance(kind, DateInput) else f"{value:.6g}"


def listed_labels(labels: Iterable[str]) -> str:
    return listed(quoted(label) if label else "missing" for label in labels)
