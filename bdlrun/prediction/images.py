"""New rows from image files, converted to the raw form of the training images."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from bdlrun.data.pictures import pixels_of, read_picture
from bdlrun.errors import UsageError
from bdlrun.prediction.batch import Batch, Expected
from bdlrun.support.wording import counted

log = logging.getLogger(__name__)

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
# These show a light object on black, where a scan or a photograph has a dark one on white.
_LIGHT_ON_BLACK = ("digits", "mnist", "fmnist")
_WHITE = {"digits": 16} | dict.fromkeys(("mnist", "fmnist", "cifar10", "dermamnist", "images"), 255)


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
    image, changes = read_picture(path, mode, is_light_on_black)
    image = expected.framing.apply(image) if expected.framing else image
    if image.size != (width, height):
        is_stretched = abs(image.width * height / (image.height * width) - 1) > 0.05
        changes.append(f"{'stretched' if is_stretched else 'resized'} to {width} x {height}")
        image = image.resize((width, height), Image.Resampling.BILINEAR)
    pixels = pixels_of(image)
    if expected.dataset == "digits" and 0 < pixels.max() <= _WHITE["digits"]:
        changes.append("taken as already running from 0 to 16")
        return pixels * (255 / _WHITE["digits"]), changes
    if is_light_on_black and _has_light_corners(pixels[0]):
        pixels = 255 - pixels
        changes.append("inverted to light on black")
    return pixels, changes


def _has_light_corners(pixels: np.ndarray) -> bool:
    # Not whole edges, which a large garment or an 8 x 8 digit reaches.
    corners = pixels[[0, 0, -1, -1], [0, -1, 0, -1]]
    return bool((corners > 127).all())
