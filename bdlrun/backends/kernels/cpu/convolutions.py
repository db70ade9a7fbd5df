"""A convolution, its activation and a 2 x 2 average pool, forward and back, on one tile of rows.

Images are `[channels, height, width, LANES]`: a pixel of all the tile's rows is one value of
lanes. That keeps every lane busy with three channels or six filters, where library convolutions,
which vectorise over channels, leave most of theirs idle.
"""

import numpy as np

from bdlrun.backends.kernels.cpu.activations import activate, slope
from bdlrun.backends.kernels.simd.jit import inline, kernel
from bdlrun.backends.kernels.simd.lanes import LANES, Lanes, load, repeat, store, total


@inline
def _activated(activation: int, z: Lanes, slopes: np.ndarray, column: int) -> Lanes:
    """The activation of z. Its slope is stored for the backward pass."""
    value = activate(activation, z)
    store(slopes, column * LANES, slope(activation, z, value))
    return value


@kernel
def convolve_and_pool(
    activation: int,
    images: np.ndarray,
    weights: np.ndarray,
    biases: np.ndarray,
    slopes: np.ndarray,
    pooled: np.ndarray,
) -> None:
    """Fills in `pooled` and `slopes`. The four pixels of a pool, a to d, share their loads."""
    filters, channels, height, width = weights.shape
    for y in range(pooled.shape[1]):
        for x in range(pooled.shape[2]):
            for f in range(filters):
                a = b = c = d = repeat(biases[f])
                for channel in range(channels):
                    for dy in range(height):
                        taps = weights[f, channel, dy]
                        upper = images[channel, 2 * y + dy, 2 * x :]
                        lower = images[channel, 2 * y + dy + 1, 2 * x :]
                        above, below = load(upper, 0), load(lower, 0)
                        for dx in range(width):
                            a += taps[dx] * above
                            c += taps[dx] * below
                            above = load(upper, (dx + 1) * LANES)
                            below = load(lower, (dx + 1) * LANES)
                            b += taps[dx] * above
                            d += taps[dx] * below
                top, bottom = slopes[f, 2 * y], slopes[f, 2 * y + 1]
                a = _activated(activation, a, top, 2 * x)
                b = _activated(activation, b, top, 2 * x + 1)
                c = _activated(activation, c, bottom, 2 * x)
                d = _activated(activation, d, bottom, 2 * x + 1)
                store(pooled[f, y], x * LANES, 0.25 * (a + b + c + d))


@kernel
def unpool(pooled_errors: np.ndarray, slopes: np.ndarray, bias_gradient: np.ndarray) -> None:
    """Replaces the slopes by the errors of the convolution's outputs, and sums those by filter."""
    for f in range(len(slopes)):
        bias = repeat(0)
        for y in range(slopes.shape[1]):
            for x in range(slopes.shape[2]):
                from_pool = 0.25 * load(pooled_errors[f, y >> 1], (x >> 1) * LANES)
                error = from_pool * load(slopes[f, y], x * LANES)
                store(slopes[f, y], x * LANES, error)
                bias += error
        bias_gradient[f] += total(bias)


@kernel
def add_weight_gradient(images: np.ndarray, errors: np.ndarray, gradient: np.ndarray) -> None:
    """Sums five neighbouring taps, a to e, over one line of errors, which stays in the cache."""
    filters, channels, height, width = gradient.shape
    last = width - 1
    for y in range(errors.shape[1]):
        for channel in range(channels):
            for dy in range(height):
                line = images[channel, y + dy]
                for first in range(0, width, 5):
                    xa = line[first:]
                    xb = line[min(first + 1, last) :]
                    xc = line[min(first + 2, last) :]
                    xd = line[min(first + 3, last) :]
                    xe = line[min(first + 4, last) :]
                    for f in range(filters):
                        a = b = c = d = e = repeat(0)
                        for at in range(0, errors.shape[2] * LANES, LANES):
                            error = load(errors[f, y], at)
                            a += error * load(xa, at)
                            b += error * load(xb, at)
                            c += error * load(xc, at)
                            d += error * load(xd, at)
                            e += error * load(xe, at)
                        sums = (total(a), total(b), total(c), total(d), total(e))
                        for k in range(5):
                            if first + k <= last:
                                gradient[f, channel, dy, first + k] += sums[k]


@kernel
def add_image_errors(errors: np.ndarray, weights: np.ndarray, image_errors: np.ndarray) -> None:
    """Each pair of neighbouring outputs adds its errors to the pixels under each tap."""
    filters, channels, height, width = weights.shape
    for y in range(errors.shape[1]):
        for x in range(0, errors.shape[2], 2):
            for channel in range(channels):
                for dy in range(height):
                    pixels = image_errors[channel, y + dy, x:]
                    left = load(pixels, 0)
                    for dx in range(width):
                        right = load(pixels, (dx + 1) * LANES)
                        for f in range(filters):
                            tap = weights[f, channel, dy, dx]
                            left += tap * load(errors[f, y], x * LANES)
                            right += tap * load(errors[f, y], (x + 1) * LANES)
                        store(pixels, dx * LANES, left)
                        left = right
                    store(pixels, width * LANES, left)
