"""Taking in a metric's arguments. A wrong shape would otherwise broadcast to a wrong number."""

from typing import Any

import numpy as np

from bdlrun.core.large_arrays import OnDisk
from bdlrun.errors import UsageError


def arrays(shapes: str, **given: Any) -> list[Any]:
    """Returns the arguments as arrays of floats, after checking their shapes.

    `shapes` names the dimensions of each argument, as in "rows classes, rows". Dimensions with the
    same name must have the same size, and none may be empty.
    """
    converted = [_as_array(values) for values in given.values()]
    sizes: dict[str, int] = {}
    for name, array, shape in zip(given, converted, shapes.split(", "), strict=True):
        dimensions = shape.split()
        fits = len(array.shape) == len(dimensions) and all(
            sizes.setdefault(dimension, size) == size > 0
            for dimension, size in zip(dimensions, array.shape, strict=True)
        )
        if not fits:
            expected = ", ".join(f"{sizes[d]} {d}" if d in sizes else d for d in dimensions)
            raise UsageError(f"{name} has the shape {list(array.shape)}. Give it as [{expected}].")
        if not isinstance(array, OnDisk) and np.isnan(array).any():
            raise UsageError(f"{name} has missing values. Leave those rows out.")
    return converted


def _as_array(values: Any) -> Any:
    if hasattr(values, "detach"):  # It is a tensor, on any device and in any precision.
        values = values.detach().cpu().double().numpy()
    if isinstance(values, OnDisk):
        return values
    array = np.asarray(values)
    # Differences of small integers, such as bytes, would wrap round.
    return array if array.dtype.kind == "f" else array.astype(float)
