"""The peer for ResNet-20: anchored training in a jitted JAX loop, at JAX's default precision."""

import time
from functools import partial

import jax
import numpy as np
from jax import numpy as jnp

from bdlrun.problem import Problem

Weights = dict[str, jax.Array]


def _convolve(weights: Weights, name: str, images: jax.Array, stride: int = 1) -> jax.Array:
    layout = "NHWC", "HWIO", "NHWC"
    convolved = jax.lax.conv_general_dilated(
        images, weights[f"{name}.weight"], (stride, stride), "SAME", dimension_numbers=layout
    )
    return convolved + weights[f"{name}.bias"]


def _normalise(weights: Weights, name: str, images: jax.Array) -> jax.Array:
    scaled = images * jax.lax.rsqrt((images**2).mean((1, 2), keepdims=True) + 1e-6)
    shifted = weights[f"{name}.weight"] * scaled + weights[f"{name}.bias"]
    return jnp.maximum(shifted, weights[f"{name}.threshold"])


def _block(weights: Weights, name: str, images: jax.Array) -> jax.Array:
    is_widening = f"{name}.shortcut.conv.weight" in weights
    residual = _convolve(weights, f"{name}.conv1", images, 2 if is_widening else 1)
    residual = jax.nn.silu(_normalise(weights, f"{name}.norm1", residual))
    residual = _normalise(weights, f"{name}.norm2", _convolve(weights, f"{name}.conv2", residual))
    if is_widening:
        images = _convolve(weights, f"{name}.shortcut.conv", images, 2)
        images = _normalise(weights, f"{name}.shortcut.norm", images)
    return jax.nn.silu(residual + images)


def _logits(weights: Weights, images: jax.Array) -> jax.Array:
    images = jax.nn.silu(_normalise(weights, "norm", _convolve(weights, "conv", images)))
    for stage in (1, 2, 3):
        for block in (1, 2, 3):
            images = _block(weights, f"stage{stage}_block{block}", images)
    return images.mean((1, 2)) @ weights["output.weight"].T + weights["output.bias"]


def _weights_of(problem: Problem, theta: np.ndarray) -> Weights:
    weights = {}
    for slot in problem.network.slots:
        values = theta[slot.span].reshape(tuple(slot.shape))
        values = values.transpose(2, 3, 1, 0) if values.ndim == 4 else values
        weights[slot.name] = jnp.asarray(values)
    return weights


def rows_a_second(problem: Problem, batch_size: int, epochs: int) -> float:
    """Times so many epochs of one member, after one more that compiles the loop."""
    theta = problem.initial(0, [0])
    images = jnp.asarray(problem.inputs.permute(0, 2, 3, 1).cpu().numpy())
    labels = jnp.asarray(problem.targets.cpu().numpy().astype(np.int32))
    weights = anchors = _weights_of(problem, theta[0].cpu().numpy())
    with jax.default_matmul_precision("highest"):
        ours = problem.network.outputs(theta, problem.inputs[:8])[0].cpu().numpy()
        np.testing.assert_allclose(_logits(weights, images[:8]), ours, rtol=1e-3, atol=1e-3)

    def loss(weights: Weights, batch: jax.Array, its_labels: jax.Array) -> jax.Array:
        log_probs = jax.nn.log_softmax(_logits(weights, batch))
        fit = jnp.take_along_axis(log_probs, its_labels[:, None], 1).mean()
        distance = sum(((weights[name] - anchors[name]) ** 2).sum() for name in weights)
        return distance / (2 * problem.prior.variance * problem.rows) - fit

    def adam_step(images: jax.Array, labels: jax.Array, state: tuple, rows: jax.Array) -> tuple:
        weights, first, second = state
        gradient = jax.grad(loss)(weights, images[rows], labels[rows])
        first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first, gradient)
        second = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, second, gradient)
        weights = jax.tree.map(
            lambda w, m, v: w - 1e-4 * m / (jnp.sqrt(v) + 1e-8), weights, first, second
        )
        return (weights, first, second), None

    @jax.jit
    def epoch(state: tuple, images: jax.Array, labels: jax.Array, batches: jax.Array) -> tuple:
        return jax.lax.scan(partial(adam_step, images, labels), state, batches)[0]

    rng, steps = np.random.default_rng(0), problem.rows // batch_size
    zeros = jax.tree.map(jnp.zeros_like, weights)
    state, ends = (weights, zeros, zeros), []
    for _ in range(epochs + 1):
        batches = rng.permutation(problem.rows)[: steps * batch_size].reshape(steps, batch_size)
        state = jax.block_until_ready(epoch(state, images, labels, batches.astype(np.int32)))
        ends.append(time.perf_counter())
    assert all(np.isfinite(values).all() for values in state[0].values())
    return epochs * steps * batch_size / (ends[-1] - ends[0])
