"""The three alterations of Papamarkou (2022), each applied once to every training image."""

import numpy as np

# The values of black and of white, for each channel.
ValueRange = tuple[np.ndarray, np.ndarray]

# A picture is turned by a uniform angle of up to so many degrees, either way.
_MAX_DEGREES = 30
# This fraction of the pictures is blurred.
_BLUR_PROBABILITY = 0.9
# The deviation of a picture's Gaussian blur is uniform in this range, in pixels.
_BLUR_STD_RANGE = (1.0, 1.5)
# The blur's kernel reaches so many pixels to each side.
_BLUR_RADIUS = 4
# This fraction of the pictures is inverted.
_INVERSION_PROBABILITY = 0.5


def value_range(images: np.ndarray) -> ValueRange:
    """Black and white for each channel. Float images may have been normalised per channel."""
    if images.dtype == np.uint8:
        channels = images.shape[1]
        return np.zeros(channels, np.uint8), np.full(channels, images.max())
    return images.min(axis=(0, 2, 3)), images.max(axis=(0, 2, 3))


def augment(
    images: np.ndarray, kind: str, values: ValueRange, random: np.random.Generator
) -> np.ndarray:
    """Altered copies of `[rows, channels, height, width]` images, of the same dtype."""
    black, white = values
    if kind == "rotation":
        return _rotate(images, black, random)
    if kind == "blur":
        return _blur(images, random)
    chosen = random.random((len(images), 1, 1, 1)) < _INVERSION_PROBABILITY
    return np.where(chosen, (black + white)[:, None, None] - images, images)


def _rotate(images: np.ndarray, black: np.ndarray, random: np.random.Generator) -> np.ndarray:
    from scipy import ndimage

    rotated = np.empty_like(images)
    centre = (np.array(images.shape[2:]) - 1) / 2
    angles = np.radians(random.uniform(-_MAX_DEGREES, _MAX_DEGREES, len(images)))
    for image, result, cos, sin in zip(
        images, rotated, np.cos(angles), np.sin(angles), strict=True
    ):
        turn = np.array([[cos, sin], [-sin, cos]])
        offset = centre - turn @ centre
        for plane, output, fill in zip(image, result, black, strict=True):
            ndimage.affine_transform(
                plane, turn, offset, output=output, order=0, mode="grid-constant", cval=fill
            )
    return rotated


def _blur(images: np.ndarray, random: np.random.Generator) -> np.ndarray:
    from scipy import ndimage

    blurred = images.copy()
    stds = random.uniform(*_BLUR_STD_RANGE, len(images))
    for row in np.flatnonzero(random.random(len(images)) < _BLUR_PROBABILITY):
        smooth = ndimage.gaussian_filter(
            images[row], stds[row], output=float, mode="mirror", radius=_BLUR_RADIUS, axes=(1, 2)
        )
        blurred[row] = np.rint(smooth) if images.dtype == np.uint8 else smooth
    return blurred
