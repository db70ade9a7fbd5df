"""One HMC run of our own reference. It is kept with the data, so that all later runs share it."""

import copy
import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from bdlrun.errors import DamagedError
from bdlrun.experiment.assembly import ConfiguredProblem
from bdlrun.experiment.caches import cache_folder
from bdlrun.experiment.identification import locate
from bdlrun.experiment.inference import attempt_at
from bdlrun.methods import HMC
from bdlrun.runs.checkpoints import Checkpoints
from bdlrun.runs.continuation import final_state
from bdlrun.runs.files import read_record
from bdlrun.runs.folder import RunFolder
from bdlrun.runs.result import Result
from bdlrun.settings import Config, EvaluationSettings, PosteriorSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CachedRun:
    """An ordinary run of HMC whose folder is in the cache. It need not have been made yet."""

    config: Config
    setup: ConfiguredProblem

    @classmethod
    def of(
        cls, config: Config, setup: ConfiguredProblem, hmc: HMC, seed: int, **evaluation: Any
    ) -> "CachedRun":
        """Keeps only the problem of `config`, so that every method on it finds the same run."""
        hmc_config = replace(
            config,
            method=replace(hmc, temperature=config.temperature_of_reference),
            seed=seed,
            reference="none",
            precision="float32",
            ood=None,
            shifts={},
            evaluation=EvaluationSettings(**evaluation),
            posterior=PosteriorSettings(max_bytes=0),
            output_dir=str(cache_folder(config, "references")),
            run_dir=None,
            restart=False,
            continue_from=None,
        )
        dataset = replace(setup.dataset, shifts={})
        return cls(hmc_config, replace(setup, dataset=dataset, ood_inputs=None, remarks=[]))

    @property
    def hmc(self) -> HMC:
        return cast(HMC, self.config.method)

    @property
    def folder(self) -> RunFolder:
        return locate(self.config, self.setup)

    def lengthened(self, iterations: int) -> "CachedRun":
        """Returns the run that goes on from this one, which must finish first."""
        # A copy keeps what is no config key, such as the modes that the chains jump between.
        longer = copy.copy(self.hmc)
        longer.iterations = iterations
        config = replace(self.config, method=longer, continue_from=str(self.folder.path))
        return replace(self, config=config)

    def make(self, label: str, wait: bool = True) -> Result:
        """Makes, resumes or repairs the run, or finds it finished.

        Args:
            label: The name of the run in messages.
            wait: Whether to wait for another process that is making it, or to raise `BusyError`.
        """
        folder = self.folder
        if not _is_readable(folder.path):
            with folder.claimed(wait):
                _repair(folder)
        if not folder.is_finished():
            with attempt_at(self.config, self.setup_for_hmc(), folder, label, wait) as attempt:
                if attempt:
                    attempt.sample()
                    attempt.write_outputs()
        return Result.load(folder.path)

    def setup_for_hmc(self) -> ConfiguredProblem:
        """Under `device=auto`, HMC may be faster on the CPU than on the judged run's GPU."""
        if self.config.device != "auto" or self.setup.problem.device.type == "cpu":
            return self.setup
        return replace(self.setup, problem=self.setup.again(self.config).problem)


def _is_readable(path: Path) -> bool:
    """Whether everything that the folder holds so far can be read."""
    if not (path / "run.json").exists():
        return True
    try:
        record = read_record(path)
        if record["status"] == "finished":
            result = Result.load(path)
            _ = result.stored_predictions(), result.config, final_state(result)
        else:
            Checkpoints(path).load()
    except DamagedError:
        return False
    return bool(record["identity"])


def _repair(folder: RunFolder) -> None:
    """Leaves a damaged run unfinished: at its last intact checkpoint, or else at its start."""
    if _is_readable(folder.path):  # Another process has just repaired it.
        return
    log.warning("The cached reference in %s is damaged, and is made again.", folder.path)
    with suppress(DamagedError):
        if read_record(folder.path)["identity"] and Checkpoints(folder.path).load():
            folder.update(status="failed")
            return
    folder.clear()
