"""Chooses the reader for a file, a folder or a value that holds new rows.

The readers of tables and texts need pandas, so they are imported only for such inputs.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from bdlrun.core.network.named_inputs import described, like_parts, packed, parts_of
from bdlrun.core.rows import as_array, is_frame
from bdlrun.data import pictures
from bdlrun.data.new_rows import arrays, images
from bdlrun.data.new_rows.batch import Batch, ReadOptions, batch_rows
from bdlrun.data.reading import existing_file, files_below
from bdlrun.errors import UsageError
from bdlrun.preprocessing.preprocessor import Preprocessor


def value_batches(values: Any, preprocessor: Preprocessor, options: ReadOptions) -> Iterator[Batch]:
    """Reads a path, a data frame, an array, a tensor, named inputs or a list of texts."""
    if isinstance(values, str | Path):
        return _path_batches(Path(values).expanduser(), preprocessor, options)
    # A pandas Series is one row of a table, unless the run has a single input.
    is_table = preprocessor.columns is not None and not preprocessor.takes_text
    if hasattr(values, "to_frame") and is_table and preprocessor.input_shape != (1,):
        values = values.to_frame().T
    if is_frame(values) and (is_table or preprocessor.takes_text):
        return _table_batches(values, preprocessor, options)
    _refuse_keep(options)
    if preprocessor.takes_text and all(isinstance(item, str) for item in values) and len(values):
        from bdlrun.data.new_rows import texts

        return iter([texts.text_batch(list(values), {}, preprocessor, options)])
    if preprocessor.input_parts:
        return _named_batches(values, preprocessor)
    return arrays.memory_batches(as_array(values, "the input"), "The input", preprocessor)


def _path_batches(path: Path, preprocessor: Preprocessor, options: ReadOptions) -> Iterator[Batch]:
    suffix = None if path.is_dir() else existing_file(path).suffix.lower()
    if preprocessor.input_parts and not preprocessor.takes_text:
        raise UsageError(
            f"This run takes the inputs {described(preprocessor.input_parts)}, which no file "
            "holds. Give them in Python, to bdlrun.load(run).predict."
        )
    if suffix not in (None, ".npy", ".npz", *pictures.SUFFIXES):
        return _document_batches(path, preprocessor, options)
    _refuse_keep(options)
    if suffix is None:
        return _folder_batches(path, preprocessor, options)
    if suffix not in pictures.SUFFIXES:
        return arrays.file_batches(path, preprocessor, options)
    if not preprocessor.are_images:
        raise UsageError(f"{path} is an image, and this run was not fitted to images.")
    return images.image_batches([path], path.parent, preprocessor)


def _document_batches(
    path: Path, preprocessor: Preprocessor, options: ReadOptions
) -> Iterator[Batch]:
    """Reads a file that is no array and no picture: a table, or a text on each line."""
    from bdlrun.data.new_rows import tables, texts

    if preprocessor.takes_text and path.suffix.lower() in (".txt", ""):
        _refuse_keep(options)
        return texts.line_batches(path, preprocessor, options)
    if preprocessor.takes_text or preprocessor.columns is not None:
        return _table_batches(path, preprocessor, options)
    _refuse_keep(options)
    if preprocessor.vocabulary_size is not None:
        raise UsageError(
            f"This run takes token ids, and {path} is not an array. Save them as .npy."
        )
    return tables.unnamed_batches(path, preprocessor, options)


def _table_batches(table: Any, preprocessor: Preprocessor, options: ReadOptions) -> Iterator[Batch]:
    from bdlrun.data.new_rows import tables, texts

    read = texts.table_batches if preprocessor.takes_text else tables.batches
    return read(table, preprocessor, options)


def _named_batches(values: Any, preprocessor: Preprocessor) -> Iterator[Batch]:
    inputs = like_parts(values, preprocessor.input_parts, torch.zeros(0))
    if parts_of(inputs) != preprocessor.input_parts:
        raise UsageError(
            f"The run was fitted to the inputs {described(preprocessor.input_parts)}. Pad or "
            "convert yours to those, or use predict, which takes other lengths too."
        )
    rows, size = packed(inputs, preprocessor.input_parts), batch_rows(preprocessor)
    return (Batch(rows[first : first + size]) for first in range(0, len(rows), size))


def _folder_batches(
    folder: Path, preprocessor: Preprocessor, options: ReadOptions
) -> Iterator[Batch]:
    if not preprocessor.are_images and not preprocessor.takes_text:
        raise UsageError(f"{folder} is a folder, and this run takes a table or an array. Name one.")
    suffixes = pictures.SUFFIXES if preprocessor.are_images else (".txt",)
    files = files_below(folder, suffixes)
    if not files:
        raise UsageError(f"{folder} has no files that end in {', '.join(suffixes)}. Name another.")
    if preprocessor.are_images:
        return images.image_batches(files, folder, preprocessor)
    from bdlrun.data.new_rows import texts

    return texts.folder_batches(files, folder, preprocessor, options)


def _refuse_keep(options: ReadOptions) -> None:
    if options.keep:
        raise UsageError(
            "Only a table whose columns are matched by name has columns to keep. Leave --keep out."
        )
