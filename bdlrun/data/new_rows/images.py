"""New rows from image files, converted to the raw form of the training images."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from bdlrun.core.wording import counted
from bdlrun.data import deep_pictures
from bdlrun.data.new_rows.batch import Batch, batch_rows
from bdlrun.data.pictures import pixels_of, read_picture
from bdlrun.errors import UsageError
from bdlrun.preprocessing.preprocessor import Preprocessor

log = logging.getLogger(__name__)

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
# These show a light object on black, where a scan or a photograph has a dark one on white.
_LIGHT_ON_BLACK = ("digits", "mnist", "fmnist")
# Pixels of 14 bits in a 16-bit file reach this fraction of white, with a little for rounding.
_DIM = 0.26
_WHITE = {"digits": 16} | dict.fromkeys(("mnist", "fmnist", "cifar10", "dermamnist"), 255)


def image_batches(files: Sequence[Path], root: Path, preprocessor: Preprocessor) -> Iterator[Batch]:
    white, size = _white(preprocessor), batch_rows(preprocessor)
    is_deep_run = white > 255 or (
        preprocessor.dataset_kind == "images" and preprocessor.input_dtype != "uint8"
    )
    # Before format 3, 12-bit pictures were reduced to dim bytes, so such a run takes more of them.
    if not is_deep_run and (preprocessor.input_range or (0, white))[1] > _DIM * white:
        deep_pictures.require_all_sixteen_bits(
            files, "the training pictures", "Save it with 8 bits, as they were saved."
        )
    load = _load_at_full_depth if is_deep_run else _load
    changes: Counter[str] = Counter()
    for start in range(0, len(files), size):
        paths = files[start : start + size]
        images, notes = zip(*(load(path, preprocessor) for path in paths), strict=True)
        changes.update(change for note in notes for change in note)
        pixels = np.stack(images)
        yield Batch(
            pixels * (white / 255) if white < 255 else pixels,
            {
                "file": [path.relative_to(root).as_posix() for path in paths],
                "note": ["; ".join(note) for note in notes],
            },
        )
    for change, count in changes.items():
        log.info("%s: %s.", counted(count, "image"), change)
    if white < 255:
        log.info("Pixels were scaled to run from 0 to %d, like the training images.", white)


def _white(preprocessor: Preprocessor) -> float:
    """Gives the raw value of a white pixel in the training images."""
    if preprocessor.dataset_kind in _WHITE:
        return _WHITE[preprocessor.dataset_kind]
    (low, high), channels = preprocessor.input_range or (-1, 0), preprocessor.input_shape[0]
    is_deep = low >= 0 and 255 < high <= deep_pictures.WHITES[-1] and channels in (1, 3)
    if is_deep or preprocessor.dataset_kind == "images":
        return deep_pictures.white_level(high)
    if channels in _MODES and low >= 0 and (0.25 < high <= 1 or 64 < high <= 255):
        return 1 if high <= 1 else 255
    raise UsageError(
        "The training images of this run were not plain grey or colour pixels from 0 to 1, 255 "
        "or 65535, so image files cannot be converted like them. Give an .npy array on their scale."
    )


def _load(path: Path, preprocessor: Preprocessor) -> tuple[np.ndarray, list[str]]:
    """Gives pixels from 0 to 255, `[channels, height, width]`, and what had to be changed."""
    is_light_on_black = preprocessor.dataset_kind in _LIGHT_ON_BLACK
    image, changes = read_picture(path, _MODES[preprocessor.input_shape[0]], is_light_on_black)
    pixels = pixels_of(_fitted(image, preprocessor, changes))
    if preprocessor.dataset_kind == "digits" and 0 < pixels.max() <= _WHITE["digits"]:
        changes.append("taken as already running from 0 to 16")
        return pixels * (255 / _WHITE["digits"]), changes
    if is_light_on_black and _has_light_corners(pixels[0]):
        pixels = 255 - pixels
        changes.append("inverted to light on black")
    return pixels, changes


def _load_at_full_depth(path: Path, preprocessor: Preprocessor) -> tuple[np.ndarray, list[str]]:
    """Loads a picture for a run whose pictures had more than 8 bits, and kept their values."""
    white = _white(preprocessor)
    remedy = "Give it as the training pictures were saved, or as an .npy array on their scale."
    if not deep_pictures.is_deep(path):
        if white != deep_pictures.WHITES[-1]:
            raise UsageError(
                f"{path} has 8 bits, and the training pictures had 16 with values of up to "
                f"{white:.0f}, so its place on their scale is not known. {remedy}"
            )
        pixels, changes = _load(path, preprocessor)
        return pixels * np.float32(white / 255), [*changes, "stretched from 8 bits to 16"]
    resizing: list[str] = []
    fit = partial(_fitted, preprocessor=preprocessor, changes=resizing)
    pixels, changes = deep_pictures.read_deep_picture(path, preprocessor.input_shape[0], fit)
    if pixels.mean() > white:
        raise UsageError(
            f"The pixels of {path} average {pixels.mean():.0f}, and no training pixel was above "
            f"{white:.0f}, so it seems to be on another scale. {remedy}"
        )
    return pixels, [*changes, *resizing[:1]]  # each colour was resized alike


def _fitted(image: Image.Image, preprocessor: Preprocessor, changes: list[str]) -> Image.Image:
    _, height, width = preprocessor.input_shape
    image = preprocessor.framing.apply(image) if preprocessor.framing else image
    if image.size == (width, height):
        return image
    is_stretched = abs(image.width * height / (image.height * width) - 1) > 0.05
    changes.append(f"{'stretched' if is_stretched else 'resized'} to {width} x {height}")
    return image.resize((width, height), Image.Resampling.BILINEAR)


def _has_light_corners(pixels: np.ndarray) -> bool:
    # Only the corners are sure to be background, since a garment or a digit can reach the edges.
    corners = pixels[[0, 0, -1, -1], [0, -1, 0, -1]]
    return bool((corners > 127).all())
