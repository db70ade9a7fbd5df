"""Reads new rows from an array, and brings them into the layout of the training rows."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from bdlrun.data.new_rows.array_files import open_array
from bdlrun.data.new_rows.batch import Batch, ReadOptions, batch_rows
from bdlrun.errors import UsageError
from bdlrun.preprocessing.preprocessor import Preprocessor

# Pixels are on another scale if they exceed the training pixels by this many times their range.
_RANGES_TOO_BRIGHT = 4
# Raw pixels reach at least this value, as those of the 8 x 8 digits do. Scaled ones do not.
_LEAST_RAW_WHITE = 16
# Resampling can leave pixels a little below zero. Lower ones have been standardised.
_LOWEST_RESAMPLED_PIXEL = -0.25
# Gives an array from its start, in pieces of at most the given number of rows.
Pieces = Callable[[int], Iterator[np.ndarray]]


def file_batches(path: Path, preprocessor: Preprocessor, options: ReadOptions) -> Iterator[Batch]:
    stored = open_array(path, options.name)
    return _batches(stored.pieces, stored.shape, str(stored), preprocessor)


def memory_batches(array: np.ndarray, name: str, preprocessor: Preprocessor) -> Iterator[Batch]:
    def pieces(rows: int) -> Iterator[np.ndarray]:
        return (array[start : start + rows] for start in range(0, len(array), rows))

    return _batches(pieces, array.shape, name, preprocessor)


def _batches(
    pieces: Pieces, shape: tuple[int, ...], name: str, preprocessor: Preprocessor
) -> Iterator[Batch]:
    layouts = preprocessor.layouts
    # A single row may come without an axis of rows.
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
    """Refuses bytes for a run on pixels from 0 to 1, and scaled pixels for a run on bytes."""
    if preprocessor.input_range is None:
        return
    low, high, is_whole = math.inf, -math.inf, True
    for part in parts:
        low, high = min(low, float(part.min())), max(high, float(part.max()))
        is_whole &= part.dtype.kind != "f" or bool((part == part.round()).all())
    trained_low, trained_high = preprocessor.input_range
    is_too_bright = trained_high + _RANGES_TOO_BRIGHT * (trained_high - trained_low) < high <= 255
    was_trained_on_raw = trained_low >= 0 and trained_high >= _LEAST_RAW_WHITE
    is_scaled = not is_whole and (high <= 1 or low < _LOWEST_RESAMPLED_PIXEL)
    if is_too_bright or (was_trained_on_raw and is_scaled):
        raise UsageError(
            f"The pixels of {name} run from {low:.4g} to {high:.4g}, and the raw training pixels "
            f"from {trained_low:.4g} to {trained_high:.4g}. Give them on that scale: bdlrun "
            "applies the run's standardisation itself."
        )
