"""Train a few members of an anchored ensemble, and give their speed and their held-out NLL.

The members' seeds are the same at every precision, and the rows that score them are held out of the
training rows. `scripts/gpu-study` compares the results of several calls.
"""

import argparse
import json
import os
import time
from pathlib import Path
from typing import Any

from bdlrun.cli.composition import compose_config
from bdlrun.core.devices import repeatable, wait_for
from bdlrun.experiment import computing
from bdlrun.experiment.assembly import ConfiguredProblem, assemble
from bdlrun.experiment.precision import settled_precision
from bdlrun.settings import Config

MEMBERS = 4
EPOCHS = 4


def by_bdlrun(config: Config, setup: ConfiguredProblem) -> dict[str, Any]:
    """The speed includes each epoch's pass over the rows that pick the best epoch."""
    problem, validation = setup.problem, setup.dataset.validation
    problem.precision = settled_precision(config, problem.device)
    method = config.method.bind(problem, config.seed)
    state, members, epochs, ends = method.init(), [], [], []
    while sum(epochs) < method.plan.work:
        state, step = method.step(state)
        wait_for(problem.device)
        epochs.append(step.work)
        ends.append(time.perf_counter())
        members += [] if step.draws is None else list(step.draws.theta)

    inputs = problem.network.features(validation.inputs, setup.dataset.preprocessor.scale_inputs)
    targets = problem.targets.new_tensor(validation.targets)
    fits = [problem.log_likelihood(theta[None], inputs, targets).item() for theta in members]
    # The first step compiles, so the clock starts after it.
    rows = sum(epochs[1:]) * len(method.trainer.batches.rows)
    return {
        "rows_a_second": rows / (ends[-1] - ends[0]),
        "held_out_nll": [-fit / len(targets) for fit in fits],
        "precision": method.trainer.gradients.route.precision,
        "execution": method.plan.execution,
        "declined": problem.network.declined,
    }


def by_jax(config: Config, setup: ConfiguredProblem) -> dict[str, Any]:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Torch holds the rows on the same GPU.
    import jax
    import jax_resnet

    if (jax.default_backend() == "cpu") != (setup.problem.device.type == "cpu"):
        raise SystemExit(f"JAX would run on its {jax.default_backend()} backend, and torch not.")
    speed = jax_resnet.rows_a_second(setup.problem, config.method.batch_size, config.method.epochs)
    return {"rows_a_second": speed, "execution": f"JAX {jax.__version__}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="+", metavar="KEY=VALUE", help="such as dataset=cifar10")
    parser.add_argument("--jax", action="store_true", help="time JAX's ResNet-20 instead")
    parser.add_argument("--out", type=Path, help="also write the result to this file")
    options = parser.parse_args()
    length = f"method.budget={MEMBERS * EPOCHS}", f"method.epochs={EPOCHS}"
    # A long run would be compiled on a GPU, so this short one is too.
    usual = "method=ae", *length, "method.compile=true", "dataset.validation=0.1"
    config = compose_config([*usual, *options.overrides])
    with computing(config):
        setup = assemble(config)
        with repeatable(setup.problem.device):
            result = json.dumps((by_jax if options.jax else by_bdlrun)(config, setup), indent=2)
    print(result)
    if options.out:
        options.out.write_text(result)


if __name__ == "__main__":
    main()
