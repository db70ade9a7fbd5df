"""`dataset=table`: from a user's file to training and test rows."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from bdlrun.data.dataset import Dataset, RawDataset, Split
from bdlrun.data.own.table import limits, totals
from bdlrun.data.own.table.cells import (
    Column,
    as_text,
    commonest_spellings,
    key,
    quoted,
)
from bdlrun.data.own.table.fitting import encode_rows, merged_spellings
from bdlrun.data.own.table.kinds import check_label_count
from bdlrun.data.own.table.selection import Selection, select_columns
from bdlrun.data.own.table.table import Table, open_table
from bdlrun.data.own.table.values import ValueReader, Values, is_missing
from bdlrun.data.own.targets import Targets, encode_targets
from bdlrun.data.provenance import identify
from bdlrun.data.reading import existing_file
from bdlrun.data.splitting import Purpose, generator, hold_out, middle_rows, rows_in_share
from bdlrun.errors import UsageError
from bdlrun.settings import TableSettings
from bdlrun.support.wording import counted, listed


@dataclass(frozen=True)
class _Part:
    """The rows of one file that have a target."""

    values: Values
    target: Column
    notes: list[str]


def read(settings: TableSettings, data_dir: Path) -> RawDataset:
    path = existing_file(str(settings.path))
    table, columns = _load(path, settings.sheet, "dataset.sheet=", settings)
    selection = select_columns(table, columns, settings)
    parts, paths = [_read_part(table, columns, selection, settings)], [path]
    if settings.test_path:
        paths.append(existing_file(settings.test_path))
        loaded = _load(paths[1], settings.test_sheet, "dataset.test_sheet=", settings)
        parts.append(_read_part(*loaded, selection, settings))
    values = {name: np.concatenate([p.values[name] for p in parts]) for name in parts[0].values}
    if len(parts) == 2 and _are_alike(*parts):
        raise UsageError(
            "dataset.test_path has the very rows of dataset.path, so the scores would be those of "
            "the training rows. Name another file or dataset.test_sheet, or leave the key out."
        )

    targets = _encode_targets(parts, selection.target.name, settings)
    rows = Split(np.arange(len(values[selection.target.name])), np.concatenate(targets.values))
    gap = _gap_column(table, selection, parts[0], settings) if settings.split == "gap" else None
    count = len(targets.values[0])
    if len(parts) == 2:
        train, test = rows.take(slice(count)), rows.take(slice(count, None))
    else:
        test_rows = rows_in_share("dataset.test_share", settings.test_share, count)
        if gap is None:
            random = generator(settings.seed, Purpose.TEST)
            train, test = hold_out(rows, test_rows, targets.task, random)
        else:
            inside = middle_rows(values[gap], test_rows)
            train, test = rows.take(np.flatnonzero(~inside)), rows.take(np.flatnonzero(inside))
    notes = [note for part in parts for note in part.notes]
    dataset = Dataset(
        name="table",
        task=targets.task,
        train=train,
        test=test,
        class_names=targets.class_names,
        target_name=selection.target.name,
        files=tuple(identify(str(path.absolute()), path) for path in paths),
        notes=(*dict.fromkeys(notes), *targets.notes, *selection.notes),
    )
    encode = partial(encode_rows, values=values, kinds=selection.inputs, gap=gap, settings=settings)
    return RawDataset(dataset, encode=encode)


def _load(
    path: Path, sheet: str | None, sheet_option: str, settings: TableSettings
) -> tuple[Table, list[Column]]:
    limits.check_file_size(path)
    table = open_table(path, [str(settings.target)], sheet, sheet_option)
    table.position(str(settings.target), "dataset.target names")
    columns = limits.whole_columns(table)
    totals.refuse_labelled_totals(columns)
    return table, columns


def _read_part(
    table: Table, columns: list[Column], selection: Selection, settings: TableSettings
) -> _Part:
    kinds = [selection.target, *selection.inputs]
    reader = ValueReader.fitting(
        table, [columns], kinds, settings.missing, settings.decimal, "dataset.decimal="
    )
    values, target = reader.read(columns), columns[reader.positions[0]]
    totals.refuse_sums(values, columns)
    unlabelled = is_missing(values[selection.target.name])
    if unlabelled.all():
        raise UsageError(
            f"Column {target} has no values. Fill it in, or use `bdlrun predict` for rows "
            "without a target."
        )
    notes = list(table.notes)
    if unlabelled.any():
        skipped = target.take(np.flatnonzero(unlabelled).tolist())
        spellings = listed(map(quoted, sorted(set(map(as_text, skipped.cells)))))
        notes.append(
            f"Skipped {counted(len(skipped.rows), 'row')} of {Path(table.source).name} with a "
            f"missing target ({spellings}): row {listed(skipped.rows)}."
        )
    kept = np.flatnonzero(~unlabelled)
    return _Part({n: v[kept] for n, v in values.items()}, target.take(kept.tolist()), notes)


def _are_alike(first: _Part, second: _Part) -> bool:
    return all(
        np.array_equal(column, second.values[name], equal_nan=column.dtype != object)
        for name, column in first.values.items()
    )


def _encode_targets(parts: list[_Part], name: str, settings: TableSettings) -> Targets:
    columns, spellings, merged = [part.values[name] for part in parts], {}, ""
    if columns[0].dtype == object:
        spellings, merged = commonest_spellings(columns[0]), merged_spellings(columns[0])
        remedy = "If it holds quantities, set dataset.task=regression; or merge classes"
        check_label_count(parts[0].target, set(spellings), settings.max_categories, remedy)
        codes = {label: code for code, label in enumerate(spellings)}
        columns = [_class_codes(part, name, codes) for part in parts]
    named = [(f"column {part.target}", c) for part, c in zip(parts, columns, strict=True)]
    targets = encode_targets(named, "classification" if spellings else settings.task)
    classes = tuple(spellings.values()) or targets.class_names
    summary = f"the classes {listed(map(quoted, classes), 12)}" if classes else "a quantity"
    note = f"Target: {quoted(name)}, {summary}.{merged}"
    return Targets(targets.task, targets.values, classes, (note, *targets.notes))


def _class_codes(part: _Part, name: str, codes: dict[str, int]) -> np.ndarray:
    found = np.array([codes.get(key(label), -1) for label in part.values[name]])
    if (found < 0).any():
        raise UsageError(
            f"Column {part.target} has {part.target.describe(int(found.argmin()))}, a class that "
            "the training file lacks. Correct it, or move some of its rows to the training file."
        )
    return found


def _gap_column(table: Table, selection: Selection, part: _Part, settings: TableSettings) -> str:
    name = table.names[table.position(str(settings.gap_column), "dataset.gap_column names")]
    numbers = [kind.name for kind in selection.inputs if kind.is_number]
    if name not in numbers:
        raise UsageError(
            f"dataset.gap_column={name} is not an input of numbers. Choose from: "
            f"{listed(map(quoted, numbers), 30) or 'none'}."
        )
    missing = np.flatnonzero(is_missing(part.values[name])).tolist()
    if missing:
        raise UsageError(
            f"Column {quoted(name)} of {table.source} has no value in row "
            f"{listed(part.target.rows[i] for i in missing)}, so those lie neither inside the gap "
            "nor outside. Fill them in, or choose another dataset.gap_column."
        )
    return name
