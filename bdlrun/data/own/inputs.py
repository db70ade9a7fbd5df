"""From a user's array to the layout of `Split.inputs`."""

import numpy as np

from bdlrun.core.rows import require_finite
from bdlrun.data.reading import channels_first
from bdlrun.errors import UsageError

# An axis of at most this length can hold colours, with an alpha channel.
_MOST_COLOUR_CHANNELS = 4


def arrange_inputs(array: np.ndarray, name: str, as_given: bool = False) -> np.ndarray:
    """Gives finite vectors, images `[rows, channels, height, width]`, or the rows `as_given`."""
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


def _is_channels_last(shape: tuple[int, ...]) -> bool:
    if len(shape) != 4:
        return False
    _, first, middle, last = shape
    if min(first, last) <= _MOST_COLOUR_CHANNELS:
        return last < first
    return first == middle != last
