"""Distance to the reference against cost: our methods and other libraries', on one core."""

import argparse
import logging
import os
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# Before JAX starts its threads, so that every side has the same single core.
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
warnings.simplefilter("ignore", FutureWarning)

import numpy as np
import torch
from harness import Point, show, show_hardware
from sklearn.datasets import load_wine

import bdlrun
from bdlrun.cli.composition import compose_config
from bdlrun.experiment.assembly import assemble
from bdlrun.metrics.predictive import predict

PASSES, CLOSE = 1000, 0.01
_SMALL = "model.hidden=[32] model.activation=tanh prior.variance=0.2"
PROBLEMS = {
    "digits": "dataset=digits reference_hmc.iterations=500 reference_hmc.leapfrog_steps=60",
    "boston": f"dataset=uci dataset.name=boston {_SMALL} likelihood.noise_std=0.3 reference=hmc "
    "reference_hmc.leapfrog_steps=100 reference_hmc.iterations=600",
    "wine": f"dataset=arrays dataset.path={{folder}}/wine.npz {_SMALL}",
}
OURS = ("sghmc", "sgld", "mclmc", "laplace", "swag", "ivon", "vi")
Row = dict[str, Any]


def our_curve(overrides: list[str], method: str, budget: int, seed: int) -> tuple[list[Point], Any]:
    keys = f"method={method} method.budget={budget} seed={seed}".split()
    result = bdlrun.run(*overrides, *keys)
    name = "total_variation" if "total_variation" in result.metrics else "w1"
    columns = ("passes", "seconds", name)
    return [Point(*(float(row[c]) for c in columns)) for row in result.table("curve")], result


def row_of(name: str, curves: list[list[Point]]) -> Row:
    """Means over the seeds. The time to come close is given only if every seed does."""
    passes, seconds, distance = np.mean([curve[-1] for curve in curves], 0)
    times = [next((p.seconds for p in curve if p.distance <= CLOSE), None) for curve in curves]
    row = {"method": name, "passes": round(passes), "seconds": seconds, "distance": distance}
    return row | {f"seconds to {CLOSE}": "" if None in times else np.mean(times)}


def rows_for(overrides: list[str], seeds: int, with_peers: bool) -> Iterator[Row]:
    ours = [(method, PASSES) for method in OURS]
    for method, budget in (*ours, ("mclmc", 2500), ("mclmc", 4000)):
        runs = [our_curve(overrides, method, budget, seed) for seed in range(seeds)]
        yield row_of(method, [curve for curve, _ in runs])
    if not with_peers:
        return
    import jax_peers
    import torch_peers

    setup, reference = assemble(compose_config(overrides)), runs[0][1].reference().values
    problem, scorer, dataset = setup.problem, setup.scorer, setup.dataset
    test = problem.network.features(dataset.test.inputs, dataset.preprocessor.scale_inputs)

    def of_outputs(outputs: torch.Tensor) -> float:
        if not outputs.isfinite().all():
            return np.inf
        values = predict(scorer, [outputs], len(test), len(outputs)).values
        return scorer.distances(values, scorer.standardised(reference))[scorer.distance]

    def of_draws(theta: Any) -> float:
        theta = torch.tensor(np.asarray(theta))
        return of_outputs(problem.network.outputs(theta[:: len(theta) // 1000 + 1], test))

    # A peer's settings are chosen by the reference, which ours never see.
    searches = {
        "posteriors SGLD": {
            f"lr {lr:g}": [torch_peers.sgld(problem, lr, PASSES, of_draws)]
            for lr in (3e-5, 1e-4, 3e-4, 1e-3)
        },
        "laplace-torch": {
            k: [v] for k, v in torch_peers.laplace(problem, test, of_outputs).items()
        },
        "BlackJAX MCLMC": {
            f"preconditioned {scaled}": jax_peers.mclmc(problem, 4000, scaled, seeds, of_draws)
            for scaled in (False, True)
        },
        "NumPyro NUTS": {
            f"warm-up {warmup}": jax_peers.nuts(problem, warmup, 40_000, seeds, of_draws)
            for warmup in (20, 50)
        },
    }
    for name, tried in searches.items():
        rows = [row_of(f"{name}, {setting}", curves) for setting, curves in tried.items()]
        yield min(rows, key=lambda row: (row[f"seconds to {CLOSE}"] or np.inf, row["distance"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", default=list(PROBLEMS), help=", ".join(PROBLEMS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--without-peers", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.INFO)  # a peer turns every logger on
    show_hardware()
    with tempfile.TemporaryDirectory() as folder:
        wine = load_wine()
        np.savez(Path(folder, "wine.npz"), x=wine.data, y=wine.target)
        quiet = f"device=cpu threads=1 report.enabled=false output_dir={folder}"
        for name in options.problems:
            overrides = f"{PROBLEMS[name].format(folder=folder)} {quiet}".split()
            show(name, list(rows_for(overrides, options.seeds, not options.without_peers)))


if __name__ == "__main__":
    main()
