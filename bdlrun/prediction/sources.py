"""Which reader takes which input."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bdlrun.data import pictures
from bdlrun.data.own.inputs import as_array
from bdlrun.data.own.table.table import table_of_frame
from bdlrun.data.reading import existing_file, files_below
from bdlrun.errors import UsageError
from bdlrun.prediction import arrays, images, reviews, tables
from bdlrun.prediction.batch import Batch, Expected, ReadOptions


def path_batches(path: Path, expected: Expected, options: ReadOptions) -> Iterator[Batch]:
    suffix = "/" if path.is_dir() else existing_file(path).suffix.lower()
    is_text = suffix not in ("/", ".npy", ".npz", *pictures.SUFFIXES)
    if is_text and expected.encoding is not None:
        return tables.file_batches(path, expected, options)
    if is_text and expected.dataset == "imdb" and suffix not in (".txt", ""):
        return reviews.file_batches(path, expected, options)
    _refuse_keep(options)
    if path.is_dir():
        return _folder_batches(path, expected, options)
    if suffix in pictures.SUFFIXES:
        if not expected.are_images:
            raise UsageError(f"{path} is an image, and this run was not fitted to images.")
        return images.image_batches([path], path.parent, expected)
    if not is_text:
        return arrays.file_batches(path, expected, options)
    if expected.dataset == "imdb":
        return reviews.line_batches(path, expected, options)
    if expected.vocabulary_size is not None:
        raise UsageError(
            f"This run takes token ids, and {path} is not an array. Save them as .npy."
        )
    return arrays.text_batches(path, expected, options)


def value_batches(values: Any, expected: Expected, options: ReadOptions) -> Iterator[Batch]:
    """From a path, a data frame, an array, a tensor, or for IMDB a list of reviews."""
    if isinstance(values, str | Path):
        return path_batches(Path(values).expanduser(), expected, options)
    takes_reviews = expected.dataset == "imdb"
    if hasattr(values, "to_frame") and expected.encoding is not None and expected.shape != (1,):
        values = values.to_frame().T  # one row of a data frame
    if hasattr(values, "columns") and (expected.encoding is not None or takes_reviews):
        reader = reviews if takes_reviews else tables
        return reader.table_batches(table_of_frame(values), expected, options)
    _refuse_keep(options)
    if takes_reviews and all(isinstance(item, str) for item in values) and len(values):
        return iter([reviews.review_batch(list(values), {}, options)])
    return arrays.memory_batches(as_array(values, "the input"), "The input", expected)


def _folder_batches(folder: Path, expected: Expected, options: ReadOptions) -> Iterator[Batch]:
    if not expected.are_images and expected.dataset != "imdb":
        raise UsageError(f"{folder} is a folder, and this run takes a table or an array. Name one.")
    suffixes = pictures.SUFFIXES if expected.are_images else (".txt",)
    files = files_below(folder, suffixes)
    if not files:
        raise UsageError(f"{folder} has no files that end in {', '.join(suffixes)}. Name another.")
    if expected.are_images:
        return images.image_batches(files, folder, expected)
    return reviews.folder_batches(files, folder, expected, options)


def _refuse_keep(options: ReadOptions) -> None:
    if options.keep:
        raise UsageError(
            "Only a table whose columns are matched by name has columns to keep. Leave --keep out."
        )
