"""Reading picture files, for training and for predicting alike."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from bdlrun.data.reading import decoding
from bdlrun.errors import UsageError

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
_MODE_NAMES = {"L": "grey", "RGB": "RGB", "RGBA": "RGBA"}
_ORIENTATION_TAG = 0x0112


class Framing(NamedTuple):
    """The shorter side is scaled to `resize`, and a square of `size` is cut from the middle."""

    size: int
    resize: int
    interpolation: str

    def apply(self, image: Image.Image) -> Image.Image:
        """Sides and offsets are rounded as by torchvision, whose weights were trained so."""
        width, height = (int(self.resize * side / min(image.size)) for side in image.size)
        left, top = (round((side - self.size) / 2) for side in (width, height))
        image = image.resize((width, height), Image.Resampling[self.interpolation.upper()])
        return image.crop((left, top, left + self.size, top + self.size))


def read_picture(
    path: Path, mode: str, is_light_on_black: bool = False
) -> tuple[Image.Image, list[str]]:
    """The picture upright and in this mode of Pillow's, and what had to be changed."""
    changes: list[str] = []
    try:
        with (
            decoding(path, "Save it again as PNG or JPEG, or remove it."),
            Image.open(path) as file,
        ):
            if getattr(file, "n_frames", 1) > 1:
                changes.append("first frame only")
            if file.getexif().get(_ORIENTATION_TAG, 1) != 1:
                changes.append("turned upright")
            image = _in_eight_bits(ImageOps.exif_transpose(file), changes)
            if image.has_transparency_data and mode != "RGBA":
                image = _flattened(image, is_light_on_black, changes)
            if image.mode != mode:
                image = image.convert(mode)
                changes.append(f"converted to {_MODE_NAMES[mode]}")
    except (Image.DecompressionBombError, SyntaxError) as error:
        raise UsageError(f"{path} cannot be read: {error} Save a smaller copy as PNG.") from error
    return image, changes


def pixels_of(image: Image.Image) -> np.ndarray:
    """Bytes, `[channels, height, width]`."""
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def _in_eight_bits(image: Image.Image, changes: list[str]) -> Image.Image:
    """Pillow's own conversion would clip deeper values, not scale them."""
    if image.mode == "F":
        raise ValueError("its pixels are floats, whose scale is not known")
    if not image.mode.startswith("I"):
        return image
    changes.append("reduced from 16 bits to 8")
    return Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))


def _flattened(image: Image.Image, is_light_on_black: bool, changes: list[str]) -> Image.Image:
    image = image.convert("RGBA")
    opacity = np.asarray(image.getchannel("A"))
    if opacity.min() == 255:
        return image
    is_light = opacity.any() and np.average(np.asarray(image.convert("L")), weights=opacity) > 127
    background = "black" if is_light_on_black and is_light else "white"
    changes.append(f"transparency filled with {background}")
    return Image.alpha_composite(Image.new("RGBA", image.size, background), image)
