"""HMC runs of our own that serve as references. They are kept with the data, for all later runs."""

import logging
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from bdlrun.core.devices import sharing_cores, wait_for
from bdlrun.core.wording import duration
from bdlrun.data import Reference
from bdlrun.errors import DamagedError, UsageError
from bdlrun.experiment.assembly import Setup
from bdlrun.experiment.caches import cache_folder
from bdlrun.experiment.inference import infer
from bdlrun.experiment.location import Judge, ReferenceChoice, locate, run_identity
from bdlrun.experiment.references.from_run import from_run
from bdlrun.experiment.stored_problem import reproduces
from bdlrun.methods.mcmc.hmc import HMC, leapfrog
from bdlrun.methods.mcmc.whole_steps import RepeatedLeapfrog
from bdlrun.runs.checkpoints import Checkpoints
from bdlrun.runs.continuation import final_state
from bdlrun.runs.files import read_record
from bdlrun.runs.folder import RunFolder
from bdlrun.runs.formats import FORMAT_VERSION
from bdlrun.runs.identity import digest, problem_part, settings_identity
from bdlrun.runs.result import Result
from bdlrun.settings import Config, EvaluationSettings, PosteriorSettings

log = logging.getLogger(__name__)

# Not a seed that a user would try, so that method=hmc is never scored against itself.
SEED = 2_718_281_828
LONG_WAIT_SECONDS = 60


@dataclass(frozen=True)
class CachedRun:
    config: Config
    setup: Setup

    @classmethod
    def of(
        cls, config: Config, setup: Setup, hmc: HMC, seed: int = SEED, **evaluation: Any
    ) -> "CachedRun":
        own = replace(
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
        return cls(own, replace(setup, dataset=dataset, ood_inputs=None, remarks=[]))

    @property
    def hmc(self) -> HMC:
        return cast(HMC, self.config.method)

    @property
    def folder(self) -> RunFolder:
        settings = settings_identity(self.config).items()
        for folder in self.setup.earlier_references:
            if settings <= folder.record["identity"].items():
                return folder
        return locate(self.config, self.setup, ReferenceChoice())

    def is_finished(self) -> bool:
        return _is_sound(self.folder.path) and self.folder.is_finished()

    def lengthened(self, iterations: int) -> "CachedRun":
        """The run that goes on from this one, once that has finished."""
        longer = replace(self.hmc, iterations=iterations)
        config = replace(self.config, method=longer, continue_from=str(self.folder.path))
        return replace(self, config=config)

    def on_its_device(self) -> "CachedRun":
        """HMC may suit another device than the run that it judges."""
        if self.config.device != "auto" or self.setup.problem.device.type == "cpu":
            return self
        return replace(
            self, setup=replace(self.setup, problem=self.setup.again(self.config).problem)
        )

    def made(self, label: str, wait: bool = True) -> Result:
        folder = self.folder
        if not _is_sound(folder.path):
            with folder.claimed(wait):
                _repair(folder)
        elif folder.is_finished():
            return Result.load(folder.path)
        return infer(
            self.config, self.on_its_device().setup, ReferenceChoice(), folder, label, wait
        )

    def seconds_for_a_pass(self) -> float:
        """From a short timing of its own leapfrog steps."""
        problem, chains = self.on_its_device().setup.problem, self.hmc.chains
        gradients = problem.full_gradients(chains)
        theta = problem.initial(SEED, range(chains))
        take_steps = RepeatedLeapfrog(gradients, leapfrog)
        still, steps, seconds = (theta, 0 * theta, 0 * theta[:, :1], 0 * theta), 1, 0.0
        with sharing_cores(gradients.route.has_own_threads):
            # The first round may compile, so it counts only where a second would be a wait itself.
            for attempt in range(6):
                started = time.perf_counter()
                take_steps(*still, 1.0, steps := 4 ** max(0, attempt - 1))
                wait_for(problem.device)
                if (seconds := time.perf_counter() - started) > (0.05 if attempt else 30):
                    break
        return seconds / (steps * chains)


def single_run(config: Config, setup: Setup) -> ReferenceChoice:
    """Of the length that `reference_hmc.iterations` gives."""
    run = CachedRun.of(config, setup, config.reference_hmc)

    def get(_: Judge) -> Reference:
        if not run.folder.path.exists():
            seconds = run.seconds_for_a_pass() * config.reference_hmc.passes
            if seconds > LONG_WAIT_SECONDS:
                log.warning(
                    "The HMC reference will take about %s. It is made once for this problem, and "
                    "resumes if stopped. reference=none goes without it.",
                    duration(seconds),
                )
        return from_run(run.made("HMC reference"), run.setup, "our own HMC")

    return ReferenceChoice(f"hmc:{digest(run_identity(run.config, run.setup))}", get)


def cached_runs(config: Config, setup: Setup, version: int) -> list[RunFolder]:
    """The sound runs of this problem that are in the cache, by that version of HMC."""
    found = []
    for path in sorted(
        cache_folder(config, "references").glob(f"{config.dataset.kind}-{config.model.kind}-*")
    ):
        with suppress(UsageError):
            record = read_record(path)
            record["format_version"] = FORMAT_VERSION  # in case it is yet to be finished
            identity = record["identity"]
            if (
                (problem_part(identity), identity.get("method_version"))
                == (setup.identity, version)
                and _is_sound(path)
                # The digest of format 1 could miss an edit to the network.
                and not ("model_code" in identity and reproduces(path, setup) is False)
            ):
                found.append(RunFolder(path, record))
    return found


def _is_sound(path: Path) -> bool:
    """Whether all that the folder holds so far can be read."""
    try:
        if not (path / "run.json").exists():
            return True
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
    """Leave the run unfinished, at its last sound checkpoint or at its start."""
    if _is_sound(folder.path):  # another process has seen to it
        return
    log.warning("The cached reference in %s is damaged, and is made again.", folder.path)
    try:
        if read_record(folder.path)["identity"] and Checkpoints(folder.path).load():
            folder.update(status="failed")
            return
    except DamagedError:
        pass
    folder.clear()
