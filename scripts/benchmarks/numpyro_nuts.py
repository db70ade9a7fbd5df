"""The suite's problems written again for NumPyro, with none of bdlrun's networks or densities."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import distributions
from numpyro.infer import MCMC, NUTS

from bdlrun.core.network.shared_noise import PRIOR_MEAN, PRIOR_VARIANCE
from bdlrun.data import Dataset
from bdlrun.settings import Config


def network(config: Config, inputs: jax.Array, outputs: int) -> jax.Array:
    def weights(name: str, *shape: int) -> jax.Array:
        prior = distributions.Normal(0, math.sqrt(config.prior.variance))
        return numpyro.sample(name, prior.expand(shape).to_event())

    values, hidden = inputs, getattr(config.model, "hidden", [])
    if config.model.kind == "cnn":
        windows = [inputs[:, 0, i : i + 6, j : j + 6] for i in range(3) for j in range(3)]
        values = jnp.tanh(jnp.stack(windows, -1) @ weights("filters", 9, 4) + weights("shift", 4))
        values = values.reshape(-1, 3, 2, 3, 2, 4).mean((2, 4))
    values = values.reshape(len(inputs), -1)
    for layer, width in enumerate([*hidden, outputs]):
        if layer:
            values = getattr(jax.nn, config.model.activation)(values)
        values = values @ weights(f"w{layer}", values.shape[1], width) + weights(f"b{layer}", width)
    return values


def outputs_by_nuts(config: Config, dataset: Dataset, chains: int, draws: int) -> np.ndarray:
    """`[chains, draws, test rows, outputs]`. The logarithm of a shared noise is the last output."""
    noise, classes, rows = config.likelihood.noise_std, len(dataset.class_names), len(dataset.train)
    inputs = jnp.concatenate([dataset.train.inputs, dataset.test.inputs])

    def model() -> None:
        outputs = network(config, inputs, classes or (2 if noise is None else 1))
        if noise == "shared":
            prior = distributions.Normal(PRIOR_MEAN, math.sqrt(PRIOR_VARIANCE))
            log_std = numpyro.sample("log_std", prior)
            outputs = jnp.column_stack([outputs, jnp.full(len(outputs), log_std)])
        numpyro.deterministic("test", outputs[rows:])
        mean, last = outputs[:rows, 0], outputs[:rows, -1]
        std = {None: jax.nn.softplus(last), "shared": jnp.exp(last)}.get(noise, noise)
        if classes:
            each = distributions.Categorical(logits=outputs[:rows])
        elif config.likelihood.kind == "student_t":
            df = config.likelihood.df
            each = distributions.StudentT(df, mean, std * math.sqrt(1 - 2 / df))
        else:
            each = distributions.Normal(mean, std)
        numpyro.sample("targets", each, obs=dataset.train.targets)

    sampler = MCMC(
        NUTS(model, target_accept_prob=0.9),
        num_warmup=300,
        num_samples=draws,
        num_chains=chains,
        chain_method=lambda run: lambda each: jax.lax.map(run, each),
        progress_bar=False,
    )
    sampler.run(jax.random.key(0))
    return np.array(sampler.get_samples(group_by_chain=True)["test"])
