"""Whether a stored run was made for the problem at hand."""

from dataclasses import replace
from pathlib import Path

import torch

from bdlrun.core import user_code
from bdlrun.errors import NonFiniteError, UsageError
from bdlrun.experiment.assembly import Setup
from bdlrun.runs.checkpoints import Checkpoints
from bdlrun.runs.evaluator import Evaluator
from bdlrun.runs.identity import LATER_DIGESTS, Identity, problem_part
from bdlrun.runs.stored_draws import read_shards


def as_stored(setup: Setup, identity: Identity, folder: Path) -> Setup:
    """With the digests of the run in `folder`, where older ones are found to mean the same."""
    theirs = problem_part(identity)
    ours = {k: v for k, v in setup.identity.items() if k in theirs or k not in LATER_DIGESTS}
    if "model_code" in theirs and "model_digest" in ours:
        is_same = reproduces(folder, setup)
        if is_same is None and (factory := ours.get("model.factory")):
            file = user_code.split_function(factory)[0]
            is_same = theirs["model_code"] == user_code.source_digest(file)
        if is_same:
            del ours["model_digest"]
            ours["model_code"] = theirs["model_code"]
    return replace(setup, identity=ours)


def reproduces(folder: Path, setup: Setup) -> bool | None:
    """Whether the problem gives what the run's last checkpoint holds. None if it holds nothing."""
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
        if not draws or sum(shard["draws"] for shard in shards) < draws:
            return True if point else None
        evaluator = Evaluator(problem, setup.dataset, setup.scorer)
        again, seen = evaluator.init(1, draws, False, []), 0
        for each in (part.to(problem.device) for part in read_shards(folder / "posterior", shards)):
            indices = list(range(seen, seen := seen + len(each.theta)))
            evaluator.add(again, each.theta, [0] * len(indices), indices, each.centres)
    except UsageError:
        return None
    except (NonFiniteError, RuntimeError):  # the draws do not even fit the network
        return False
    stored = saved["evaluation"]["predictives"]["test"]["sums"]
    return all(
        torch.allclose(sums.sum((0, 1)), stored[name].sum((0, 1)), 1e-3, 1e-4 * draws)
        for name, sums in again.predictives["test"].sums.items()
        if name in ("probs", "mean", "variance")
    )
