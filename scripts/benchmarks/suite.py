"""Check the suite's references against NumPyro's NUTS, and with --remake make them first."""

import argparse
import math
import sys
import time

import torch
from harness import show, show_hardware

from bdlrun.cli.composition import compose_config
from bdlrun.data.references.shipped import ship, shipped_reference
from bdlrun.experiment import computing
from bdlrun.experiment.assembly import assemble
from bdlrun.experiment.references.choice import choose_reference
from bdlrun.metrics.predictive import RunningPredictive
from bdlrun.metrics.resolution import reference_error
from bdlrun.runs.chain_errors import between_halves, chain_values
from bdlrun.settings.dataset import SUITE_PROBLEMS

MAKING = ["reference=checked", "reference_checked.budget=100000000"]
# By distance, and for a problem whose predictive is several times as wide as the others'.
TOLERANCES = {"total_variation": 0.004, "w1": 0.007, "few_rows": 0.015}
CHAINS = 4


def remake(name: str) -> None:
    config = compose_config([f"dataset=suite/{name}", "device=cpu", *MAKING])
    with computing(config):
        setup = assemble(config)
        config.reference_checked.tolerance = TOLERANCES.get(name, TOLERANCES[setup.scorer.distance])
        reference = choose_reference(config, setup).get()
    if not reference.quality["reference_trusted"]:
        sys.exit(f"The reference of {name} is not trusted: {reference.quality}")
    ship(reference, setup.identity)


def against_nuts(name: str, draws: int) -> dict:
    from numpyro_nuts import outputs_by_nuts

    config = compose_config([f"dataset=suite/{name}", "device=cpu"])
    setup, started = assemble(config), time.perf_counter()
    scorer, ours = setup.scorer, shipped_reference(setup.identity, setup.dataset)
    outputs = torch.from_numpy(outputs_by_nuts(config, setup.dataset, CHAINS, draws))
    rows = len(setup.dataset.test)
    predictive = RunningPredictive.empty(scorer, rows, False, CHAINS, draws, [0], None, 10**6)
    for chain, own in enumerate(outputs):
        predictive.add(scorer, own, None, [chain] * draws, list(range(draws)))
    chains = chain_values(scorer, predictive, 0).values
    found = scorer.distances(
        ours.values if ours.cdfs is None else ours.cdfs, scorer.pooled(list(chains))
    )
    distance, error = (
        found["total_variation"],
        reference_error(found | ours.quality, "total_variation"),
    )
    theirs = between_halves(scorer, chains)["total_variation"]
    return {
        "problem": name,
        "parameters": setup.problem.size,
        "rows": setup.problem.rows,
        "R-hat": ours.quality["reference_rhat"],
        "our error": error,
        "NUTS's error": theirs,
        "distance": distance,
        "agrees": "yes" if distance <= math.hypot(error, theirs) else "NO",
        "seconds": time.perf_counter() - started,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=SUITE_PROBLEMS, default=SUITE_PROBLEMS)
    parser.add_argument("--remake", action="store_true", help="write them into the package")
    parser.add_argument("--draws", type=int, default=500, help="of each chain of NUTS")
    options = parser.parse_args()
    show_hardware()
    for name in options.problems if options.remake else ():
        remake(name)
    rows = [against_nuts(name, options.draws) for name in options.problems]
    show("The suite's references against NUTS, in total variation", rows)
    return int(any(row["agrees"] != "yes" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
