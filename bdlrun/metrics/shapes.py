"""Taking in a metric's arguments. A wrong shape would otherwise broadcast to a wrong number."""

from typing import Any

import numpy as np

from bdlrun.core.large_arrays import OnDisk
from bdlrun.errors import UsageError


def arrays(shapes: str, **given: Any) -> list[Any]:
    """`shapes` names the dimensions of each, as in "rows classes, rows". Equal names must agree."""
    found, sizes = [_as_array(each) for each in given.values()], dict[str, int]()
    for name, array, shape in zip(given, found, shapes.split(", "), strict=True):
        names = shape.split()
        pairs = zip(names, array.shape, strict=False)
        if len(array.shape) != len(names) or any(
            sizes.setdefault(n, s) != s or not s for n, s in pairs
        ):
            expected = ", ".join(f"{sizes[n]} {n}" if n in sizes else n for n in names)
            raise UsageError(f"{name} has the shape {list(array.shape)}. Give it as [{expected}].")
        if not isinstance(array, OnDisk) and np.isnan(array).any():
            raise UsageError(f"{name} has missing values. Leave those rows out.")
    return found


def _as_array(values: Any) -> Any:
    if hasattr(values, "detach"):  # a tensor, on any device and in any precision
        values = values.detach().cpu()
        values = values.double().numpy()
    if isinstance(values, OnDisk):
        return values
    array = np.asarray(values)
    return array if array.dtype.kind == "f" else array.astype(float)  # bytes would wrap round
