"""Encoding a table once its training rows are final, and saying what that did."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from bdlrun.core.wording import counted, listed
from bdlrun.data.dataset import Dataset, Split
from bdlrun.data.own.table.cells import Column, as_text, key, quoted
from bdlrun.data.own.table.dates import date_text
from bdlrun.data.own.table.decisions import override
from bdlrun.data.own.table.limits import check_encoded_size
from bdlrun.data.own.table.table import Table
from bdlrun.data.own.table.values import Values, is_missing
from bdlrun.data.splitting import gap_of
from bdlrun.errors import UsageError
from bdlrun.preprocessing.columns import (
    CategoryInput,
    DateInput,
    Kind,
    NumberInput,
    TableEncoding,
)
from bdlrun.preprocessing.scaling import is_constant
from bdlrun.settings import TableSettings


def encode_rows(
    dataset: Dataset,
    values: Values,
    kinds: Sequence[Kind],
    layouts: tuple[tuple[str, ...], ...],
    gap: str | None,
    time: Kind | None,
    settings: TableSettings,
) -> Dataset:
    """The inputs of `dataset` are still indices into `values`."""
    if settings.text:
        return _with_texts(dataset, values, kinds[0], layouts, time, settings)
    train = {name: column[dataset.train.inputs[:]] for name, column in values.items()}
    empty = [kind for kind in kinds if is_missing(train[kind.name]).all()]
    if len(empty) == len(kinds):
        raise UsageError("No training row has a value in any input column. Fill some in.")
    inputs = tuple(kind.fit(pd.Series(train[kind.name])) for kind in kinds if kind not in empty)
    encoding = TableEncoding(inputs, tuple(settings.missing), layouts)
    names = encoding.feature_names
    check_encoded_size(len(values[kinds[0].name]), len(names))
    features, filled = encoding.encode(values)

    notes = [f"Left out {quoted(kind.name)}: no training row has a value." for kind in empty]
    notes += _describe(encoding, values, train, filled)
    trained = set(np.unique(np.asarray(dataset.train.targets)).tolist())
    if absent := [quoted(name) for i, name in enumerate(dataset.class_names) if i not in trained]:
        notes.append(f"No training row has the class {listed(absent)}.")
    dataset = _with_inputs(dataset, features).with_preprocessor(
        feature_names=names, encoding=encoding
    )
    is_number = np.array([isinstance(c, NumberInput) for c in inputs for _ in c.feature_names])
    if gap is not None:
        feature = next(i for i, name in enumerate(names) if name == gap and is_number[i])
        dataset = replace(dataset, gap=gap_of(dataset.test, feature))
    return replace(dataset, notes=(*dataset.notes, *notes, _sizes(dataset, time, settings)))


def texts_of(table: Table, columns: list[Column], name: str) -> np.ndarray:
    cells = columns[table.position(name, "should hold the texts")].cells
    return np.array([as_text(cell) for cell in cells], object)


def _with_texts(
    dataset: Dataset,
    values: Values,
    kind: Kind,
    layouts: tuple[tuple[str, ...], ...],
    time: Kind | None,
    settings: TableSettings,
) -> Dataset:
    """The inputs are the texts themselves, until the model's tokenizer gets them."""
    dataset = _with_inputs(dataset, values[kind.name])
    encoding = TableEncoding((kind,), tuple(settings.missing), layouts)
    notes = (*dataset.notes, f"Text: {quoted(kind.name)}.", _sizes(dataset, time, settings))
    return replace(dataset, notes=notes).with_preprocessor(encoding=encoding)


def _with_inputs(dataset: Dataset, inputs: np.ndarray) -> Dataset:
    def filled(split: Split) -> Split:
        return replace(split, inputs=inputs[split.inputs[:]])

    train, test, validation = dataset.train, dataset.test, dataset.validation
    return replace(
        dataset,
        train=filled(train),
        test=filled(test),
        validation=validation and filled(validation),
    )


