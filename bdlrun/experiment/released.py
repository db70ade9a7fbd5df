"""Runs that release 0.1.0 made of a user's network.

Its identity could miss an edit. So such a run is taken up only as far as what it stored shows
that today's network is the one that it had.
"""

from dataclasses import replace
from pathlib import Path

import torch

from bdlrun.errors import NonFiniteError, UsageError
from bdlrun.evaluation.evaluator import Evaluator
from bdlrun.experiment.assembly import Setup
from bdlrun.runs.checkpoints import Checkpoints
from bdlrun.runs.formats import Identity
from bdlrun.runs.stored_draws import read_shards
from bdlrun.support.remarks import Remark

UNVERIFIED = Remark(
    "unverified_network",
    "Release 0.1.0 made some of these draws, and stored too little to confirm that its network was "
    "today's. If you have changed code or frozen weights since, run afresh with restart=true.",
)


def is_released(identity: Identity) -> bool:
    return "model_code" in identity


def as_released(setup: Setup) -> Setup:
    identity = {key: value for key, value in setup.identity.items() if key != "model_digest"}
    return replace(setup, identity=identity | {"model_code": setup.model_code})


def identity_like(theirs: Identity, setup: Setup, folder: Path) -> Identity:
    """The setup's identity, in the terms of the run in this folder."""
    if is_released(theirs) and had_this_network(folder, setup) is not False:
        return as_released(setup).identity
    return setup.identity


def had_this_network(folder: Path, setup: Setup) -> bool | None:
    """None if the run's last checkpoint cannot tell."""
    problem = setup.problem
    try:
        saved = Checkpoints(folder).load()
        if saved is None:
            return None
        if point := (saved["method"] or {}).get("point"):  # HMC, which may store no draws
            found = problem.log_posterior(point["theta"].to(problem.device)).cpu()
            if not torch.allclose(found, point["log_density"], 1e-5, 1e-3):
                return False
        shards, draws = saved["store"]["shards"], saved["progress"]["draws"]
        if sum(shard["draws"] for shard in shards) < draws:
            return True if point else None
        evaluator = Evaluator(problem, setup.scorer)
        again, seen = evaluator.init(1, max(1, draws), False, []), 0
        for each in read_shards(folder / "posterior", shards):
            indices = list(range(seen, seen := seen + len(each.theta)))
            evaluator.add(again, each.theta.to(problem.device), [0] * len(indices), indices)
    except UsageError:
        return None
    except (NonFiniteError, RuntimeError):  # the draws do not even fit it
        return False
    stored = saved["evaluation"]["predictives"]["test"]["sums"]
    return all(
        torch.allclose(sums.sum((0, 1)), stored[name].sum((0, 1)), 1e-3, 1e-4 * draws)
        for name, sums in again.predictives["test"].sums.items()
        if name in ("probs", "mean", "variance")
    )
