"""A Gibbs sweep on MNIST against the authors' library, and how its time grows. One thread."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from eeyore.datasets import DataCounter
from eeyore.models import mlp
from eeyore.samplers import Gibbs as TheirGibbs
from harness import configured, seconds_of, show, show_hardware

from bdlrun.cli.composition import compose_config
from bdlrun.data import Split
from bdlrun.experiment.assembly import assemble
from bdlrun.methods.mcmc.gibbs.sampler import Gibbs
from bdlrun.problem import Problem

PAPER = ("method=gibbs", "dataset=mnist", "method.chains=1", "method.batch_size=3000")
# The variances are tuned for this many sweeps, since the acceptance rate affects the time.
BURN_IN = 200
TIMED_SWEEPS = 100


def our_sweeps(problem: Problem, settings: Gibbs, count: int) -> Callable[[], None]:
    """Whole sweeps after the burn-in, with their random numbers, batches, decisions and counts."""
    method = replace(settings, burn_in=BURN_IN).bind(problem, 0)
    state = method.init()

    def sweeps(count: int = count) -> None:
        for _ in range(count):
            method.advance(state)

    sweeps(BURN_IN)
    return sweeps


def their_sweep(problem: Problem, dtype: torch.dtype) -> Callable[[], None]:
    """A sweep of eeyore, whose time does not depend on the variances."""
    inputs, labels = problem.inputs.flatten(1).to(dtype), problem.targets
    layers = mlp.Hyperparameters([784, 10, 10, 10, 10], [True] * 4, [torch.sigmoid] * 3 + [None])
    zeros = torch.zeros(problem.size, dtype=dtype)
    prior = torch.distributions.Normal(zeros, zeros + problem.prior.std)
    loss = torch.nn.CrossEntropyLoss(reduction="sum")
    sampler = TheirGibbs(
        mlp.MLP(loss, prior=prior, hparams=layers, dtype=dtype),
        theta0=prior.sample(),
        data0=(inputs[:3000], labels[:3000]),
        counter=DataCounter(3000, problem.rows),
        scales=np.sqrt(np.repeat([1e-2, 1e-4, 1e-4, 1e-5], 10)).tolist(),
        node_subblock_size=[10] * 10 + [None] * 30,
    )

    def sweep() -> None:
        rows = torch.randperm(problem.rows)[:3000]
        sampler.draw(inputs[rows], labels[rows])
        assert len(sampler.current["accepted"]) == 810

    return sweep


def against_eeyore() -> None:
    cases = {
        "the paper's variances": ["method.adapt=false"],
        "tuned variances": [],
        "tuned, prior variance 0.1": ["prior.variance=0.1"],
    }
    ours = [our_sweeps(*configured(*PAPER, *more), TIMED_SWEEPS) for more in cases.values()]
    theirs = [their_sweep(configured(*PAPER)[0], dtype) for dtype in (torch.float32, torch.float64)]
    *times, single, double = seconds_of(*ours, *theirs)
    rows = [
        {
            "case": case,
            "ms a sweep": 1000 * seconds / TIMED_SWEEPS,
            "times eeyore in float32": single / seconds * TIMED_SWEEPS,
            "times eeyore in float64": double / seconds * TIMED_SWEEPS,
        }
        for case, seconds in zip(cases, times, strict=True)
    ]
    show(f"eeyore: {single:.2f} s a sweep in float32, {double:.2f} s in its default float64", rows)


def growth() -> None:
    problem, settings = configured(*PAPER)
    dataset = assemble(compose_config([*PAPER, "device=cpu"])).dataset
    train, test = (Split(np.tile(s.inputs, 10), s.targets) for s in (dataset.train, dataset.test))
    wide = assemble(
        compose_config([*PAPER, "device=cpu"]), replace(dataset, train=train, test=test)
    )
    cases = {
        "batch 3,000, 784 inputs": (problem, settings),
        "batch 30,000": (problem, replace(settings, batch_size=30_000)),
        "7,840 inputs": (wide.problem, settings),
    }
    times = seconds_of(*(our_sweeps(*case, count=20) for case in cases.values()))
    rows = [
        {"case": case, "ms a sweep": 1000 * seconds / 20, "relative": seconds / times[0]}
        for case, seconds in zip(cases, times, strict=True)
    ]
    show("Growth, with tuned variances", rows)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    show_hardware()
    against_eeyore()
    growth()
