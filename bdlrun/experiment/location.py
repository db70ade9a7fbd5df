"""Which folder a command's run belongs in."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from bdlrun.core.remarks import Remark
from bdlrun.data import Reference
from bdlrun.experiment.assembly import Setup
from bdlrun.methods import HMC
from bdlrun.runs.folder import RunFolder
from bdlrun.runs.identity import Identity, array_digest, rows_digest, settings_identity
from bdlrun.runs.record import new_record
from bdlrun.runs.result import Result
from bdlrun.settings import Config

# The distances to a reference, of the predictions that it is to judge.
Judge = Callable[[Reference], dict[str, float]]


@dataclass(frozen=True)
class ReferenceChoice:
    """Settled before any long work. For our own HMC, `get` does that work, after the run."""

    identity: str | None = None
    get: Callable[[Judge], Reference | None] = lambda _: None
    notes: tuple[Remark, ...] = ()
    # By this a later release finds our own HMC in the cache, when it resumes the run.
    hmc_version: int = HMC.version

    @classmethod
    def of(cls, reference: Reference) -> "ReferenceChoice":
        return cls(reference.identity, lambda _: reference)

    @property
    def is_own(self) -> bool:
        return str(self.identity).startswith(("hmc:", "checked:"))


def run_identity(config: Config, setup: Setup) -> Identity:
    """All of it but the reference, and the run that it continues."""
    method = config.method
    identity = setup.identity | settings_identity(config) | method.code_digests()
    identity["method_version"] = method.version
    identity["ood"] = None if setup.ood_inputs is None else array_digest(setup.ood_inputs)
    shifts = setup.dataset.shifts
    return identity | {f"shifts.{name}": rows_digest(rows) for name, rows in shifts.items()}


def locate(config: Config, setup: Setup, reference: ReferenceChoice) -> RunFolder:
    earlier = Result.load(config.continue_from).record["id"] if config.continue_from else None
    inputs = {"reference": reference.identity, "continued_from": earlier}
    record = new_record(
        setup.problem, setup.dataset, run_identity(config, setup) | inputs, reference.hmc_version
    )
    record["network"] = setup.network
    record["reference_temperature"] = config.temperature_of_reference
    name = f"{config.dataset.kind}-{config.model.kind}-{config.method.kind}-{record['id']}"
    return RunFolder(Path(config.run_dir or Path(config.output_dir, name)).expanduser(), record)
