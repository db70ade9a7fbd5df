"""Pictures of more than 8 bits, as microscopes and scanners save them.

Their files have 16 bits, of which the sensor may fill only 10, 12 or 14. They are read at their own
values, so that no picture's scale depends on any other.
"""

import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile

from bdlrun.data.pictures import opened, upright
from bdlrun.errors import UsageError

WHITES = tuple(2**bits - 1 for bits in (8, 10, 12, 14, 16))
# Pillow names the raw mode of a 16-bit colour file like this, with its byte order last.
_DEEP_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
# These are the weights of red, green and blue in Pillow's own grey.
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def white_level(brightest: float) -> float:
    """Gives the value of white at the smallest depth that can hold this pixel."""
    return float(next((white for white in WHITES if brightest <= white), brightest))


def is_deep(path: Path) -> bool:
    with opened(path) as file:
        return file.mode.startswith("I") or _has_deep_colour(file)


def require_all_sixteen_bits(paths: Sequence[Path], beside: str, remedy: str) -> None:
    """Refuses to mix deep pictures with 8-bit ones, unless their white is plainly 65535.

    `beside` names the 8-bit pictures in the message.
    """
    deep, brightest = [path for path in paths if is_deep(path)], 0.0
    for path in deep:
        brightest = max(brightest, float(_planes(path)[0].max()))
        if white_level(brightest) >= WHITES[-1]:
            return
    if brightest:
        raise UsageError(
            f"{deep[0]} has 16 bits, and {beside} have 8. No 16-bit pixel is above {brightest:.0f} "
            f"of {WHITES[-1]}, so it is not known which value is white. {remedy}"
        )


def read_deep_picture(
    path: Path, channels: int, fit: Callable[[Image.Image], Image.Image]
) -> tuple[np.ndarray, list[str]]:
    """Gives float32 `[channels, height, width]`, resized by `fit`, and what had to be changed."""
    planes, changes = _planes(path)
    fitted = np.stack([np.asarray(fit(Image.fromarray(plane))) for plane in planes])
    fitted = fitted.clip(planes.min(), planes.max())  # bicubic interpolation overshoots
    if len(fitted) == channels:
        return fitted, changes
    if channels == 1:
        return np.tensordot(_LUMA, fitted, 1)[None], [*changes, "converted to grey"]
    return fitted.repeat(channels, 0), [*changes, "converted to RGB"]


def _planes(path: Path) -> tuple[np.ndarray, list[str]]:
    """Gives the picture's one grey plane or three colour planes, and what had to be changed."""
    with opened(path) as file:
        has_low_bytes = _has_deep_colour(file)
        image, changes = upright(file)
    values = np.atleast_3d(np.asarray(image, np.float32))
    if has_low_bytes:
        values = 256 * values + _low_bytes(path)
    colours, opacity = values[..., :3], values[..., 3:]
    if opacity.size and opacity.min() < opacity.max():
        alpha = opacity / opacity.max()
        colours = alpha * colours + (1 - alpha) * white_level(colours.max())
        changes.append("transparency filled with white")
    return np.ascontiguousarray(colours.transpose(2, 0, 1)), changes


def _has_deep_colour(file: ImageFile.ImageFile) -> bool:
    return any(_DEEP_COLOUR.search(str(tile.args)) for tile in file.tile)


def _low_bytes(path: Path) -> np.ndarray:
    """Pillow keeps only the high bytes of 16-bit colour, so this reads in the other byte order."""

    def swapped(argument: object) -> object:
        if isinstance(argument, tuple):
            return tuple(map(swapped, argument))
        found = _DEEP_COLOUR.fullmatch(str(argument))
        return found[1] + _OTHER_BYTE_ORDER[found[2]] if found else argument

    with opened(path) as file:
        file.tile = [tile._replace(args=swapped(tile.args)) for tile in file.tile]  # type: ignore[arg-type]
        return np.asarray(upright(file)[0])
