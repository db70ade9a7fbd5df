"""Training against a plain PyTorch loop, HMC against NumPyro, and how cost grows. On the CPU."""

import argparse
from collections.abc import Callable
from dataclasses import replace

import torch
from harness import configured, seconds_of, show, show_hardware
from plain_loop import PlainMember

from bdlrun.methods import HMC, Method
from bdlrun.problem import Problem

# The large sets are cut to a few thousand rows, which leaves the work of each step as it is.
TRAININGS = {
    "uci-10": ("uci", 10, None),
    "uci-100": ("uci", 100, None),
    "lenet": ("dermamnist", 10, None),
    "resnet20": ("cifar10", 10, 1722),
    "alexnet": ("cifar10", 10, 1911),
    "cnn_lstm": ("imdb", 10, 3133),
}
LEAPFROG_STEPS = 50


def stepper(problem: Problem, settings: Method, steps: int) -> Callable[[], int]:
    """Each call takes more steps of one run, and returns the work done."""
    method = replace(settings, arrival="none").bind(problem, seed=0)
    state = method.init()

    def advance() -> int:
        nonlocal state
        work = 0
        for _ in range(steps):
            state, step = method.step(state)
            work += step.work
        return work

    advance.execution = method.plan.execution
    return advance


def training_row(name: str) -> dict[str, object]:
    dataset, members, rows = TRAININGS[name]
    overrides = ["method=ae", f"dataset={dataset}", f"method.budget={100 * members}"]
    if name == "alexnet":
        overrides += ["model=alexnet", "preset=cifar10_c_ae", "prior.variance=0.05"]
    problem, settings = configured(*overrides)
    if rows is not None:
        # Whether to compile is decided for the run on all the rows.
        compiled = "compiled autograd" in settings.bind(problem, 0).plan.execution
        problem, settings = configured(
            *overrides, f"dataset.train_size={rows}", f"method.compile={compiled}"
        )
    repeats = 10 if dataset == "uci" else 1
    ours, plain = stepper(problem, settings, repeats), PlainMember(problem, settings)
    epochs = ours()
    seconds, plain_seconds = seconds_of(
        ours, lambda: [plain.epoch() for _ in range(repeats)], rounds=3
    )
    return {
        "case": name,
        "rows": problem.rows,
        "plain loop": repeats / plain_seconds,
        "bdlrun": epochs / seconds,
        "ratio": epochs / seconds / (repeats / plain_seconds),
        "how": ours.execution,
    }


def hmc_row(dataset: str, chains: int) -> dict[str, object]:
    import numpyro_hmc

    problem, _ = configured(f"dataset={dataset}")
    settings = HMC(warmup=0, chains=chains, leapfrog_steps=LEAPFROG_STEPS, jitter=0, step_size=1e-4)
    count = 64 // chains
    theirs = numpyro_hmc.trajectories(problem, chains, LEAPFROG_STEPS, count)
    seconds, *their_seconds = seconds_of(stepper(problem, settings, count), *theirs)
    gradients, best = chains * LEAPFROG_STEPS * count, min(their_seconds)
    return {
        "case": f"{dataset}, {chains} chains",
        "NumPyro": gradients / best,
        "bdlrun": gradients / seconds,
        "ratio": best / seconds,
    }


def growth_rows() -> list[dict[str, object]]:
    small, settings = configured(
        "method=ae", "dataset=uci", "dataset.name=power", "dataset.train_size=600"
    )
    large, _ = configured("dataset=uci", "dataset.name=power", "dataset.train_size=6000")
    cases = {
        "600 rows, 10 members": (small, settings),
        "6,000 rows": (large, settings),
        "100 members": (small, replace(settings, budget=10_000)),
    }
    times = seconds_of(*(stepper(*case, steps=10) for case in cases.values()))
    return [
        {"case": case, "ms": 100 * seconds, "relative": seconds / times[0]}
        for case, seconds in zip(cases, times, strict=True)
    ]


if __name__ == "__main__":
    everything = [*TRAININGS, "growth", "hmc"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=everything, default=everything)
    chosen = parser.parse_args().only
    torch.manual_seed(0)
    show_hardware()
    if names := [name for name in TRAININGS if name in chosen]:
        show("Member-epochs a second", [training_row(name) for name in names])
    if "growth" in chosen:
        show("One epoch of every member, UCI MLP", growth_rows())
    if "hmc" in chosen:
        rows = [hmc_row(dataset, chains) for dataset in ("uci", "digits") for chains in (4, 32)]
        show("HMC gradients a second, summed over chains", rows)
