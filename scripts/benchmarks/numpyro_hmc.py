"""The baseline for HMC: NumPyro on the same MLP, prior, likelihood and rows."""

import os
from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch

from bdlrun.backends.recognition import recognise
from bdlrun.core.kernel_layout import TANH
from bdlrun.problem import Problem

# A device for each core, so that NumPyro can run chains in parallel as well as vectorised.
os.environ["XLA_FLAGS"] = f"--xla_force_host_platform_device_count={torch.get_num_threads()}"
os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import numpyro
from numpyro import distributions
from numpyro.infer.hmc import hmc
from numpyro.infer.util import initialize_model


def trajectories(
    problem: Problem, chains: int, leapfrog_steps: int, count: int
) -> list[Callable[[], None]]:
    """Compiled loops of `count` trajectories, one for each way of running the chains."""
    mlp = recognise(problem.network, problem.likelihood)
    inputs, targets = problem.inputs.flatten(1).numpy(), problem.targets.numpy()

    def model() -> None:
        values, prior = inputs, distributions.Normal(0, problem.prior.std)
        for layer, (fan_in, width) in enumerate(pairwise(mlp.widths.tolist())):
            if layer:
                values = jax.nn.tanh(values) if mlp.activation == TANH else jax.nn.relu(values)
            weights = numpyro.sample(f"w{layer}", prior.expand([fan_in, width]).to_event())
            values = values @ weights + numpyro.sample(
                f"b{layer}", prior.expand([width]).to_event()
            )
        if problem.likelihood.task == "regression":
            likelihood = distributions.Normal(values[:, 0], jax.nn.softplus(values[:, 1]))
        else:
            likelihood = distributions.Categorical(logits=values)
        numpyro.sample("y", likelihood, obs=targets)

    setup = initialize_model(jax.random.key(0), model, init_strategy=numpyro.infer.init_to_median)
    init, sample = hmc(setup.potential_fn, algo="HMC")
    fixed = {"adapt_step_size": False, "adapt_mass_matrix": False, "trajectory_length": None}
    start = init(setup.param_info, 0, step_size=1e-4, num_steps=leapfrog_steps, **fixed)

    def chain(key: jax.Array) -> jax.Array:
        end = jax.lax.fori_loop(0, count, lambda _, s: sample(s), start._replace(rng_key=key))
        return end.num_steps, end.potential_energy

    def timed(run: Callable, keys: jax.Array) -> Callable[[], None]:
        def work() -> None:
            steps, energy = run(keys)
            assert (np.asarray(steps) == leapfrog_steps).all()
            assert np.isfinite(energy).all()

        return work

    keys = jax.random.split(jax.random.key(1), chains)
    by_device = keys.reshape(np.gcd(chains, jax.device_count()), -1)
    return [
        timed(jax.jit(jax.vmap(chain)), keys),
        timed(jax.pmap(jax.vmap(chain)), by_device),
        timed(jax.pmap(lambda own: jax.lax.map(chain, own)), by_device),
    ]
