"""From a user's array to the layout of `Split.inputs`."""

from numbers import Real
from typing import Any

import numpy as np

from bdlrun.data.reading import channels_first
from bdlrun.errors import UsageError

_MOST_COLOUR_CHANNELS = 4


def arrange_inputs(array: np.ndarray, name: str, as_given: bool = False) -> np.ndarray:
    """Finite vectors, images `[rows, channels, height, width]`, or rows left `as_given`."""
    if array.dtype.kind not in "biuf":
        raise UsageError(f"{name} holds {array.dtype}, not real numbers. Encode it as numbers.")
    if not array.ndim or (array.ndim > 4 and not as_given) or array.size == 0:
        raise UsageError(
            f"{name} has shape {list(array.shape)}. Give one or more rows, as [rows, features], "
            "[rows, height, width], or images with their channels first or last."
        )
    require_finite(array, name)
    if array.dtype not in (np.uint8, np.float32):
        array = array.astype(np.uint8 if array.dtype == bool else np.float64)
    if as_given:
        return np.ascontiguousarray(array)
    if array.ndim in (1, 3):
        array = array[:, None]
    elif _is_channels_last(array.shape):
        array = channels_first(array)
    return np.ascontiguousarray(array)


def arrange_token_ids(array: np.ndarray, name: str, vocabulary_size: int) -> np.ndarray:
    """Token ids `[rows, length]`, all inside the vocabulary."""
    if array.dtype.kind not in "iu" or array.ndim != 2 or array.size == 0:
        raise UsageError(
            f"{name} holds {array.dtype} of shape {list(array.shape)}. Give token ids as whole "
            "numbers, [rows, length]."
        )
    if array.min() < 0 or array.max() >= vocabulary_size:
        raise UsageError(
            f"{name} has token ids from {array.min()} to {array.max()}, outside a vocabulary of "
            f"{vocabulary_size}. Give ids from 0 to {vocabulary_size - 1}."
        )
    return np.ascontiguousarray(array, np.int64)


def as_array(values: Any, name: str) -> np.ndarray:
    """From an array, a tensor on any device, a pandas object or nested lists."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        # NumPy lacks bfloat16.
        values = values.float() if values.is_floating_point() and values.itemsize < 4 else values
        return np.asarray(values.numpy())
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise UsageError(f"The rows of {name} differ in length. Give them one shape.") from error
    # pandas hands out text, and columns of mixed types, as Python objects.
    if array.dtype == object and all(
        isinstance(item, str | Real | np.bool_) for item in array.flat
    ):
        return np.array(array.tolist())
    return array


def is_rearranged(shape: tuple[int, ...]) -> bool:
    """Whether reading an array as images would change it, if it can be read so at all."""
    return len(shape) > 2 and (len(shape) != 4 or _is_channels_last(shape))


def layout_notes(shape: tuple[int, ...], as_given: bool) -> tuple[str, ...]:
    """Says how `arrange_inputs` reads an array of this shape, where there is a choice."""
    if len(shape) < 3:
        return ()
    if as_given:
        return (f"Rows of shape {list(shape[1:])} reach the model as they were given.",)
    layout = "with channels last" if _is_channels_last(shape) else "with channels first"
    layout = "of one channel" if len(shape) == 3 else layout
    return (f"Rows of shape {list(shape[1:])} were read as images {layout}.",)


def require_finite(array: np.ndarray, name: str, first_row: int = 0) -> None:
    if array.dtype.kind != "f":
        return
    # Networks compute in float32, where a larger number would be infinite.
    fits = np.abs(array) <= np.finfo(np.float32).max
    bad_rows = np.flatnonzero(~fits.reshape(len(array), -1).all(axis=1))
    if bad_rows.size:
        value = array[~fits].flat[0]
        raise UsageError(
            f"{name} has {value} in row {first_row + bad_rows[0]} (counting from 0; rows affected: "
            f"{bad_rows.size}). Remove those rows, or fill in finite values."
        )


def _is_channels_last(shape: tuple[int, ...]) -> bool:
    if len(shape) != 4:
        return False
    _, first, middle, last = shape
    if min(first, last) <= _MOST_COLOUR_CHANNELS:
        return last < first
    return first == middle != last
