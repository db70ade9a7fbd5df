"""New rows from an array, brought into the layout of the training rows."""

import logging
import math
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from bdlrun.core.wording import listed
from bdlrun.data.new_rows.array_files import open_array
from bdlrun.data.new_rows.batch import Batch, ReadOptions, batch_rows
from bdlrun.data.new_rows.tables import file_options
from bdlrun.data.own.table.limits import check_file_size
from bdlrun.data.own.table.matrix import as_matrix, open_matrix
from bdlrun.errors import UsageError
from bdlrun.preprocessing.preprocessor import Preprocessor

log = logging.getLogger(__name__)

_MOST_TEXT_BYTES = 50_000_000
Pieces = Callable[[int], Iterator[np.ndarray]]


def file_batches(path: Path, preprocessor: Preprocessor, options: ReadOptions) -> Iterator[Batch]:
    stored = open_array(path, options.name)
    return _batches(stored.pieces, stored.shape, str(stored), preprocessor)


def memory_batches(array: np.ndarray, name: str, preprocessor: Preprocessor) -> Iterator[Batch]:
    def pieces(rows: int) -> Iterator[np.ndarray]:
        return (array[start : start + rows] for start in range(0, len(array), rows))

    return _batches(pieces, array.shape, name, preprocessor)


def text_batches(path: Path, preprocessor: Preprocessor, options: ReadOptions) -> Iterator[Batch]:
    """For a run whose inputs have no names, so that columns count by position."""
    check_file_size(path, _MOST_TEXT_BYTES, "This run's inputs have no names: save them as .npy.")
    table, columns = open_matrix(path, file_options(options), decimal=options.decimal)
    if len(columns) != (inputs := math.prod(preprocessor.input_shape)):
        raise UsageError(
            f"{path} has {len(columns)} columns, and the run has {inputs} "
            "inputs without names. Give just those, in the order of training."
        )
    log.warning(
        "The run's inputs have no names, so the columns of %s were taken in order, from line %d.%s",
        path.name,
        columns[0].rows[0],
        "" if table.is_numbered else f" Check that training had: {listed(table.names, 30)}.",
    )
    return memory_batches(as_matrix(table, columns, options.decimal), str(path), preprocessor)


def _batches(
    pieces: Pieces, shape: tuple[int, ...], name: str, preprocessor: Preprocessor
) -> Iterator[Batch]:
    layouts = preprocessor.layouts
    is_single = shape[1:] not in layouts and shape in layouts and shape != ()
    if not is_single and (not shape or not shape[0] or shape[1:] not in layouts):
        raise UsageError(
            f"{name} has shape {list(shape)}, and the posterior was fitted to rows of shape "
            f"{list(preprocessor.input_shape)}. Give one or more such rows."
        )

    def arranged() -> Iterator[np.ndarray]:
        size = batch_rows(preprocessor)
        parts = iter([next(pieces(shape[0]))[None]]) if is_single else pieces(size)
        for number, part in enumerate(parts):
            yield preprocessor.checked(preprocessor.laid_out(part), name, number * size)

    if preprocessor.are_images:
        _check_pixel_scale(arranged(), name, preprocessor)
    return map(Batch, arranged())


def _check_pixel_scale(parts: Iterator[np.ndarray], name: str, preprocessor: Preprocessor) -> None:
    if preprocessor.input_range is None:
        return
    low, high, is_whole = math.inf, -math.inf, True
    for part in parts:
        low, high = min(low, float(part.min())), max(high, float(part.max()))
        is_whole &= part.dtype.kind != "f" or bool((part == part.round()).all())
    trained_low, trained_high = preprocessor.input_range
    is_too_bright = trained_high + 4 * (trained_high - trained_low) < high <= 255
    is_normalised = trained_low >= 0 and trained_high >= 16 and (high <= 1 or low < -0.25)
    if is_too_bright or (is_normalised and not is_whole):
        raise UsageError(
            f"The pixels of {name} run from {low:.4g} to {high:.4g}, and the raw training pixels "
            f"from {trained_low:.4g} to {trained_high:.4g}. Give them on that scale: bdlrun "
            "applies the run's standardisation itself."
        )
