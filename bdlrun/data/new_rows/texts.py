"""New rows from raw text, for a posterior fitted to IMDB or with a tokenizer."""

import logging
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from bdlrun.data import imdb
from bdlrun.data.new_rows.batch import Batch, ReadOptions, batch_rows
from bdlrun.data.new_rows.tables import file_options, kept_positions, row_labels
from bdlrun.data.own.table.cells import as_text, key, stripped, tidy
from bdlrun.data.own.table.files import open_like
from bdlrun.data.own.table.table import Table
from bdlrun.data.own.table.text import text_encoding, text_lines
from bdlrun.preprocessing.preprocessor import Preprocessor
from bdlrun.settings import data_folder

log = logging.getLogger(__name__)

# The word index was made from text with plain punctuation.
_PLAIN = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014\u2026", "''\"\"--.")


def text_batch(
    texts: Sequence[str], labels: dict[str, Any], preprocessor: Preprocessor, options: ReadOptions
) -> Batch:
    if preprocessor.tokenizer:
        rows = (tokenizer := preprocessor.tokenizer())(texts)
        notes = np.where(tokenizer.fill_their_length(rows), f"cut at {tokenizer.length} tokens", "")
        return Batch(rows, labels | {"note": notes.tolist()})
    plain = (tidy(stripped(text).translate(_PLAIN)) for text in texts)
    ids = imdb.encode_reviews(plain, data_folder(options.data_dir))
    notes = np.where(imdb.has_known_words(ids), "", "no known word").tolist()
    return Batch(ids, labels | {"note": notes})


def line_batches(path: Path, preprocessor: Preprocessor, options: ReadOptions) -> Iterator[Batch]:
    log.info("Each line of %s that is not blank was taken as one text.", path.name)
    lines = (pair for pair in enumerate(_lines(path, options), 1) if pair[1].strip())
    while block := list(islice(lines, batch_rows(preprocessor))):
        numbers, texts = zip(*block, strict=True)
        yield text_batch(texts, {"row": numbers}, preprocessor, options)


def folder_batches(
    files: Sequence[Path], root: Path, preprocessor: Preprocessor, options: ReadOptions
) -> Iterator[Batch]:
    for start in range(0, len(files), batch_rows(preprocessor)):
        paths = files[start : start + batch_rows(preprocessor)]
        texts = ["".join(_lines(path, options)) for path in paths]
        yield text_batch(
            texts, {"file": [p.relative_to(root).as_posix() for p in paths]}, preprocessor, options
        )


def file_batches(path: Path, preprocessor: Preprocessor, options: ReadOptions) -> Iterator[Batch]:
    wanted = [options.name] if options.name else _usual_columns(preprocessor)
    return table_batches(
        open_like(path, wanted, False, file_options(options)), preprocessor, options
    )


def table_batches(
    table: Table, preprocessor: Preprocessor, options: ReadOptions
) -> Iterator[Batch]:
    usual = _usual_columns(preprocessor)
    present = (name for name in usual if key(name) in map(key, table.names))
    name = options.name or next(present, usual[0])
    position = table.position(name, "should hold the texts (--name chooses another)")
    kept = kept_positions(table, options)
    for block in table.blocks(batch_rows(preprocessor)):
        texts = [as_text(cell) for cell in block[position].cells]
        yield text_batch(texts, row_labels(block, kept), preprocessor, options)
    for note in table.notes:
        log.info("%s", note)


def _usual_columns(preprocessor: Preprocessor) -> list[str]:
    return [preprocessor.columns.inputs[0].name] if preprocessor.columns else ["review", "text"]


def _lines(path: Path, options: ReadOptions) -> Iterator[str]:
    given = file_options(options)
    return text_lines(path, text_encoding(path, given), given)
