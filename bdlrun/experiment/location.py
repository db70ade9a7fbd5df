"""Which folder a command's run belongs in."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from bdlrun.data import Reference
from bdlrun.experiment.assembly import Setup
from bdlrun.runs.folder import RunFolder
from bdlrun.runs.formats import Identity, array_digest, rows_digest, settings_identity
from bdlrun.runs.record import new_record
from bdlrun.runs.result import Result
from bdlrun.settings import Config, method_class
from bdlrun.support.remarks import Remark


@dataclass(frozen=True)
class ReferenceChoice:
    """Settled before any long work. Where it is our own HMC, `get` does that work."""

    identity: str | None = None
    get: Callable[[], Reference | None] = lambda: None
    notes: tuple[Remark, ...] = ()
    # What earlier releases chose for the same command.
    earlier: tuple["ReferenceChoice", ...] = ()
    # Where our own HMC is kept.
    folder: Path | None = None

    @classmethod
    def of(cls, reference: Reference) -> "ReferenceChoice":
        return cls(reference.identity, lambda: reference)


def run_identities(config: Config, setup: Setup) -> list[Identity]:
    """Today's, and then those that earlier versions of the method gave the same command."""
    method = method_class(config.method.kind)
    identity = setup.identity | settings_identity(config)
    versions, inputs = range(method.version, 0, -1), method.resolve(config.method)[1]
    return [identity | each | {"method_version": v} for v in versions for each in inputs]


def folders_for(config: Config, setup: Setup, reference: str | None) -> list[RunFolder]:
    """One for each of `run_identities`. `reference` is the identity of what it is scored by."""
    earlier = Result.load(config.continue_from) if config.continue_from else None
    inputs = {
        "reference": reference,
        "ood": None if setup.ood_inputs is None else array_digest(setup.ood_inputs),
        "continued_from": earlier.record["id"] if earlier else None,
    }
    for name, rows in setup.problem.dataset.shifts.items():
        inputs[f"shifts.{name}"] = rows_digest(rows)
    name, folders = f"{config.dataset.kind}-{config.model.kind}-{config.method.kind}", []
    for identity in run_identities(config, setup):
        record = new_record(setup.problem, identity | inputs) | {"model_code": setup.model_code}
        path = config.run_dir or Path(config.output_dir, f"{name}-{record['id']}")
        folders.append(RunFolder(Path(path).expanduser(), record))
    return folders


def locate(
    config: Config, setup: Setup, reference: ReferenceChoice
) -> tuple[RunFolder, ReferenceChoice]:
    """An earlier version's run resumes in its folder. Once finished, it opens only by name."""
    today, *earlier = (
        (folder, choice)
        for choice in (reference, *reference.earlier)
        for folder in folders_for(config, setup, choice.identity)
    )
    if earlier and not config.restart and today[0].stored_status() is None:
        for folder, choice in earlier:
            status = folder.stored_status()
            if status and (status != "finished" or config.run_dir):
                return folder, choice
    return today
