"""HMC runs of our own that serve as references. They are kept with the data, for all later runs."""

import logging
import os
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import cast

from bdlrun.data import Reference
from bdlrun.experiment.assembly import Setup
from bdlrun.experiment.inference import infer
from bdlrun.experiment.location import ReferenceChoice, folders_for, run_identities
from bdlrun.experiment.released import as_released, had_this_network, is_released
from bdlrun.experiment.run_as_reference import from_run
from bdlrun.methods.hmc import HmcSettings
from bdlrun.runs.folder import RunFolder
from bdlrun.runs.formats import digest
from bdlrun.runs.result import Result
from bdlrun.settings import Config, EvaluationSettings, PosteriorSettings, data_folder
from bdlrun.support.devices import sharing_cores, wait_for
from bdlrun.support.wording import duration

log = logging.getLogger(__name__)

# Not a seed that a user would try, so that method=hmc is never scored against itself.
SEED = 2_718_281_828
LONG_WAIT_SECONDS = 60


@dataclass(frozen=True)
class CachedRun:
    config: Config
    setup: Setup

    @classmethod
    def of(cls, config: Config, setup: Setup, hmc: HmcSettings, seed: int = SEED) -> "CachedRun":
        own = replace(
            config,
            method=hmc,
            seed=seed,
            reference="none",
            precision="float32",
            ood=None,
            shifts={},
            evaluation=EvaluationSettings(),
            posterior=PosteriorSettings(max_bytes=0),
            output_dir=str(_cache_folder(config)),
            run_dir=None,
            restart=False,
            continue_from=None,
        )
        problem = setup.problem
        if problem.dataset.shifts:
            problem = replace(problem, dataset=replace(problem.dataset, shifts={}))
        return cls(own, replace(setup, problem=problem, ood_inputs=None, remarks=[]))

    @property
    def hmc(self) -> HmcSettings:
        return cast(HmcSettings, self.config.method)

    @property
    def folders(self) -> list[RunFolder]:
        """Today's, and then those of earlier versions."""
        return folders_for(self.config, self.setup, None)

    def on_its_device(self) -> "CachedRun":
        """HMC may suit another device than the run that it judges."""
        if self.config.device != "auto" or self.setup.problem.device.type == "cpu":
            return self
        return replace(
            self, setup=replace(self.setup, problem=self.setup.again(self.config).problem)
        )

    def make(self, folder: RunFolder, label: str, wait: bool = True) -> Result:
        own = self if folder.is_finished() else self.on_its_device()
        config = replace(self.config, run_dir=str(folder.path))
        return infer(config, own.setup, ReferenceChoice(), label, wait)

    def seconds_for_a_pass(self) -> float:
        """From a short timing of its own leapfrog steps."""
        problem, chains = self.on_its_device().setup.problem, self.hmc.chains
        gradients = problem.full_gradients(chains)
        theta = problem.initial(SEED, range(chains))
        still, steps, seconds = (theta, 0 * theta, 0 * theta[:, :1], 0 * theta), 1, 0.0
        with sharing_cores(gradients.route.has_own_threads):
            # The first round may compile, so it counts only where a second would be a wait itself.
            for attempt in range(6):
                started = time.perf_counter()
                gradients.leapfrog(*still, steps := 4 ** max(0, attempt - 1))
                wait_for(problem.device)
                if (seconds := time.perf_counter() - started) > (0.05 if attempt else 30):
                    break
        return seconds / (steps * chains)


def own_hmc(config: Config, setup: Setup) -> ReferenceChoice:
    run = CachedRun.of(config, setup, config.reference_hmc)
    if setup.model_code and not is_released(setup.identity):
        released = replace(run, setup=as_released(run.setup))
        cached = released.folders[0]
        if cached.stored_status() == "finished" and had_this_network(cached.path, setup):
            run = released

    def get(folder: RunFolder) -> Reference:
        if folder.stored_status() is None:
            seconds = run.seconds_for_a_pass() * config.reference_hmc.passes
            if seconds > LONG_WAIT_SECONDS:
                log.warning(
                    "The HMC reference will take about %s. It is made once for this problem, and "
                    "resumes if stopped. reference=none goes without it.",
                    duration(seconds),
                )
        return from_run(run.make(folder, "HMC reference"), run.setup, "our own HMC")

    editions = zip(run_identities(run.config, run.setup), run.folders, strict=True)
    today, *earlier = (
        ReferenceChoice(f"hmc:{digest(identity)}", partial(get, folder), folder=folder.path)
        for identity, folder in editions
    )
    return replace(today, earlier=tuple(earlier))


def _cache_folder(config: Config) -> Path:
    """With the data, unless that is a read-only share."""
    folder = data_folder(config.data_dir).absolute() / "references"
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    return folder if os.access(nearest, os.W_OK) else Path(config.output_dir, "references")
