"""New rows from image files, converted to the raw form of the training images."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from bdlrun.data.reading import decoding
from bdlrun.errors import UsageError
from bdlrun.prediction.batch import Batch, Expected
from bdlrun.support.wording import counted

log = logging.getLogger(__name__)

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_MODE_NAMES = {"L": "grey", "RGB": "RGB", "RGBA": "RGBA"}
# These show a light object on black, where a scan or a photograph has a dark one on white.
_LIGHT_ON_BLACK = ("digits", "mnist", "fmnist")
_WHITE = {"digits": 16, "mnist": 255, "fmnist": 255, "cifar10": 255, "dermamnist": 255}
_ORIENTATION_TAG = 0x0112


def image_batches(files: Sequence[Path], root: Path, expected: Expected) -> Iterator[Batch]:
    white, size = _white(expected), expected.batch_rows
    changes: Counter[str] = Counter()
    for start in range(0, len(files), size):
        paths = files[start : start + size]
        images, notes = zip(*(_load(path, expected) for path in paths), strict=True)
        changes.update(change for note in notes for change in note)
        pixels = np.stack(images)
        yield Batch(
            pixels if white == 255 else pixels * (white / 255),
            {
                "file": [path.relative_to(root).as_posix() for path in paths],
                "note": ["; ".join(note) for note in notes],
            },
        )
    for change, count in changes.items():
        log.info("%s: %s.", counted(count, "image"), change)
    if white != 255:
        log.info("Pixels were scaled to run from 0 to %d, like the training images.", white)


def _white(expected: Expected) -> int:
    """The raw value of a white pixel."""
    if expected.dataset in _WHITE:
        return _WHITE[expected.dataset]
    low, high = expected.value_range or (-1, 0)
    if expected.shape[0] in _MODES and low >= 0 and (0.25 < high <= 1 or 64 < high <= 255):
        return 1 if high <= 1 else 255
    raise UsageError(
        "The training images of this run were not plain grey or colour pixels from 0 to 1 or to "
        "255, so image files cannot be converted like them. Give an .npy array on their scale."
    )


def _load(path: Path, expected: Expected) -> tuple[np.ndarray, list[str]]:
    """Pixels from 0 to 255, `[channels, height, width]`, and what had to be changed."""
    channels, height, width = expected.shape
    mode, is_light_on_black = _MODES[channels], expected.dataset in _LIGHT_ON_BLACK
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
    if image.size != (width, height):
        is_stretched = abs(image.width * height / (image.height * width) - 1) > 0.05
        changes.append(f"{'stretched' if is_stretched else 'resized'} to {width} x {height}")
        image = image.resize((width, height), Image.Resampling.BILINEAR)
    pixels = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
    if expected.dataset == "digits" and 0 < pixels.max() <= _WHITE["digits"]:
        changes.append("taken as already running from 0 to 16")
        return pixels * (255 / _WHITE["digits"]), changes
    if is_light_on_black and _has_light_corners(pixels[0]):
        pixels = 255 - pixels
        changes.append("inverted to light on black")
    return pixels, changes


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


def _has_light_corners(pixels: np.ndarray) -> bool:
    # Not whole edges, which a large garment or an 8 x 8 digit reaches.
    corners = pixels[[0, 0, -1, -1], [0, -1, 0, -1]]
    return bool((corners > 127).all())
