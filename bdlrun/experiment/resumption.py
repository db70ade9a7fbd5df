"""Going on with a stopped run of any release, from what its folder holds."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from bdlrun.errors import UsageError
from bdlrun.experiment import complete, computing, run
from bdlrun.experiment.assembly import ConfiguredProblem, assemble
from bdlrun.experiment.identification import (
    identity_as_stored,
    reproduces_checkpoint,
    run_identity,
)
from bdlrun.experiment.references.choice import ReferenceChoice, reference_to_go_on_with
from bdlrun.runs.checkpoints import Checkpoints
from bdlrun.runs.files import read_record, read_settings
from bdlrun.runs.folder import RunFolder, resume_command
from bdlrun.runs.formats import FORMAT_VERSION
from bdlrun.runs.identity import CIRCUMSTANCES, CODE_DIGESTS, Identity, differences
from bdlrun.runs.preparation import read_preparation
from bdlrun.runs.result import Result
from bdlrun.settings import Config
from bdlrun.settings.config import IN_MEMORY, KEYS_THAT_NAME_CODE, code_named_by, objects_needed
from bdlrun.settings.schemas import config_from, with_values

log = logging.getLogger(__name__)

# These keys of the identity are checked separately, or may differ when a run is resumed.
_NOT_DATA_OR_SETTINGS = {
    "reference",
    "continued_from",
    "method_version",
    "method.name",
    *CODE_DIGESTS,
    *KEYS_THAT_NAME_CODE,
}


def stored_config(
    folder: Path, changes: Mapping[str, Any], trust_code: bool, objects: Collection[str] = ()
) -> Config:
    """Returns the settings with which the run goes on.

    Args:
        folder: The run's folder.
        changes: New values, by dotted key, for where its files are and how it is computed.
        trust_code: Whether the code that the stored settings name may be imported.
        objects: The names of the arguments that are given as Python objects.
    """
    for key in changes.keys() - set(KEYS_THAT_NAME_CODE):
        if not {key, key.partition(".")[0]} & set(CIRCUMSTANCES):
            raise UsageError(
                f"A run resumes with its own settings, so {key} cannot be given. Leave it out, or "
                f"make a new run. These can be given: {', '.join(CIRCUMSTANCES)}."
            )
    settings, record = read_settings(folder), read_record(folder)
    has_reference = record["identity"]["reference"] is not None
    if not has_reference and changes.get("reference", "none") != "none":
        raise UsageError(
            f"{folder} was begun without a reference. Resume it so, and then judge it with "
            f"bdlrun score RUN reference={changes['reference']}."
        )
    needed = set(objects_needed(settings))
    if needed - set(objects):
        raise UsageError(
            f"{folder} was made from Python objects. Resume it there, with the same ones: "
            f"{resume_command(folder)}"
        )
    if spare := sorted(set(objects) - needed):
        raise UsageError(f"{folder} was not made with {spare[0]}=. Leave that argument out.")
    # A stored run may come from anyone, so it alone must never choose what is imported.
    named = [f"{key}={name}" for key, name in code_named_by(settings).items() if key not in changes]
    if named and not trust_code:
        raise UsageError(
            f"{folder} imports and runs {', '.join(named)}. If you trust that code, add "
            "--trust-code, or trust_code=True in Python."
        )
    values = {**changes, "run_dir": str(folder), "restart": False}
    for name in ("path", "test_path"):
        key, path = f"dataset.{name}", settings["dataset"].get(name)
        if path and path != IN_MEMORY and key not in changes:
            values[key] = _find_data(key, path, record)
    return config_from(with_values(settings, values))


def _find_data(key: str, path: str, record: dict[str, Any]) -> str:
    """A relative path starts from where the run was begun, which its list of files shows."""
    read_files = [file["name"] for file in record["data_files"]]
    namesakes = [name for name in read_files if Path(name).name == Path(path).name]
    for candidate in (path, *namesakes):
        if Path(candidate).expanduser().exists():
            return candidate
    raise UsageError(
        f"The run's data, {path}, is not there. Resume in the folder where the run was begun, or "
        f"say where the data is now, with {key}=PATH."
    )


def resume(
    folder: Path, config: Config, same_code: bool = False, setup: ConfiguredProblem | None = None
) -> Result:
    """Finishes the run. It keeps its id, so that it still belongs with the runs made beside it.

    Args:
        folder: The run's folder.
        config: The settings that `stored_config` gave.
        same_code: Whether the user vouches for code whose digest has changed.
        setup: The problem, assembled with the run's preparation, if it takes Python objects.
    """
    record = read_record(folder)
    stored = record["identity"]
    with computing(config):
        setup = setup or assemble(config, stored=read_preparation(folder))
        ours = identity_as_stored(run_identity(config, setup), stored, folder, setup)
        is_earlier = record["format_version"] < FORMAT_VERSION
        if is_earlier and stored["data"] != ours["data"] and _has_same_files(record, setup):
            return _begin_again(folder, config, setup, "prepares its unchanged files differently")
        _require_same_data_and_settings(folder, stored, ours)
        if is_earlier and setup.problem.network.held.may_matter:
            return _begin_again(folder, config, setup, "holds some of its network's weights fixed")
        if is_earlier and setup.problem.likelihood.of_one_target.has_own_scale:
            return _begin_again(folder, config, setup, "does not rescale its likelihood's targets")
        _require_same_code(folder, record, ours, setup, same_code)
        choice = ReferenceChoice()
        if config.reference != "none":
            choice = reference_to_go_on_with(stored["reference"], config, setup)
        changes = {"reference": choice.identity}
        if not Checkpoints(folder).exist():  # All its draws will come from today's version.
            changes["method_version"] = ours["method_version"]
        record.pop("error", None)
        record["format_version"] = FORMAT_VERSION
        return complete(config, setup, choice, RunFolder.stored(folder, record, changes))


def _has_same_files(record: dict[str, Any], setup: ConfiguredProblem) -> bool:
    theirs = [file["sha256"] for file in record["data_files"]]
    ours = [file.sha256 for file in setup.dataset.files]
    return bool(theirs) and theirs == ours


def _begin_again(folder: Path, config: Config, setup: ConfiguredProblem, change: str) -> Result:
    """The stored state is for another problem, so the run is made anew in a folder beside it."""
    new_folder = Path(f"{folder.resolve()}-again")
    log.warning(
        "The checkpoint of %s is for another problem, because this release %s. The folder is left "
        "as it is, and the run is made again in %s.",
        folder,
        change,
        new_folder,
    )
    # Any prior was learned for that other problem too.
    config = replace(config, run_dir=str(new_folder), continue_from=None, learned={})
    return run(config, setup.again(config))


def _require_same_data_and_settings(folder: Path, stored: Identity, ours: Identity) -> None:
    stored, ours = (
        {key: value for key, value in identity.items() if key not in _NOT_DATA_OR_SETTINGS}
        for identity in (stored, ours)
    )
    if changes := differences(stored, ours):
        raise UsageError(
            f"{folder} was begun with other data or settings:\n  " + "\n  ".join(changes) + "\n"
            "Restore the data and its config.yaml as they were, or make a new run."
        )


def _require_same_code(
    folder: Path, record: dict[str, Any], ours: Identity, setup: ConfiguredProblem, same_code: bool
) -> None:
    """Changed code needs the user's word, and must not contradict the checkpoint."""
    stored = record["identity"]
    changed = {
        name for key, name in CODE_DIGESTS.items() if key in stored and stored[key] != ours.get(key)
    }
    if not changed:
        return
    names = " and ".join(sorted(changed))
    if record["parameters"] != setup.problem.size or reproduces_checkpoint(folder, setup) is False:
        raise UsageError(
            f"{folder} was begun with other code or values for {names}: today's do not give what "
            "its checkpoint holds. Restore them as they were, or make a new run."
        )
    if not same_code:
        raise UsageError(
            f"The code or values of {names} may have changed since {folder} was begun. Restore "
            "them as they were. If you know that they compute the same, as after an upgrade of "
            "Python, add --same-code, or same_code=True in Python."
        )
