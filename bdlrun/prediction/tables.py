"""New rows from a table, their columns matched by name."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bdlrun.data.own.table.cells import Column, as_text, quoted
from bdlrun.data.own.table.encoding import CategoryInput, NumberInput, TableEncoding
from bdlrun.data.own.table.table import Table, open_table
from bdlrun.data.own.table.values import ValueReader
from bdlrun.errors import UsageError
from bdlrun.prediction.batch import Batch, Expected, ReadOptions
from bdlrun.support.wording import counted, listed

log = logging.getLogger(__name__)

_EXAMPLES = 8
_OUTPUT_NAMES = (
    *("prediction", "std", "lower", "upper", "row", "note"),
    *("uncertainty", "data_uncertainty", "model_uncertainty"),
)


def file_batches(path: Path, expected: Expected, options: ReadOptions) -> Iterator[Batch]:
    assert expected.encoding is not None
    names = [column.name for column in expected.encoding.inputs]
    return table_batches(open_table(path, names, options.sheet, "--sheet "), expected, options)


def table_batches(table: Table, expected: Expected, options: ReadOptions) -> Iterator[Batch]:
    """Reads the table twice, so that its decimal marks do not depend on where a batch ends."""
    encoding, size = expected.encoding, expected.batch_rows
    assert encoding is not None
    kinds, kept = [column.kind for column in encoding.inputs], kept_positions(table, options)
    reader = ValueReader.fitting(
        table, table.blocks(size), kinds, encoding.missing, options.decimal, "--decimal "
    )
    used = {*reader.positions, *kept}
    unused = [quoted(name) for i, name in enumerate(table.names) if name and i not in used]
    for note in [*table.notes, *([f"Not used: {listed(unused, 30)}."] if unused else [])]:
        log.info("%s", note)
    stand_ins = _StandIns(encoding)
    for block in table.blocks(size):
        values = reader.read(block)
        features, filled = encoding.encode(values)
        notes: list[list[str]] = [[] for _ in features]
        for column, position in zip(encoding.inputs, reader.positions, strict=True):
            for index in np.flatnonzero(filled[column.name]).tolist():
                value = values[column.name][index]
                notes[index].append(stand_ins.record(column, value, block[position], index))
        yield Batch(features, row_labels(block, kept) | {"note": ["; ".join(n) for n in notes]})
    stand_ins.warn()


def kept_positions(table: Table, options: ReadOptions) -> list[int]:
    return [table.position(name, "is to be kept") for name in options.keep]


def row_labels(block: list[Column], kept: Sequence[int]) -> dict[str, Sequence[Any]]:
    labels: dict[str, Sequence[Any]] = {}
    for column in (block[position] for position in kept):
        is_taken = column.name in _OUTPUT_NAMES or column.name.startswith("prob_")
        labels["input_" * is_taken + column.name] = [as_text(cell) for cell in column.cells]
    return labels | {"row": block[0].rows}


class _StandIns:
    """Counts the cells whose place a training median or an average category takes."""

    def __init__(self, encoding: TableEncoding) -> None:
        self._encoding = encoding
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, list[str]] = {column.name: [] for column in encoding.inputs}

    def record(
        self, column: NumberInput | CategoryInput, value: Any, cells: Column, index: int
    ) -> str:
        """The note for this row."""
        self._counts[column.name] += 1
        if isinstance(column, NumberInput) and column.fill is None:
            raise UsageError(
                f"Column {cells} has no value in row {cells.rows[index]}, and only a run with "
                "dataset=table knows what to fill in. Give a number."
            )
        if isinstance(column, NumberInput):
            return f"missing {column.name}"
        examples, shown = self._examples[column.name], quoted(value) if value else "missing"
        if shown not in examples and len(examples) < _EXAMPLES:
            examples.append(shown)
        return f"unseen {column.name}: {value}" if value else f"missing {column.name}"

    def warn(self) -> None:
        for column in self._encoding.inputs:
            if not self._counts[column.name]:
                continue
            name, rows = quoted(column.name), counted(self._counts[column.name], "row")
            if isinstance(column, NumberInput):
                log.warning("%s is missing in %s, filled with %.6g.", name, rows, column.fill)
            else:
                log.warning(
                    "%s has categories unseen in training in %s, such as %s. An average category "
                    "stands in, so the uncertainty of these rows may be too low.",
                    name,
                    rows,
                    ", ".join(self._examples[column.name]),
                )
