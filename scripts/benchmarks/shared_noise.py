"""What it does to W1 when all members share their noise draws, as in the SAE authors' code."""

import argparse
import math
from collections.abc import Iterator

import numpy as np
import torch
from harness import show

import bdlrun
from bdlrun.experiment.assembly import assemble
from bdlrun.experiment.papers.sae import EXHIBITS
from bdlrun.metrics.scorers.values import PREDICTIVE_SAMPLES
from bdlrun.runs.result import Result

_REPEATS = 5


def distances(result: Result, rng: np.random.Generator) -> Iterator[tuple[float, float]]:
    """W1 with each member's own noise and with shared noise, for several samplings."""
    posterior, test = bdlrun.load(result), assemble(result.config).dataset.test
    scorer, rows = posterior.scorer, posterior.network_rows(test.inputs)
    reference = scorer.standardised(result.reference().values)
    outputs = torch.cat([some for _, some in posterior.finite_outputs(rows)])
    members = posterior.likelihood.distribution(outputs)
    means, deviations = (each.numpy()[:, None] for each in (members.mean, members.stddev))
    shape = len(outputs), math.ceil(PREDICTIVE_SAMPLES / len(outputs)), len(rows)

    def w1(noise: np.ndarray) -> float:
        samples = (means + deviations * noise).reshape(-1, len(rows))
        return scorer.distances(rng.permutation(samples)[:PREDICTIVE_SAMPLES].T, reference)["w1"]

    for _ in range(_REPEATS):
        noise = rng.normal(size=shape)
        yield w1(noise), w1(noise[:1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="given to every run")
    overrides, rng, rows = parser.parse_args().overrides, np.random.default_rng(0), []
    for cell in EXHIBITS["sae_fidelity"].cells:
        if cell.row == "uci minus_w1":
            seeds = (f"seed={seed}" for seed in range(cell.job.seeds))
            runs = [bdlrun.run(*cell.job.overrides, seed, *overrides) for seed in seeds]
            own, shared = np.mean([pair for run in runs for pair in distances(run, rng)], 0)
            rows.append({"ensemble": cell.column, "own noise": own, "shared noise": shared})
    show("W1 on energy's gap split 0", rows)


if __name__ == "__main__":
    main()
