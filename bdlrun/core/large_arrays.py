"""Arrays that are kept in a file, and are read and written a part at a time."""

import math
import os
import struct
import tempfile
import weakref
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bdlrun.core.atomic_files import atomic_file, writing_to

# An array up to this size stays in memory.
LARGE_BYTES = 100_000_000
# With 1,000 samples a row, the work on this many rows takes a few hundred megabytes.
ROWS_AT_ONCE = 4000
# At this offset, a zip member's header has the lengths of its name and of its extra field.
_ZIP_LENGTHS_OFFSET = 26


class OnDisk:
    """An array in a file, which is mapped anew for each access: mapped pages count as memory."""

    def __init__(self, path: Path, shape: tuple[int, ...], dtype: Any, offset: int = 0) -> None:
        self.path, self.shape, self.dtype, self._offset = path, shape, np.dtype(dtype), offset

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> np.ndarray:
        return np.array(np.memmap(self.path, self.dtype, "r", self._offset, self.shape)[index])

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self[:].astype(dtype or self.dtype, copy=False)

    def __setitem__(self, index: tuple[int, ...] | slice, values: Any) -> None:
        """Writes one entry of the leading dimensions, or a slice of consecutive rows."""
        start = (index.start,) if isinstance(index, slice) else index
        place = np.ravel_multi_index(start + (0,) * (len(self.shape) - len(start)), self.shape)
        with writing_to(self.path):
            self.path.parent.mkdir(exist_ok=True)
            self.path.touch()
            with self.path.open("r+b") as file:
                file.truncate(self.nbytes)
                file.seek(int(place) * self.dtype.itemsize)
                file.write(np.ascontiguousarray(values, self.dtype).data)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def sync(self) -> None:
        if self.path.exists():
            with writing_to(self.path), self.path.open("r+b") as file:
                os.fsync(file.fileno())


def row_blocks(rows: int, first: int = 0) -> Iterator[slice]:
    for start in range(first, rows, ROWS_AT_ONCE):
        yield slice(start, min(start + ROWS_AT_ONCE, rows))


def by_rows(
    rows: int, compute: Callable[[slice], np.ndarray], folder: Path | None = None
) -> np.ndarray | Any:
    """Computes an array by blocks of rows. A large one is a file in `folder` while it is in use."""
    whole: Any = None
    for block in row_blocks(rows):
        values = compute(block)
        if whole is None:
            whole = _empty((rows, *values.shape[1:]), values.dtype, folder)
        whole[block] = values
    return whole


def _empty(shape: tuple[int, ...], dtype: np.dtype, folder: Path | None) -> np.ndarray | OnDisk:
    if folder is None or math.prod(shape) * dtype.itemsize <= LARGE_BYTES:
        return np.empty(shape, dtype)
    with writing_to(folder):
        handle, name = tempfile.mkstemp(".partial", ".", folder)
    os.close(handle)
    array = OnDisk(Path(name), shape, dtype)
    weakref.finalize(array, array.path.unlink, missing_ok=True)
    return array


def write_npz(path: Path, arrays: Mapping[str, Any]) -> None:
    """Writes what `numpy.savez` does, but no array has to be in memory as a whole."""
    with atomic_file(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            header = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(member, header)
                for block in row_blocks(len(array)):
                    member.write(array[block].tobytes())


def read_npz(path: Path) -> dict[str, Any]:
    """Reads the small arrays into memory, and leaves each large one in the file as an `OnDisk`."""
    with path.open("rb") as file, np.load(file) as arrays:
        found: dict[str, Any] = {}
        for member in arrays.zip.infolist():
            name = member.filename.removesuffix(".npy")
            if member.file_size > LARGE_BYTES and member.compress_type == zipfile.ZIP_STORED:
                file.seek(member.header_offset + _ZIP_LENGTHS_OFFSET)
                file.seek(sum(struct.unpack("<2H", file.read(4))), os.SEEK_CUR)
                np.lib.format.read_magic(file)
                shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(file)
                if not is_fortran:
                    found[name] = OnDisk(path, shape, dtype, file.tell())
                    continue
            found[name] = arrays[name]
        return found
