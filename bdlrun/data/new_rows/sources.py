"""Which reader takes which input."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from bdlrun.core.network.named_inputs import described, like_parts, packed, parts_of
from bdlrun.data import pictures
from bdlrun.data.new_rows import arrays, images, tables, texts
from bdlrun.data.new_rows.batch import Batch, Expected, ReadOptions
from bdlrun.data.own.inputs import as_array
from bdlrun.data.own.table.table import table_of_frame
from bdlrun.data.reading import existing_file, files_below
from bdlrun.errors import UsageError


def path_batches(path: Path, expected: Expected, options: ReadOptions) -> Iterator[Batch]:
    suffix = "/" if path.is_dir() else existing_file(path).suffix.lower()
    is_text = suffix not in ("/", ".npy", ".npz", *pictures.SUFFIXES)
    if expected.parts and not expected.takes_text:
        raise UsageError(
            f"This run takes the inputs {described(expected.parts)}, which no file holds. Give "
            "them in Python, to bdlrun.load(run).predict."
        )
    if is_text and expected.encoding is not None and not expected.takes_text:
        return tables.file_batches(path, expected, options)
    if is_text and expected.takes_text and suffix not in (".txt", ""):
        return texts.file_batches(path, expected, options)
    _refuse_keep(options)
    if path.is_dir():
        return _folder_batches(path, expected, options)
    if suffix in pictures.SUFFIXES:
        if not expected.are_images:
            raise UsageError(f"{path} is an image, and this run was not fitted to images.")
        return images.image_batches([path], path.parent, expected)
    if not is_text:
        return arrays.file_batches(path, expected, options)
    if expected.takes_text:
        return texts.line_batches(path, expected, options)
    if expected.vocabulary_size is not None:
        raise UsageError(
            f"This run takes token ids, and {path} is not an array. Save them as .npy."
        )
    return arrays.text_batches(path, expected, options)


def value_batches(values: Any, expected: Expected, options: ReadOptions) -> Iterator[Batch]:
    """From a path, a data frame, an array, a tensor, named inputs or a list of texts."""
    if isinstance(values, str | Path):
        return path_batches(Path(values).expanduser(), expected, options)
    if (
        hasattr(values, "to_frame")
        and expected.encoding
        and not expected.takes_text
        and expected.shape != (1,)
    ):
        values = values.to_frame().T  # one row of a data frame
    if hasattr(values, "columns") and (expected.encoding is not None or expected.takes_text):
        reader = texts if expected.takes_text else tables
        return reader.table_batches(table_of_frame(values), expected, options)
    _refuse_keep(options)
    if expected.takes_text and all(isinstance(item, str) for item in values) and len(values):
        return iter([texts.text_batch(list(values), {}, expected, options)])
    if expected.parts:
        return _named_batches(values, expected)
    return arrays.memory_batches(as_array(values, "the input"), "The input", expected)


def _named_batches(values: Any, expected: Expected) -> Iterator[Batch]:
    inputs = like_parts(values, expected.parts, torch.zeros(0))
    if parts_of(inputs) != expected.parts:
        raise UsageError(
            f"The run was fitted to the inputs {described(expected.parts)}. Pad or convert yours "
            "to those, or use predict, which takes other lengths too."
        )
    rows, size = packed(inputs, expected.parts), expected.batch_rows
    return (Batch(rows[first : first + size]) for first in range(0, len(rows), size))


def _folder_batches(folder: Path, expected: Expected, options: ReadOptions) -> Iterator[Batch]:
    if not expected.are_images and not expected.takes_text:
        raise UsageError(f"{folder} is a folder, and this run takes a table or an array. Name one.")
    suffixes = pictures.SUFFIXES if expected.are_images else (".txt",)
    files = files_below(folder, suffixes)
    if not files:
        raise UsageError(f"{folder} has no files that end in {', '.join(suffixes)}. Name another.")
    if expected.are_images:
        return images.image_batches(files, folder, expected)
    return texts.folder_batches(files, folder, expected, options)


def _refuse_keep(options: ReadOptions) -> None:
    if options.keep:
        raise UsageError(
            "Only a table whose columns are matched by name has columns to keep. Leave --keep out."
        )
