"""Learning what `prior.variance=auto` and `likelihood.noise_std=auto` leave open, once a problem.

The choices become the run's setting `learned`. So a run resumes, goes on and is scored under its
own prior on any machine, although another CPU would learn a slightly different one.
"""

import logging
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from bdlrun.core import effort
from bdlrun.errors import DamagedError, UsageError
from bdlrun.experiment.caches import cache_folder
from bdlrun.methods import empirical_bayes
from bdlrun.methods.base import Table
from bdlrun.problem_builder import LearnedChoices, ProblemBuilder
from bdlrun.runs.files import read_json, read_record, read_settings, write_json
from bdlrun.runs.identity import Identity, digest, problem_part
from bdlrun.settings import Config

log = logging.getLogger(__name__)


def remembered_choices(
    builder: ProblemBuilder, config: Config, identity: Identity
) -> LearnedChoices:
    """Takes the choices from a run of this problem or from the cache, or else learns them."""
    if stored := _choices_of_a_run(config, identity):
        return LearnedChoices.from_dict(stored)
    rounds = effort.current().prior_rounds
    name = digest(identity | {"version": empirical_bayes.VERSION, "rounds": rounds})
    path = cache_folder(config, "priors") / f"{config.dataset.kind}-{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):  # the other jobs of a sweep wait for the first
        with suppress(DamagedError, KeyError, TypeError):
            return LearnedChoices.from_dict(read_json(path))
        log.info("Learning the prior or the noise. That is done once for this problem.")
        choices = builder.learn()
        write_json(path, asdict(choices))
        return choices


def digest_of_choices(choices: LearnedChoices) -> str:
    layers = choices.prior and choices.prior.layers
    return digest({"shared": choices.is_noise_shared, "layers": layers})


def _choices_of_a_run(config: Config, identity: Identity) -> dict[str, Any] | None:
    """Looks in the run itself, and in a run that it continues or is judged against."""
    if config.learned.get("data") == identity["data"]:
        return config.learned
    for given in filter(None, (config.continue_from, config.reference)):
        folder = Path(given).expanduser()
        with suppress(UsageError):
            theirs = problem_part(read_record(folder)["identity"])
            if theirs.pop("learned", None) and theirs == identity:
                return read_settings(folder)["learned"]
    return None


def prior_table(learned: empirical_bayes.Learned, input_names: tuple[str, ...]) -> Table:
    """Gives a row for each variance. Inputs without names are numbered from 0."""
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
