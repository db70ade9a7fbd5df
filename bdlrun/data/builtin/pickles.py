"""Reading the two pickled formats, IMDB and CIFAR-10's Python batches, without running code."""

import math
import pickle
from typing import IO, Any

import numpy as np

from bdlrun.data.reading import ContentError, expect


class _Recording:
    """Stands in for a NumPy object, so that not even NumPy acts on what a file says."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _text_as_bytes(text: str, encoding: str) -> bytes:
    return text.encode("latin1")


# These are the only globals that a pickle may ask for, each with what it gets in its place.
_STAND_INS = {
    ("numpy.core.multiarray", "_reconstruct"): _Recording,
    ("numpy._core.multiarray", "_reconstruct"): _Recording,
    ("numpy", "ndarray"): _Recording,
    ("numpy", "dtype"): _Recording,
    ("_codecs", "encode"): _text_as_bytes,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _STAND_INS:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which is refused")
        stand_in = _STAND_INS[module, name]
        # The pickle gets a fresh function, because it can set attributes on what it is handed.
        return lambda *arguments: stand_in(*arguments)  # type: ignore[operator]


def load_plain(stream: IO[bytes]) -> Any:
    """Unpickles built-in containers and numbers. Pass an array among them to `byte_array`."""
    try:
        return _Unpickler(stream, encoding="bytes").load()
    except (OSError, MemoryError):
        raise
    except Exception as error:  # a damaged pickle can cause any kind of error
        raise ContentError(str(error)) from error


def byte_array(recording: Any) -> np.ndarray:
    """The matrix of bytes whose pickled state `load_plain` has recorded."""
    match recording:
        case _Recording(
            state=(
                _,
                (int(), int()) as shape,
                _Recording(arguments=("u1" | b"u1", *_)),
                is_fortran,
                bytes(content),
            )
        ) if min(shape) >= 0 and math.prod(shape) == len(content):
            return np.frombuffer(content, np.uint8).reshape(shape, order="F" if is_fortran else "C")
    raise ContentError("its images are not a matrix of bytes")


def load_object_npy(stream: IO[bytes]) -> list[Any]:
    """The items of a .npy file that holds an array of lists."""
    expect(np.lib.format.read_magic(stream) == (1, 0), "its .npy version is not 1.0")
    np.lib.format.read_array_header_1_0(stream)
    match load_plain(stream):
        case _Recording(state=(*_, list(items))) if all(type(item) is list for item in items):
            return items
    raise ContentError("it does not hold an array of lists")
