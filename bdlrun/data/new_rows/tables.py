"""Reads new rows from a table as the training table was read, with or without their targets.

This imports pandas, so the modules that every run needs import it only when they meet a table.
"""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bdlrun.checks import one_of
from bdlrun.core.wording import counted, listed
from bdlrun.data.dataset import Split
from bdlrun.data.new_rows.arrays import memory_batches
from bdlrun.data.new_rows.batch import Batch, ReadOptions, batch_rows
from bdlrun.data.own.table import checks, facts, source
from bdlrun.data.own.table.cells import named, quoted
from bdlrun.data.own.table.formats import FileOptions
from bdlrun.data.own.table.notes import listed_labels
from bdlrun.data.own.table.table import Table, open_like, table_of_frame
from bdlrun.data.own.table.values import Parser, as_matrix, open_matrix, parse, texts_of
from bdlrun.errors import UsageError
from bdlrun.preprocessing.columns import (
    CategoryInput,
    Kind,
    NumberInput,
    TableEncoding,
    label_key,
    shown,
)
from bdlrun.preprocessing.preprocessor import Preprocessor
from bdlrun.settings.dataset import HEADER_CHOICES

log = logging.getLogger(__name__)

# A warning names at most this many of a column's unseen labels.
_MOST_EXAMPLES = 8
# A batch of a wider table has so few rows that the fixed cost of parsing a column would outweigh
# its cells. So one more batch is parsed at a time for each so many columns.
_COLUMNS_TO_A_BATCH = 1000
# A file whose columns count by position is held in memory as a whole.
_MOST_BYTES_WITHOUT_NAMES = 50_000_000
# A kept column with one of these names would collide with a column of the predictions.
_OUTPUT_NAMES = (
    *("prediction", "std", "lower", "upper", "row", "note"),
    *("uncertainty", "data_uncertainty", "model_uncertainty"),
)
_PANDAS_LOSES_NONE = (
    " Training had the label 'None', which pandas reads as missing. If these rows came through "
    "pandas, read them with keep_default_na=False."
)


def file_options(options: ReadOptions) -> FileOptions:
    header = str(options.header).lower()
    one_of("header", header, HEADER_CHOICES)
    return FileOptions(
        sheet=options.sheet, header=header, encoding=options.encoding, syntax="--{} {}"
    )


def open_rows(
    given: Path | pd.DataFrame,
    names: Sequence[str],
    layouts: Sequence[Sequence[str]],
    options: ReadOptions,
) -> Table:
    """Opens a file or a data frame that should have the named columns, or one of the layouts."""
    if isinstance(given, Path):
        return open_like(given, names, layouts, file_options(options))
    return table_of_frame(given).in_order(layouts)


def batches(
    given: Path | pd.DataFrame, preprocessor: Preprocessor, options: ReadOptions
) -> Iterator[Batch]:
    """Gives the rows in bounded memory, with a note on each row that needed a stand-in."""
    encoding, size = preprocessor.columns, batch_rows(preprocessor)
    assert encoding is not None
    table = open_rows(given, [kind.name for kind in encoding.inputs], encoding.layouts, options)
    kept = kept_positions(table, options)
    # The parser goes through the table first. One that fits in a single block is read only once.
    block_rows = size * math.ceil(len(encoding.inputs) / _COLUMNS_TO_A_BATCH)
    head = list(islice(table.blocks(block_rows), 2))
    blocks = partial(iter, head) if len(head) < 2 else partial(table.blocks, block_rows)
    fact_kinds = _given_facts(table, encoding)
    kinds = [*fact_kinds.values(), *encoding.inputs]
    parser = Parser(table, blocks, kinds, encoding.missing, options.decimal)
    for note in table.notes:
        log.info("%s", note.text)
    used = {*parser.positions.values(), *kept}
    if unused := [quoted(name) for i, name in enumerate(table.names) if name and i not in used]:
        log.info("Not used: %s.", listed(unused, 30))
    stand_ins = _StandIns(encoding)
    for cells in blocks():
        values = parser(cells)
        labels = row_labels(cells, kept) | {"note": stand_ins.row_notes(values)}
        inputs, known = encoding.transform(values), facts.facts_in(values, fact_kinds)
        for start in range(0, len(inputs), size):
            rows = slice(start, start + size)
            yield Batch(
                inputs[rows],
                {name: column[rows] for name, column in labels.items()},
                {fact: column[rows] for fact, column in known.items()},
            )
    stand_ins.warn()


def _given_facts(table: Table, encoding: TableEncoding) -> dict[str, Kind]:
    """Finds the facts that change a prediction. New rows need not have them."""
    names = set(map(label_key, table.names))
    return {
        fact: kind
        for fact, kind in encoding.facts.items()
        if fact != "event" and label_key(kind.name) in names
    }


def facts_of_frame(frame: pd.DataFrame, encoding: TableEncoding) -> dict[str, np.ndarray]:
    """Gives the `facts` that the batches of this data frame would have."""
    table = table_of_frame(frame).in_order(encoding.layouts)
    if not (kinds := _given_facts(table, encoding)):
        return {}
    cells = next(table.blocks(len(frame)))
    return facts.facts_in(parse(table, cells, [*kinds.values()], encoding.missing, "auto"), kinds)


