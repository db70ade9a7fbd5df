"""Reading the rows of an .npy or .npz file, without loading all of them."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from bdlrun.data.reading import decoding, expect
from bdlrun.errors import UsageError

_REMEDY = "Write it with numpy.save or numpy.savez."
_USUAL_NAMES = ("x_test", "x")


@dataclass(frozen=True)
class StoredArray:
    path: Path
    # The name of the array's file inside an .npz archive, or None for an .npy file.
    member: str | None
    shape: tuple[int, ...]

    def __str__(self) -> str:
        inside = f"{self.member.removesuffix('.npy')} in " if self.member else ""
        return f"{inside}{self.path}"

    def pieces(self, rows: int) -> Iterator[np.ndarray]:
        with _stream(self.path, self.member) as stream:
            shape, is_fortran, dtype = _header(stream)
            if is_fortran:  # a row is spread over the whole file
                whole = _read(stream, shape[::-1], dtype).T
                yield from (whole[start : start + rows] for start in range(0, shape[0], rows))
                return
            for start in range(0, shape[0], rows):
                yield _read(stream, (min(rows, shape[0] - start), *shape[1:]), dtype)


def open_array(path: Path, name: str | None) -> StoredArray:
    with decoding(path, _REMEDY):
        member = _choose_member(path, name) if zipfile.is_zipfile(path) else None
    with _stream(path, member) as stream:
        return StoredArray(path, member, _header(stream)[0])


def _choose_member(path: Path, name: str | None) -> str:
    with zipfile.ZipFile(path) as archive:
        members = {member.removesuffix(".npy"): member for member in archive.namelist()}
    known = {stored.lower(): member for stored, member in members.items()} | members
    for candidate in (name,) if name else _USUAL_NAMES:
        if candidate in known:
            return known[candidate]
    if name is None and len(members) == 1:
        return next(iter(members.values()))
    raise UsageError(
        f"{path} holds {', '.join(members) or 'no arrays'}, and no {name or 'x_test or x'}. Name "
        "the array of inputs with --name."
    )


@contextmanager
def _stream(path: Path, member: str | None) -> Iterator[IO[bytes]]:
    with decoding(path, _REMEDY):
        if member is None:
            with path.open("rb") as file:
                yield file
        else:
            with zipfile.ZipFile(path) as archive, archive.open(member) as packed:
                yield packed


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    formats = np.lib.format
    is_version_1 = formats.read_magic(stream) == (1, 0)
    read = formats.read_array_header_1_0 if is_version_1 else formats.read_array_header_2_0
    shape, is_fortran, dtype = read(stream)
    expect(not dtype.hasobject, "it holds Python objects, and loading those can run code")
    expect(dtype.itemsize and min(shape, default=0) >= 0, "its header describes no array")
    return shape, is_fortran, dtype


def _read(stream: IO[bytes], shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    content = stream.read(size)
    expect(len(content) == size, "it ends before its last row")
    return np.frombuffer(content, dtype).reshape(shape).copy()
