"""`dataset=table`: from a user's file to training and test rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from bdlrun.core.wording import counted, listed
from bdlrun.data.dataset import Dataset, RawDataset, Split, Task
from bdlrun.data.own.table import limits, totals
from bdlrun.data.own.table.cells import Column, as_text, quoted
from bdlrun.data.own.table.decisions import UndecidedError, decided
from bdlrun.data.own.table.files import open_like, open_table
from bdlrun.data.own.table.fitting import encode_rows, spelling_note, texts_of
from bdlrun.data.own.table.kinds import check_label_count, number_kind
from bdlrun.data.own.table.missing_codes import ask_about_codes
from bdlrun.data.own.table.options import FileOptions
from bdlrun.data.own.table.relations import find_relations
from bdlrun.data.own.table.selection import select_columns
from bdlrun.data.own.table.table import Table
from bdlrun.data.own.table.values import Values, is_missing, value_reader
from bdlrun.data.own.targets import Targets, encode_targets, side_by_side
from bdlrun.data.provenance import identify
from bdlrun.data.reading import existing_file
from bdlrun.data.splitting import middle_rows, rows_in_share, set_test_rows_aside
from bdlrun.errors import UsageError
from bdlrun.preprocessing.columns import CategoryInput, Kind, NumberInput
from bdlrun.preprocessing.preprocessor import Preprocessor
from bdlrun.settings import TableSettings


@dataclass(frozen=True)
class _Part:
    """The rows of one file that have a target."""

    values: Values
    targets: dict[str, Column]
    # Which of the file's rows they are, counted from 0 below the header.
    in_file: np.ndarray

    @property
    def rows(self) -> Sequence[int]:
        return next(iter(self.targets.values())).rows


def read(settings: TableSettings, data_dir: Path) -> RawDataset:
    paths = [existing_file(given) for given in (settings.path, settings.test_path) if given]
    for path in paths:
        limits.check_file_size(path, limits.MOST_BYTES)
    options = FileOptions(
        sheet=settings.sheet,
        header=settings.header,
        encoding=settings.encoding,
        verbatim=settings.verbatim,
        spelling="dataset.{}={}",
    )
    tables = [open_table(paths[0], settings.targets, options)]
    if settings.test_path:
        options = replace(options, sheet=settings.test_sheet, sheet_key="test_sheet")
        names, is_numbered = tables[0].names, tables[0].is_numbered
        test = open_like(paths[1], names, is_numbered, options)
        tables.append(test.in_order([names] if is_numbered else []))
    return decided(partial(_dataset, [_load(table, settings) for table in tables]), settings)


def _load(table: Table, settings: TableSettings) -> tuple[Table, list[Column]]:
    for name in settings.targets:
        table.position(name, "dataset.target names")
    columns = limits.whole_columns(table)
    totals.refuse_labelled_totals(columns)
    if not settings.verbatim:
        totals.refuse_subtotals(columns)
    return table, columns


def _dataset(files: list[tuple[Table, list[Column]]], settings: TableSettings) -> RawDataset:
    table, columns = files[0]
    relations = find_relations(table, columns, settings)
    kinds, left_out = select_columns(table, columns, settings, relations.group)
    target_names = tuple(kind.name for kind in kinds[: len(settings.targets)])
    inputs = kinds[len(target_names) :]
    parts = [_read_part(*file, kinds, settings) for file in files]
    values = {name: np.concatenate([p.values[name] for p in parts]) for name in parts[0].values}
    if len(parts) == 2 and _are_alike(*parts):
        raise UsageError(
            "dataset.test_path has the very rows of dataset.path, so the scores would be those of "
            "the training rows. Name another file or dataset.test_sheet, or leave the key out."
        )
    ask_about_codes(values, kinds, settings)

    each = [_encode_targets(parts, kind, settings) for kind in kinds[: len(target_names)]]
    targets = side_by_side(dict(zip(target_names, each, strict=True)))
    places = np.concatenate([part.rows for part in parts])
    rows = Split(np.arange(len(places)), np.concatenate(targets.values), places)
    gap = _gap_column(table, inputs, parts[0], settings) if settings.split == "gap" else None
    count = len(targets.values[0])
    train = relations.of(rows.take(slice(count)), parts[0].in_file)
    if settings.weight:
        train = replace(train, weights=_row_weights(table, columns, parts[0], settings))
    if len(parts) == 2:
        test = rows.take(slice(count, None))
    else:
        train, test = _split(train, targets.task, None if gap is None else values[gap], settings)
    notes = [note for each, _ in files for note in each.notes]
    about_split = relations.notes(files[1][1] if len(files) == 2 else None, settings)
    paths = [Path(each.source) for each, _ in files]
    dataset = Dataset(
        name="table",
        task=targets.task,
        train=train,
        test=test,
        preprocessor=Preprocessor(
            class_names=targets.class_names,
            target_name=None if targets.names else target_names[0],
            target_names=targets.names,
            target_classes=targets.classes,
        ),
        files=tuple(identify(str(path.absolute()), path) for path in paths),
        notes=(*dict.fromkeys(notes), *targets.notes, *left_out, *about_split),
    )
    unlabelled = tuple(name for name in table.names if name not in target_names)
    layouts = (tuple(table.names), unlabelled, tuple(kind.name for kind in inputs))
    if settings.text:  # as it was typed, even where it looks like a missing value
        name = inputs[0].name
        own = (texts_of(*file, name)[part.in_file] for file, part in zip(files, parts, strict=True))
        values[name] = np.concatenate(list(own))
    encode = partial(
        encode_rows,
        values=values,
        kinds=inputs,
        layouts=layouts if table.is_numbered else (),
        gap=gap,
        time=relations.time,
        settings=settings,
    )

    def encoded(rows: Dataset) -> Dataset:
        rows = encode(replace(rows, row_parts=_row_parts(rows, parts[0].in_file)))
        classes = tuple(own.class_names for own in each)
        assert rows.preprocessor.encoding
        named = tuple(kinds[: len(target_names)])
        return rows.with_preprocessor(
            encoding=replace(rows.preprocessor.encoding, targets=named, target_classes=classes)
        )

    return RawDataset(dataset, settings.standardize, encode=encoded)


def _split(
    rows: Split, task: Task, gap: np.ndarray | None, settings: TableSettings
) -> tuple[Split, Split]:
    if gap is None:
        return set_test_rows_aside(rows, task, settings)
    inside = middle_rows(gap, rows_in_share("dataset.test_share", settings.test_share, len(rows)))
    return rows.take(np.flatnonzero(~inside)), rows.take(np.flatnonzero(inside))


def _row_weights(
    table: Table, columns: list[Column], part: _Part, settings: TableSettings
) -> np.ndarray:
    column = columns[table.position(str(settings.weight), "dataset.weight names")]
    kinds = [number_kind(column)]
    read_block, _ = value_reader(
        table, lambda: [columns], kinds, settings.missing, settings.decimal
    )
    weights = read_block(columns)[column.name][part.in_file]
    for bad in np.flatnonzero(~(weights >= 0)):
        raise UsageError(
            f"Column {column} has {column.describe(int(part.in_file[bad]))}, and a weight cannot "
            "be negative or missing. Correct it, or give 0 to leave the row out."
        )
    return weights


def _row_parts(dataset: Dataset, in_file: np.ndarray) -> dict[int, str]:
    """The inputs of `dataset` are still indices, of which those of a test file come last."""
    parts = {
        int(in_file[index]): part
        for part in ("train", "validation", "test")
        if (split := getattr(dataset, part)) is not None
        for index in split.inputs[split.inputs[:] < len(in_file)]
    }
    return dict(sorted(parts.items()))


def _read_part(
    table: Table, columns: list[Column], kinds: list[Kind], settings: TableSettings
) -> _Part:
    read_block, positions = value_reader(
        table, lambda: [columns], kinds, settings.missing, settings.decimal
    )
    values, target = read_block(columns), columns[positions[kinds[0].name]]
    totals.refuse_sums(values, columns)
    missing = [is_missing(values[kind.name]) for kind in kinds[: len(settings.targets)]]
    unlabelled = np.any(missing, axis=0)
    if unlabelled.all():
        raise UsageError(
            f"Column {target} has no values. Fill it in, or use `bdlrun predict` for rows "
            "without a target."
        )
    if unlabelled.any():
        skipped = target.take(np.flatnonzero(unlabelled).tolist())
        pairs = zip(kinds, missing, strict=False)
        cells = (
            columns[positions[k.name]].cells[i]
            for k, own in pairs
            for i in np.flatnonzero(own).tolist()
        )
        spellings = listed(map(quoted, sorted(set(map(as_text, cells)))))
        table.notes.append(
            f"Skipped {counted(len(skipped.rows), 'row')} of {Path(table.source).name} with a "
            f"missing target ({spellings}): row {listed(skipped.rows)}."
        )
    kept = np.flatnonzero(~unlabelled)
    targets = {
        k.name: columns[positions[k.name]].take(kept.tolist()) for k in kinds[: len(missing)]
    }
    return _Part({n: v[kept] for n, v in values.items()}, targets, kept)


def _are_alike(first: _Part, second: _Part) -> bool:
    return all(
        np.array_equal(column, second.values[name], equal_nan=column.dtype != object)
        for name, column in first.values.items()
    )


def _encode_targets(parts: list[_Part], kind: Kind, settings: TableSettings) -> Targets:
    columns, merged = [part.values[kind.name] for part in parts], ""
    labels: list[str] = []
    if isinstance(kind, CategoryInput):
        fitted, merged = kind.fit(pd.Series(columns[0])), spelling_note(kind, columns[0])
        labels, columns = fitted.categories, [_class_codes(part, fitted) for part in parts]
        remedy = "If it holds quantities, set dataset.task=regression; or merge classes"
        check_label_count(parts[0].targets[kind.name], set(labels), settings.max_categories, remedy)
    named = [
        (f"column {part.targets[kind.name]}", c) for part, c in zip(parts, columns, strict=True)
    ]
    try:
        targets = encode_targets(named, "classification" if labels else settings.task)
    except UsageError as error:
        # Only where the task is in doubt do quantities get past this.
        raise UndecidedError(str(error), ("task", "regression")) from error
    classes = tuple(labels) or targets.class_names
    summary = f"the classes {listed(map(quoted, classes), 12)}" if classes else "a quantity"
    note = f"Target: {quoted(kind.name)}, {summary}.{merged}"
    return Targets(targets.task, targets.values, classes, (note, *targets.notes))


def _class_codes(part: _Part, classes: CategoryInput) -> np.ndarray:
    found, column = classes.codes(pd.Series(part.values[classes.name])), part.targets[classes.name]
    if (found < 0).any():
        raise UsageError(
            f"Column {column} has {column.describe(int(found.argmin()))}, a class that "
            "the training file lacks. Correct it, or move some of its rows to the training file."
        )
    return found


def _gap_column(table: Table, inputs: list[Kind], part: _Part, settings: TableSettings) -> str:
    name = table.names[table.position(str(settings.gap_column), "dataset.gap_column names")]
    numbers = [kind.name for kind in inputs if isinstance(kind, NumberInput)]
    if name not in numbers:
        raise UsageError(
            f"dataset.gap_column={name} is not an input of numbers or dates. Choose from: "
            f"{listed(map(quoted, numbers), 30) or 'none'}."
        )
    missing = np.flatnonzero(is_missing(part.values[name])).tolist()
    if missing:
        raise UsageError(
            f"Column {quoted(name)} of {table.source} has no value in row "
            f"{listed(part.rows[i] for i in missing)}, so those lie neither inside the gap "
            "nor outside. Fill them in, or choose another dataset.gap_column."
        )
    return name
