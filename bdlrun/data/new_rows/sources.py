"""Which reader takes which input."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from bdlrun.core.network.named_inputs import described, like_parts, packed, parts_of
from bdlrun.core.rows import as_array
from bdlrun.data import pictures
from bdlrun.data.new_rows import arrays, images, tables, texts
from bdlrun.data.new_rows.batch import Batch, ReadOptions, batch_rows
from bdlrun.data.own.table.table import table_of_frame
from bdlrun.data.reading import existing_file, files_below
from bdlrun.errors import UsageError
from bdlrun.preprocessing.preprocessor import Preprocessor


def path_batches(path: Path, preprocessor: Preprocessor, options: ReadOptions) -> Iterator[Batch]:
    suffix = "/" if path.is_dir() else existing_file(path).suffix.lower()
    is_text = suffix not in ("/", ".npy", ".npz", *pictures.SUFFIXES)
    if preprocessor.input_parts and not preprocessor.takes_text:
        raise UsageError(
            f"This run takes the inputs {described(preprocessor.input_parts)}, which no file "
            "holds. Give them in Python, to bdlrun.load(run).predict."
        )
    if is_text and preprocessor.columns is not None and not preprocessor.takes_text:
        return tables.file_batches(path, preprocessor, options)
    if is_text and preprocessor.takes_text and suffix not in (".txt", ""):
        return texts.file_batches(path, preprocessor, options)
    _refuse_keep(options)
    if path.is_dir():
        return _folder_batches(path, preprocessor, options)
    if suffix in pictures.SUFFIXES:
        if not preprocessor.are_images:
            raise UsageError(f"{path} is an image, and this run was not fitted to images.")
        return images.image_batches([path], path.parent, preprocessor)
    if not is_text:
        return arrays.file_batches(path, preprocessor, options)
    if preprocessor.takes_text:
        return texts.line_batches(path, preprocessor, options)
    if preprocessor.vocabulary_size is not None:
        raise UsageError(
            f"This run takes token ids, and {path} is not an array. Save them as .npy."
        )
    return arrays.text_batches(path, preprocessor, options)


def value_batches(values: Any, preprocessor: Preprocessor, options: ReadOptions) -> Iterator[Batch]:
    """From a path, a data frame, an array, a tensor, named inputs or a list of texts."""
    if isinstance(values, str | Path):
        return path_batches(Path(values).expanduser(), preprocessor, options)
    if (
        hasattr(values, "to_frame")
        and preprocessor.columns
        and not preprocessor.takes_text
        and preprocessor.input_shape != (1,)
    ):
        values = values.to_frame().T  # one row of a data frame
    if hasattr(values, "columns") and (preprocessor.columns is not None or preprocessor.takes_text):
        reader = texts if preprocessor.takes_text else tables
        return reader.table_batches(table_of_frame(values), preprocessor, options)
    _refuse_keep(options)
    if preprocessor.takes_text and all(isinstance(item, str) for item in values) and len(values):
        return iter([texts.text_batch(list(values), {}, preprocessor, options)])
    if preprocessor.input_parts:
        return _named_batches(values, preprocessor)
    return arrays.memory_batches(as_array(values, "the input"), "The input", preprocessor)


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
    return texts.folder_batches(files, folder, preprocessor, options)


def _refuse_keep(options: ReadOptions) -> None:
    if options.keep:
        raise UsageError(
            "Only a table whose columns are matched by name has columns to keep. Leave --keep out."
        )
