"""Going on with a stopped run of any release, from what its folder holds."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from bdlrun.errors import UsageError
from bdlrun.experiment import complete, computing
from bdlrun.experiment.assembly import Setup, assemble
from bdlrun.experiment.location import ReferenceChoice, run_identity
from bdlrun.experiment.references.choice import reference_of
from bdlrun.experiment.stored_problem import as_stored, reproduces
from bdlrun.runs.checkpoints import Checkpoints
from bdlrun.runs.files import read_record, read_settings
from bdlrun.runs.folder import RunFolder, resume_command
from bdlrun.runs.formats import FORMAT_VERSION
from bdlrun.runs.identity import CIRCUMSTANCES, CODE_DIGESTS, Identity, differences, problem_part
from bdlrun.runs.result import Result
from bdlrun.settings import Config
from bdlrun.settings.config import IN_MEMORY, KEYS_THAT_NAME_CODE, code_named_by, objects_needed
from bdlrun.settings.schemas import config_from, with_values


def stored_config(
    folder: Path, changes: Mapping[str, Any], trust_code: bool, objects: Collection[str] = ()
) -> Config:
    """The run's settings, with `changes` to where its files are and how it is computed.

    `objects` names the arguments that are given in Python.
    """
    for key in changes.keys() - set(KEYS_THAT_NAME_CODE):
        if not {key, key.partition(".")[0]} & set(CIRCUMSTANCES):
            raise UsageError(
                f"A run resumes with its own settings, so {key} cannot be given. Leave it out, or "
                f"make a new run. These can be given: {', '.join(CIRCUMSTANCES)}."
            )
    settings, record = read_settings(folder), read_record(folder)
    is_scored = record["identity"]["reference"] is not None
    if not is_scored and changes.get("reference", "none") != "none":
        raise UsageError(
            f"{folder} was begun without a reference. Resume it so, and then judge it with "
            f"bdlrun score RUN reference={changes['reference']}."
        )
    if (needed := set(objects_needed(settings))) - set(objects):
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
            values[key] = _found(key, path, record)
    return config_from(with_values(settings, values))


def _found(key: str, path: str, record: dict[str, Any]) -> str:
    """A relative path starts from where the run was begun, which its list of files shows."""
    read = [file["name"] for file in record["data_files"]]
    places = [name for name in read if Path(name).name == Path(path).name]
    for place in (path, *places):
        if Path(place).expanduser().exists():
            return place
    raise UsageError(
        f"The run's data, {path}, is not there. Resume in the folder where the run was begun, or "
        f"say where the data is now, with {key}=PATH."
    )


def resume(
    folder: Path, config: Config, same_code: bool = False, setup: Setup | None = None
) -> Result:
    """The run keeps its identity, so that it still belongs with the runs that were made with it.

    With `same_code`, the user vouches for code whose digest has changed.
    """
    record = read_record(folder)
    identity = record["identity"]
    with computing(config):
        setup = setup or assemble(config)
        _check_unchanged(folder, record, config, setup, same_code)
        if config.reference == "none":
            reference = ReferenceChoice()
        else:
            reference = reference_of(record, config, setup, problem_part(identity))
        changes = {"reference": reference.identity}
        if not Checkpoints(folder).exist():  # so all its draws will be today's
            changes["method_version"] = run_identity(config, setup)["method_version"]
        record.pop("error", None)
        record |= {"format_version": FORMAT_VERSION, "hmc_version": reference.hmc_version}
        return complete(config, setup, reference, RunFolder.stored(folder, record, changes))


def _check_unchanged(
    folder: Path, record: dict[str, Any], config: Config, setup: Setup, same_code: bool
) -> None:
    theirs = record["identity"]
    ours = run_identity(config, as_stored(setup, theirs, folder))
    if changes := differences(_without_code(theirs), _without_code(ours)):
        raise UsageError(
            f"{folder} was begun with other data or settings:\n  " + "\n  ".join(changes) + "\n"
            "Restore the data and its config.yaml as they were, or make a new run."
        )
    stored = theirs.keys() & CODE_DIGESTS.keys()
    unconfirmed = sorted({CODE_DIGESTS[key] for key in stored if theirs[key] != ours.get(key)})
    if not unconfirmed:
        return
    names = " and ".join(unconfirmed)
    if record["parameters"] != setup.problem.size or reproduces(folder, setup) is False:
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


def _without_code(identity: Identity) -> Identity:
    apart = {
        "reference",
        "continued_from",
        "method_version",
        "method.name",
        *CODE_DIGESTS,
        *KEYS_THAT_NAME_CODE,
    }
    return {key: value for key, value in identity.items() if key not in apart}