def labelled_rows(path: Path, preprocessor: Preprocessor, options: ReadOptions | None) -> Split:
    """Reads the rows that have targets, as those of dataset.test_path are read.

    There are no `options` for a file of `shifts`, so a message then asks for a plainer file.
    """
    encoding = preprocessor.encoding
    assert encoding is not None
    checks.check_file_size(path)
    names = [kind.name for kind in encoding.labelled]
    # Only the first layout has the targets.
    layouts = encoding.layouts[:1]
    table = open_like(path, names, layouts, file_options(options) if options else FileOptions())
    file = source.File(table, checks.checked_cells(table))
    values = source.labelled_values(file, encoding, options.decimal if options else "auto")
    if skipped := len(file.cells) - len(values):
        log.warning("Skipped %s of %s without a target.", counted(skipped, "row"), path.name)
    columns = [
        source.class_codes(values[kind.name], kind, classes) if classes else values[kind.name]
        for kind, classes in zip(encoding.targets, encoding.target_classes, strict=True)
    ]
    targets = np.stack(columns, 1) if len(columns) > 1 else np.array(columns[0])
    known = source.labelled_facts(values, encoding)
    if preprocessor.tokenizer:
        tokens = preprocessor.tokenizer()(source.texts(file, encoding, values))
        return Split(tokens, targets, facts=known)
    if filled := [k.name for k in encoding.inputs if k.needs_stand_in(values[k.name]).any()]:
        message = "%s has missing or unseen values in %s, which were filled in."
        log.warning(message, path.name, listed(filled))
    return Split(encoding.transform(values), targets, facts=known)


def unnamed_batches(
    path: Path, preprocessor: Preprocessor, options: ReadOptions
) -> Iterator[Batch]:
    """Takes the columns by position, for a run whose inputs have no names."""
    remedy = "This run's inputs have no names: save them as .npy."
    checks.check_file_size(path, _MOST_BYTES_WITHOUT_NAMES, remedy)
    table, cells = open_matrix(path, options=file_options(options), decimal=options.decimal)
    if len(cells.columns) != (inputs := math.prod(preprocessor.input_shape)):
        raise UsageError(
            f"{path} has {len(cells.columns)} columns, and the run has {inputs} inputs without "
            "names. Give just those, in the order of training."
        )
    log.warning(
        "The run's inputs have no names, so the columns of %s were taken in order, from line %d.%s",
        path.name,
        cells.index[0],
        "" if table.is_numbered else f" Check that training had: {listed(table.names, 30)}.",
    )
    return memory_batches(as_matrix(table, cells, options.decimal), str(path), preprocessor)


def kept_positions(table: Table, options: ReadOptions) -> list[int]:
    return [table.position(name, "is to be kept") for name in options.keep]


def row_labels(cells: pd.DataFrame, kept: Sequence[int]) -> dict[str, Sequence[Any]]:
    """Returns the output columns that say which row is which: the kept ones, and its number."""
    labels: dict[str, Sequence[Any]] = {}
    for column in (cells.iloc[:, position] for position in kept):
        is_taken = column.name in _OUTPUT_NAMES or column.name.startswith("prob_")
        labels[f"input_{column.name}" if is_taken else column.name] = texts_of(column)
    return labels | {"row": cells.index.tolist()}


class _StandIns:
    """Counts the missing values and unseen labels of a table, batch by batch."""

    def __init__(self, encoding: TableEncoding) -> None:
        self._kinds = encoding.inputs
        self._rows: Counter[str] = Counter()
        self._examples: dict[str, list[str]] = defaultdict(list)

    def row_notes(self, values: pd.DataFrame) -> list[str]:
        notes = defaultdict(list)
        for kind in self._kinds:
            column = values[kind.name]
            if len(positions := np.flatnonzero(kind.needs_stand_in(column))):
                labels = self._record(kind, column.iloc[positions])
                for position, label in zip(positions.tolist(), labels, strict=True):
                    note = f"unseen {kind.name}: {label}" if label else f"missing {kind.name}"
                    notes[position].append(note)
        return ["; ".join(notes.get(position, ())) for position in range(len(values))]

    def _record(self, kind: Kind, column: pd.Series) -> list[str]:
        """Counts these rows, and returns the label of each, which is "" for a missing value."""
        if isinstance(kind, NumberInput) and kind.fill is None:
            raise UsageError(
                f"Column {named(column)} has no value in row {column.index[0]}, and only a run "
                "with dataset=table knows what to fill in. Give a number."
            )
        labels = column.to_numpy(object, na_value="").tolist()
        self._rows[kind.name] += len(labels)
        examples = dict.fromkeys([*self._examples[kind.name], *labels])
        self._examples[kind.name] = list(examples)[:_MOST_EXAMPLES]
        return labels

    def warn(self) -> None:
        for kind in (kind for kind in self._kinds if self._rows[kind.name]):
            name, rows = quoted(kind.name), counted(self._rows[kind.name], "row")
            if isinstance(kind, CategoryInput):
                log.warning(
                    "%s has categories unseen in training in %s, such as %s. An average category "
                    "stands in, so the uncertainty of these rows may be too low.%s",
                    name,
                    rows,
                    listed_labels(self._examples[kind.name]),
                    _PANDAS_LOSES_NONE if self._may_have_lost_none(kind) else "",
                )
            else:
                fill = shown(kind, kind.fill)
                log.warning("%s is missing in %s, filled with %s.", name, rows, fill)

    def _may_have_lost_none(self, kind: CategoryInput) -> bool:
        return "" in self._examples[kind.name] and "None" in kind.categories
