"""BlackJAX's MCLMC and NumPyro's NUTS on a problem with a tanh MLP. Compiling is not timed."""

import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import blackjax
import jax
import numpy as np
from harness import Point
from numpyro.infer.hmc import hmc

from bdlrun.backends.recognition import recognise
from bdlrun.core.kernel_layout import TANH
from bdlrun.problem import Problem

Distance = Callable[[Any], float]


def _log_posterior(problem: Problem) -> Callable[[jax.Array], jax.Array]:
    mlp = recognise(problem.network, problem.likelihood)
    assert mlp.activation == TANH
    inputs, targets = problem.inputs.flatten(1).numpy(), problem.targets.numpy()

    def log_posterior(theta: jax.Array) -> jax.Array:
        values = inputs
        for layer, (fan_in, width) in enumerate(pairwise(mlp.widths.tolist())):
            own = theta[mlp.first_parameter[layer] :][: (fan_in + 1) * width]
            values = jax.nn.tanh(values) if layer else values
            values = values @ own[:-width].reshape(width, fan_in).T + own[-width:]
        if problem.likelihood.task == "regression":
            fit = -(((values[:, 0] - targets) / mlp.noise_std) ** 2).sum() / 2
        else:
            fit = (jax.nn.log_softmax(values) * jax.nn.one_hot(targets, values.shape[1])).sum()
        return fit - (theta**2).sum() / (2 * problem.prior.variance)

    theta = problem.initial(0, [0, 1])
    ours, theirs = problem.log_posterior(theta).numpy(), jax.vmap(log_posterior)(theta.numpy())
    np.testing.assert_allclose(theirs[0] - theirs[1], ours[0] - ours[1], rtol=1e-3, atol=0.05)
    return log_posterior


def _curve(draws: Any, passes: Any, seconds: Any, distance: Distance) -> list[Point]:
    """At counts of draws that grow as our own curves' do."""
    counts = np.unique(np.geomspace(1, len(draws), 40).round().astype(int))
    return [Point(passes[n - 1], seconds[n - 1], distance(draws[:n])) for n in counts]


def nuts(
    problem: Problem, warmup: int, passes: int, seeds: int, distance: Distance
) -> list[list[Point]]:
    log_posterior = _log_posterior(problem)
    init, sample = hmc(lambda theta: -log_posterior(theta), algo="NUTS")
    sample, curves = jax.jit(sample), []
    for seed in range(seeds):
        state = init(problem.initial(seed, [0])[0].numpy(), warmup, rng_key=jax.random.key(seed))
        jax.block_until_ready(sample(sample(state)))
        started, spent, records = time.perf_counter(), 0, []
        while spent < passes or len(records) <= warmup:
            state = sample(state)
            spent += int(state.num_steps)
            records.append((state.z, spent, time.perf_counter() - started))
        curves.append(_curve(*zip(*records[warmup:], strict=True), distance))
    return curves


def mclmc(
    problem: Problem, passes: int, is_scaled: bool, seeds: int, distance: Distance
) -> list[list[Point]]:
    """Its default integrator takes two gradients a step. Its tuning takes a third of the steps."""
    log_posterior, steps = _log_posterior(problem), passes // 2

    @jax.jit
    def tune(theta: jax.Array, key: jax.Array) -> Any:
        first, second = jax.random.split(key)
        return blackjax.mclmc_find_L_and_step_size(
            mclmc_kernel=blackjax.mcmc.mclmc.build_kernel(),
            num_steps=steps,
            state=blackjax.mcmc.mclmc.init(theta, log_posterior, first),
            rng_key=second,
            logdensity_fn=log_posterior,
            diagonal_preconditioning=is_scaled,
        )

    @jax.jit
    def sample(state: Any, tuned: Any, keys: jax.Array) -> jax.Array:
        sampler = blackjax.mclmc(
            log_posterior, tuned.L, tuned.step_size, inverse_mass_matrix=tuned.inverse_mass_matrix
        )

        def step(state: Any, key: jax.Array) -> tuple[Any, jax.Array]:
            state = sampler.step(key, state)[0]
            return state, state.position

        return jax.lax.scan(step, state, keys)[1]

    curves = []
    for seed in (0, *range(seeds)):  # the first round compiles
        theta, key = problem.initial(seed, [0])[0].numpy(), jax.random.key(seed)
        started = time.perf_counter()
        state, tuned, used = jax.block_until_ready(tune(theta, key))
        keys, tuning = jax.random.split(key, steps - int(used)), time.perf_counter() - started
        draws = np.asarray(sample(state, tuned, keys))
        seconds = np.linspace(tuning, time.perf_counter() - started, len(draws) + 1)[1:]
        curves.append(_curve(draws, 2 * np.arange(int(used) + 1, steps + 1), seconds, distance))
    return curves[1:]
