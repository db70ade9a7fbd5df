"""New rows from a table, their columns matched by name."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bdlrun import checks
from bdlrun.core.wording import counted, listed
from bdlrun.data.new_rows.batch import Batch, ReadOptions, batch_rows
from bdlrun.data.own.table.cells import Column, as_text, quoted
from bdlrun.data.own.table.files import open_like
from bdlrun.data.own.table.fitting import listed_labels, shown
from bdlrun.data.own.table.options import FileOptions
from bdlrun.data.own.table.table import Table
from bdlrun.data.own.table.values import value_reader
from bdlrun.errors import UsageError
from bdlrun.preprocessing.columns import CategoryInput, Kind, NumberInput
from bdlrun.preprocessing.preprocessor import Preprocessor
from bdlrun.settings.dataset import HEADER_CHOICES

log = logging.getLogger(__name__)

_EXAMPLES = 8
_OUTPUT_NAMES = (
    *("prediction", "std", "lower", "upper", "row", "note"),
    *("uncertainty", "data_uncertainty", "model_uncertainty"),
)


def file_options(options: ReadOptions) -> FileOptions:
    header = str(options.header).lower()
    checks.one_of("header", header, HEADER_CHOICES)
    return FileOptions(
        sheet=options.sheet, header=header, encoding=options.encoding, spelling="--{} {}"
    )


def file_batches(path: Path, preprocessor: Preprocessor, options: ReadOptions) -> Iterator[Batch]:
    assert preprocessor.columns is not None
    names = [column.name for column in preprocessor.columns.inputs]
    table = open_like(path, names, bool(preprocessor.columns.layouts), file_options(options))
    return table_batches(table, preprocessor, options)


def table_batches(
    table: Table, preprocessor: Preprocessor, options: ReadOptions
) -> Iterator[Batch]:
    """Reads the table twice, so that how it is read does not depend on where a batch ends."""
    encoding, size = preprocessor.columns, batch_rows(preprocessor)
    assert encoding is not None
    table = table.in_order(encoding.layouts)
    kinds, kept = encoding.inputs, kept_positions(table, options)
    read, positions = value_reader(
        table, lambda: table.blocks(size), kinds, encoding.missing, options.decimal
    )
    used = {*positions.values(), *kept}
    unused = [quoted(name) for i, name in enumerate(table.names) if name and i not in used]
    for note in [*table.notes, *([f"Not used: {listed(unused, 30)}."] if unused else [])]:
        log.info("%s", note)
    stand_ins: Counter[str] = Counter()
    examples: dict[str, list[str]] = defaultdict(list)
    for block in table.blocks(size):
        values = read(block)
        features, filled = encoding.encode(values)
        notes: list[list[str]] = [[] for _ in features]
        for column in encoding.inputs:
            name = column.name
            for index in np.flatnonzero(filled[name]).tolist():
                if isinstance(column, NumberInput) and column.fill is None:
                    raise UsageError(
                        f"Column {block[positions[name]]} has no value in row "
                        f"{block[0].rows[index]}, and only a run with dataset=table knows what to "
                        "fill in. Give a number."
                    )
                label = values[name][index] if isinstance(column, CategoryInput) else ""
                notes[index].append(f"unseen {name}: {label}" if label else f"missing {name}")
                stand_ins[name] += 1
                examples[name] = [*dict.fromkeys([*examples[name], label])][:_EXAMPLES]
        yield Batch(features, row_labels(block, kept) | {"note": ["; ".join(n) for n in notes]})
    for column in encoding.inputs:
        if stand_ins[column.name]:
            _warn_of_stand_ins(column, stand_ins[column.name], examples[column.name])


def kept_positions(table: Table, options: ReadOptions) -> list[int]:
    return [table.position(name, "is to be kept") for name in options.keep]


def row_labels(block: list[Column], kept: Sequence[int]) -> dict[str, Sequence[Any]]:
    labels: dict[str, Sequence[Any]] = {}
    for column in (block[position] for position in kept):
        is_taken = column.name in _OUTPUT_NAMES or column.name.startswith("prob_")
        name = f"input_{column.name}" if is_taken else column.name
        labels[name] = [as_text(cell) for cell in column.cells]
    return labels | {"row": block[0].rows}


def _warn_of_stand_ins(column: Kind, count: int, labels: list[str]) -> None:
    name, rows = quoted(column.name), counted(count, "row")
    if isinstance(column, NumberInput):
        log.warning("%s is missing in %s, filled with %s.", name, rows, shown(column, column.fill))
    else:
        log.warning(
            "%s has categories unseen in training in %s, such as %s. An average category stands "
            "in, so the uncertainty of these rows may be too low.",
            name,
            rows,
            listed_labels(labels),
        )
