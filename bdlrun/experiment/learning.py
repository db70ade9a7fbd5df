"""Settling `prior.variance=auto` and `likelihood.noise_std=auto`, once for each problem.

The outcome becomes the run's setting `learned`. So a run resumes, goes on and is scored under its
own prior on any machine, although another CPU would learn a slightly different one.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from bdlrun import priors
from bdlrun.core import effort
from bdlrun.core.remarks import Remark
from bdlrun.errors import DamagedError, UsageError
from bdlrun.experiment.caches import cache_folder
from bdlrun.methods import empirical_bayes
from bdlrun.methods.base import Table
from bdlrun.methods.empirical_bayes import Learned
from bdlrun.problem import Problem
from bdlrun.runs.files import read_json, read_record, read_settings, write_json
from bdlrun.runs.identity import Identity, digest, problem_part
from bdlrun.settings import Config

log = logging.getLogger(__name__)

_NOISES = {
    "few": "one noise for all rows, because they are too few to predict it",
    "coarse": "one noise for all rows, because many targets are equal",
    "steady": "one noise for all rows, because a predicted one hardly varies over them",
    "varying": "a noise that the network predicts, because it varies over the rows",
}


@dataclass(frozen=True)
class Outcome:
    # The fingerprint of the rows that it was learned from.
    data: str
    # A key of `_NOISES`, if there was a choice.
    noise: str | None = None
    prior: Learned | None = None

    @classmethod
    def of(cls, stored: dict[str, Any]) -> "Outcome":
        return cls(stored["data"], stored["noise"], stored["prior"] and Learned(**stored["prior"]))

    @property
    def is_noise_shared(self) -> bool:
        return self.noise not in (None, "varying")

    @property
    def digest(self) -> str:
        return digest({"shared": self.is_noise_shared, "layers": self.prior and self.prior.layers})

    def notes(self) -> Iterator[Remark]:
        if self.noise:
            yield Remark("chosen_noise", f"likelihood.noise_std=auto chose {_NOISES[self.noise]}.")
        if self.prior:
            yield self.prior.note


def outcome_for(
    config: Config,
    identity: Identity,
    problem: Problem,
    with_shared_noise: Callable[[], Problem] | None,
) -> Outcome | None:
    """`with_shared_noise` is given if the problem could do without its predicted noise."""
    is_prior_open = empirical_bayes.is_open(problem, config.prior)
    if not is_prior_open and with_shared_noise is None:
        return None
    if stored := _of_a_run(config, identity):
        return Outcome.of(stored)
    is_noise_open = config.likelihood.noise_std == "auto"
    rounds = effort.current().prior_rounds
    name = digest(identity | {"version": empirical_bayes.VERSION, "rounds": rounds})
    path = cache_folder(config, "priors") / f"{config.dataset.kind}-{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):  # the other jobs of a sweep wait for the first
        with suppress(DamagedError, KeyError, TypeError):
            return Outcome.of(read_json(path))
        log.info("Learning the prior or the noise. That is done once for this problem.")
        prior = config.prior if is_prior_open else priors.Gaussian(variance="auto")
        noise, learned = _noise_of(problem, prior) if with_shared_noise else (None, None)
        if is_prior_open and noise != "varying":
            own = with_shared_noise() if with_shared_noise else problem
            learned = empirical_bayes.learn(own, prior, is_noise_open).after(learned)
        outcome = Outcome(identity["data"], noise, learned if is_prior_open else None)
        write_json(path, asdict(outcome))
        return outcome


def _noise_of(problem: Problem, prior: priors.Prior) -> tuple[str, Learned | None]:
    if reason := empirical_bayes.need_a_shared_noise(problem.source.targets):
        return reason, None
    learned = empirical_bayes.learn(problem.under(prior), prior, is_noise_open=False)
    return "varying" if learned.noise_varies else "steady", learned


def _of_a_run(config: Config, identity: Identity) -> dict[str, Any] | None:
    """Of the run itself, or of one of this problem that it continues or is judged against."""
    if config.learned.get("data") == identity["data"]:
        return config.learned
    for given in filter(None, (config.continue_from, config.reference)):
        folder = Path(given).expanduser()
        with suppress(UsageError):
            theirs = problem_part(read_record(folder)["identity"])
            if theirs.pop("learned", None) and theirs == identity:
                return read_settings(folder)["learned"]
    return None


def prior_table(learned: Learned, input_names: tuple[str, ...]) -> Table:
    """A row for each variance. Inputs without names are numbered from 0."""
    rows = []
    for name, variances in learned.layers.items():
        relevance, grid = learned.relevance.get(name), np.atleast_2d(variances)
        names = input_names if len(input_names) == grid.shape[1] else range(grid.shape[1])
        for (output, column), variance in np.ndenumerate(grid):
            rows.append(
                {
                    "parameter": name,
                    "input": names[column] if relevance else "",
                    "output": output if len(grid) > 1 else "",
                    "variance": float(variance),
                    "relevance": round(relevance[column], 6) if relevance and not output else "",
                }
            )
    return rows
