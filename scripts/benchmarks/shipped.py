"""Make the references of built-in problems that ship with bdlrun, and write them into the package.

The rounds are cached under the data folder, so a stopped call goes on where it was.
"""

import argparse
import logging
from dataclasses import replace

import numpy as np
from harness import show, show_hardware

from bdlrun.cli.composition import compose_config
from bdlrun.data.references.reference import ChainValues, Reference
from bdlrun.data.references.shipped import ship
from bdlrun.experiment import computing
from bdlrun.experiment.assembly import assemble
from bdlrun.experiment.references.choice import choose_reference
from bdlrun.metrics.scorer import Scorer

SETTINGS = {
    "digits": ["reference_checked.tolerance=0.002", "reference_checked.budget=100000000"],
    # These chains stay apart, so more of them lower the error faster than longer ones.
    "uci": [
        "dataset.standardize_on=all",
        "reference_checked.chains=64",
        "reference_checked.budget=44000000",
    ],
}
# The chains serve only for error bars, so the file keeps them in this many groups,
GROUPS = 8
# and those of a regression, whose rows are large, for about this many test rows.
ROWS_OF_A_REGRESSION = 64


def with_fewer_chains(reference: Reference, scorer: Scorer) -> Reference:
    chains, step = reference.chains, 1
    if reference.cdfs is not None:
        step = max(1, chains.values.shape[1] // ROWS_OF_A_REGRESSION)
    groups = np.array_split(chains.values[:, ::step], GROUPS)
    pooled = np.stack([scorer.pooled(list(group)) for group in groups]).astype(np.float32)
    return replace(reference, chains=ChainValues(pooled, chains.stride * step))


def remake(dataset: str) -> dict[str, object]:
    keys = [f"dataset={dataset}", "device=cpu", "reference=checked", *SETTINGS[dataset]]
    config = compose_config(keys)
    with computing(config):
        setup = assemble(config)
        reference = choose_reference(config, setup).get()
    ship(with_fewer_chains(reference, setup.scorer), setup.identity)
    shown = "error", "error_chains", "error_starts", "error_lengths", "rhat", "trusted", "passes"
    return {"dataset": dataset} | {name: reference.quality[f"reference_{name}"] for name in shown}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    datasets = parser.parse_args().datasets
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    show_hardware()
    show("The shipped references", [remake(dataset) for dataset in datasets])