def _describe(
    encoding: TableEncoding, values: Values, train: Values, filled: dict[str, np.ndarray]
) -> Iterator[str]:
    numbers = [column for column in encoding.inputs if isinstance(column, NumberInput)]
    if plain := [column for column in numbers if not isinstance(column, DateInput)]:
        names = (quoted(c.name) + (f" (in {c.unit})" if c.unit else "") for c in plain)
        yield f"Numbers: {listed(names, 30)}."
    fills = [
        f"{filled[c.name].sum():,} in {quoted(c.name)} with {shown(c, c.fill)}"
        for c in numbers
        if filled[c.name].any()
    ]
    if fills:
        yield f"Filled missing values with the training median: {listed(fills, 30)}."
    for column in encoding.inputs:
        if isinstance(column, CategoryInput):
            yield _describe_categories(column, values[column.name], filled[column.name])
        elif isinstance(column, DateInput):
            yield _describe_dates(column, values[column.name])
        elif is_constant(column.transform(pd.Series(train[column.name]))):
            yield f"{quoted(column.name)} is the same in all training rows."
        elif len(values[column.name]) >= 10 and (np.diff(values[column.name]) == 1).all():
            yield f"{quoted(column.name)} counts up like a row number: see dataset.ignore."


def shown(kind: Kind | None, value: float | None) -> str:
    assert value is not None
    return date_text(value) if isinstance(kind, DateInput) else f"{value:.6g}"


def _describe_dates(column: DateInput, days: np.ndarray) -> str:
    order = f" (read {column.order.replace('_', ' ')})" if column.order else ""
    cycles = f", and the place in these cycles: {listed(column.cycles)}" if column.cycles else ""
    return (
        f"Dates of {quoted(column.name)}: from {date_text(np.nanmin(days))} to "
        f"{date_text(np.nanmax(days))}{order}. The inputs are the days since 1970{cycles}."
    )


def _describe_categories(column: CategoryInput, labels: np.ndarray, unseen: np.ndarray) -> str:
    note = f"Categories of {quoted(column.name)}: {listed_labels(column.categories)}."
    note += spelling_note(column, labels)
    if unseen.any():
        note += (
            f" Not in the training rows, so taken as an average category in "
            f"{counted(int(unseen.sum()), 'row')}: {listed_labels(sorted(set(labels[unseen])))}."
        )
    return note


def listed_labels(labels: Iterable[str]) -> str:
    return listed(quoted(label) if label else "missing" for label in labels)


def spelling_note(kind: CategoryInput, labels: np.ndarray) -> str:
    spellings: dict[str, list[str]] = {}
    for label in sorted(set(labels)):
        spellings.setdefault(key(label), []).append(quoted(label))
    sign = " and " if kind.is_exact else " = "
    alike = listed((sign.join(those) for those in spellings.values() if len(those) > 1), 5)
    if not alike or kind.is_exact:
        return alike and f" Kept apart: {alike}."
    return f" Taken as one: {alike}. {override('exact_labels', [kind.name])} keeps them apart."


def _sizes(dataset: Dataset, time: Kind | None, settings: TableSettings) -> str:
    if not len(dataset.test):
        how = "dataset.test_share=0"
    elif settings.test_path:
        how = "from dataset.test_path"
    elif dataset.gap and dataset.preprocessor.encoding:
        feature, low, high = dataset.gap
        kind = [c for c in dataset.preprocessor.encoding.inputs for _ in c.feature_names][feature]
        how = f"where {quoted(kind.name)} is from {shown(kind, low)} to {shown(kind, high)}"
    elif (groups := dataset.test.groups) is not None:
        how = f"all rows of {counted(len(np.unique(groups)), 'group')}"
    elif (times := dataset.test.times) is not None:
        how = f"the latest, from {shown(time, times.min())} on"
    else:
        how = "at random" + (", stratified by class" if dataset.class_names else "")
    validation = f", {len(dataset.validation):,} for validation" if dataset.validation else ""
    is_scaled = settings.standardize not in (False, "targets")
    scaled = "standardised by the training rows" if is_scaled else "not standardised"
    return (
        f"{len(dataset.train):,} rows for training{validation} and {len(dataset.test):,} for "
        f"testing ({how})."
    ) + ("" if settings.text else f" Numbers are {scaled}.")
