"""Reading picture files, for training and for predicting alike."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, ImageOps

from bdlrun.data.reading import ContentError, decoding, expect
from bdlrun.errors import UsageError

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
_MODE_NAMES = {"L": "grey", "RGB": "RGB", "RGBA": "RGBA"}
# These are the numbers that the TIFF and EXIF standards give their tags.
_BITS_TAG = 0x0102
_ORIENTATION_TAG = 0x0112
_PLANAR_TAG = 0x011C


@contextmanager
def opened(path: Path) -> Iterator[ImageFile.ImageFile]:
    """Opens a picture. An error inside the block is reported as damage to the file."""
    # Given a name, Pillow maps a plain TIFF into memory, and scrambles one that is to be turned.
    with decoding(path, "Save it again as PNG or JPEG, or remove it."), path.open("rb") as stream:
        try:
            with Image.open(stream) as file:
                expect(file.mode != "F", "its pixels are floats, whose scale is not known")
                expect(not _has_deep_planes(file), "its 16-bit colours lie in separate planes")
                yield file
        except Image.UnidentifiedImageError as error:
            raise ContentError("it is not a picture of a known format") from error
        except Image.DecompressionBombError as error:
            raise UsageError(f"{path} cannot be read: {error} Save a smaller copy.") from error


def _has_deep_planes(file: Image.Image) -> bool:
    """Pillow opens such a TIFF, and gives wrong pixels."""
    tags = getattr(file, "tag_v2", {})
    return tags.get(_PLANAR_TAG) == 2 and tags.get(_BITS_TAG, ())[:2] == (16, 16)


def upright(file: Image.Image) -> tuple[Image.Image, list[str]]:
    """Gives the first frame, turned upright, and what had to be changed."""
    changes = []
    if getattr(file, "n_frames", 1) > 1:
        changes.append("first frame only")
    if file.getexif().get(_ORIENTATION_TAG, 1) != 1:
        changes.append("turned upright")
    return ImageOps.exif_transpose(file), changes


def read_picture(
    path: Path, mode: str, is_light_on_black: bool = False
) -> tuple[Image.Image, list[str]]:
    """Gives the picture upright, in 8 bits and in this mode, and what had to be changed."""
    with opened(path) as file:
        image, changes = upright(file)
        image = _in_eight_bits(image, changes)
        if image.has_transparency_data and mode != "RGBA":
            image = _flattened(image, is_light_on_black, changes)
        if image.mode != mode:
            image = image.convert(mode)
            changes.append(f"converted to {_MODE_NAMES[mode]}")
    return image, changes


def pixels_of(image: Image.Image) -> np.ndarray:
    """Gives the bytes as `[channels, height, width]`."""
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def _in_eight_bits(image: Image.Image, changes: list[str]) -> Image.Image:
    """Pillow's own conversion would clip deeper values, not scale them."""
    if not image.mode.startswith("I"):
        return image
    changes.append("reduced from 16 bits to 8")
    return Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))


def _flattened(image: Image.Image, is_light_on_black: bool, changes: list[str]) -> Image.Image:
    """Fills transparent pixels with a background against which the drawing shows."""
    image = image.convert("RGBA")
    opacity = np.asarray(image.getchannel("A"))
    if opacity.min() == 255:
        return image
    is_light = opacity.any() and np.average(np.asarray(image.convert("L")), weights=opacity) > 127
    background = "black" if is_light_on_black and is_light else "white"
    changes.append(f"transparency filled with {background}")
    return Image.alpha_composite(Image.new("RGBA", image.size, background), image)
