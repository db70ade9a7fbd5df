"""Which run a problem and its settings make, and whether a stored run is that one."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bdlrun.errors import NonFiniteError, UsageError
from bdlrun.experiment.assembly import ConfiguredProblem
from bdlrun.runs.checkpoints import Checkpoints
from bdlrun.runs.evaluator import Evaluator
from bdlrun.runs.folder import RunFolder
from bdlrun.runs.formats import with_digests_as_stored
from bdlrun.runs.identity import (
    Identity,
    array_digest,
    differences,
    problem_part,
    rows_digest,
    settings_identity,
)
from bdlrun.runs.preparation import RunPreparation, read_preparation
from bdlrun.runs.record import new_record
from bdlrun.runs.result import Result
from bdlrun.runs.stored_draws import read_shards
from bdlrun.settings import Config


def run_identity(config: Config, setup: ConfiguredProblem) -> Identity:
    """Returns a run's identity, without its reference and the run that it continues."""
    method = config.method
    identity = setup.identity | settings_identity(config) | method.code_digests()
    identity["method_version"] = method.version
    identity["ood"] = None if setup.ood_inputs is None else array_digest(setup.ood_inputs)
    shifts = setup.dataset.shifts
    return identity | {f"shifts.{name}": rows_digest(rows) for name, rows in shifts.items()}


def locate(
    config: Config, setup: ConfiguredProblem, reference_identity: str | None = None
) -> RunFolder:
    """Returns the folder that the run belongs in, which need not exist yet."""
    earlier_id = Result.load(config.continue_from).record["id"] if config.continue_from else None
    identity = run_identity(config, setup)
    identity |= {"reference": reference_identity, "continued_from": earlier_id}
    record = new_record(setup.problem, setup.dataset, identity)
    record["network"] = setup.network
    record["reference_temperature"] = config.temperature_of_reference
    name = f"{config.dataset.kind}-{config.model.kind}-{config.method.kind}-{record['id']}"
    return RunFolder(Path(config.run_dir or Path(config.output_dir, name)).expanduser(), record)


def preparation_to_reuse(folder: str | Path | None, config: Config) -> RunPreparation | None:
    """Returns the split and the scaling of the finished run that a command builds on.

    The answer is None if the command asks for other data settings. Its data is then prepared as it
    asks, so that the difference is seen and is not overridden.
    """
    if not folder:
        return None
    run = Result.load(folder)
    theirs, ours = (
        asdict(settings.dataset) | {"path": None, "test_path": None}
        for settings in (run.config, config)
    )
    return read_preparation(run.folder) if theirs == ours else None


def identity_as_stored(
    ours: Identity, stored: Identity, folder: Path, setup: ConfiguredProblem
) -> Identity:
    """Returns `ours` in a form that can be compared with the identity `stored` in `folder`."""
    return with_digests_as_stored(ours, stored, partial(reproduces_checkpoint, folder, setup))


def problem_differences(run: Result, setup: ConfiguredProblem) -> list[str]:
    """Returns a line for each way in which the run's problem differs from this one."""
    stored = problem_part(run.record["identity"])
    return differences(stored, identity_as_stored(setup.identity, stored, run.folder, setup))


def reproduces_checkpoint(folder: Path, setup: ConfiguredProblem) -> bool | None:
    """Whether this problem computes what the run's last checkpoint holds.

    The answer is None if the checkpoint holds nothing that can be computed again.
    """
    try:
        saved = Checkpoints(folder).load()
        if saved is None:
            return None
        checks = _gives_log_density(saved, setup), _gives_predictions(saved, folder, setup)
    except UsageError:
        return None
    except (NonFiniteError, RuntimeError):  # The stored weights do not even fit this network.
        return False
    verdicts = [verdict for verdict in checks if verdict is not None]
    return all(verdicts) if verdicts else None


def _gives_log_density(saved: dict[str, Any], setup: ConfiguredProblem) -> bool | None:
    """HMC's state holds the log-density of its position, even where no draws are stored."""
    point = (saved["method"] or {}).get("point")
    if not point:
        return None
    log_density = setup.problem.log_posterior(point["theta"].to(setup.problem.device)).cpu()
    return torch.allclose(log_density, point["log_density"], rtol=1e-5, atol=1e-3)


def _gives_predictions(
    saved: dict[str, Any], folder: Path, setup: ConfiguredProblem
) -> bool | None:
    """The running sums over the test rows can be recomputed if every draw was stored."""
    shards, draw_count = saved["store"]["shards"], saved["progress"]["draws"]
    if not draw_count or sum(shard["draws"] for shard in shards) < draw_count:
        return None
    evaluator = Evaluator(setup.problem, setup.dataset, setup.scorer)
    evaluation, added = evaluator.init(1, draw_count, False, []), 0
    for shard in read_shards(folder / "posterior", shards):
        draws = shard.to(setup.problem.device)
        indices = list(range(added, added + len(draws.theta)))
        evaluator.add(evaluation, draws.theta, [0] * len(indices), indices, draws.centres)
        added += len(indices)
    stored_sums = saved["evaluation"]["predictives"]["test"]["sums"]
    return all(
        torch.allclose(
            sums.sum((0, 1)), stored_sums[name].sum((0, 1)), rtol=1e-3, atol=1e-4 * draw_count
        )
        for name, sums in evaluation.predictives["test"].sums.items()
        if name in ("probs", "mean", "variance")
    )
