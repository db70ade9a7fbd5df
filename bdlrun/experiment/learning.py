"""Settling what the settings leave open, once for each problem.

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
from bdlrun.preprocessing.preprocessor import Preprocessor
from bdlrun.problem_builder import ProblemBuilder
from bdlrun.runs.files import read_json, read_record, read_settings, write_json
from bdlrun.runs.identity import Identity, digest, problem_part
from bdlrun.selection.choices import Choices
from bdlrun.selection.procedure import VERSION
from bdlrun.settings import Config

log = logging.getLogger(__name__)


def remembered_choices(builder: ProblemBuilder, config: Config, identity: Identity) -> Choices:
    """Takes the choices from a run of this problem or from the cache, or else learns them."""
    if stored := _choices_of_a_run(config, identity):
        return Choices.from_dict(stored)
    rounds = effort.current().prior_rounds
    options = builder.target_options
    asked = {"version": VERSION, "rounds": rounds, "warp": options.warp, "bounds": options.bounds}
    name = digest(identity | asked)
    path = cache_folder(config, "priors") / f"{config.dataset.kind}-{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):  # the other jobs of a sweep wait for the first
        with suppress(DamagedError, KeyError, TypeError):
            return Choices.from_dict(read_json(path))
        log.info("Choosing what you left open, such as the prior. That is done once for a problem.")
        choices = builder.learn()
        write_json(path, asdict(choices))
        return choices


def digest_of_choices(choices: Choices) -> str:
    """Covers all choices that define the posterior. Where its chains start is not among them."""
    likelihood = choices.likelihood or {}
    parts = {
        "shared": likelihood.get("noise_std") == "shared",
        "layers": choices.prior and choices.prior.layers,
    }
    has_fitted_keys = likelihood.get("min_std") or "usual_rate" in likelihood
    parts |= {"likelihood": likelihood} if has_fitted_keys else {}
    parts |= {"input_warps": choices.input_warps} if choices.input_warps else {}
    return digest(parts if choices.hidden is None else parts | {"hidden": choices.hidden})


def _choices_of_a_run(config: Config, identity: Identity) -> dict[str, Any] | None:
    """Looks in the run itself, and in a run that it continues or is judged against."""
    if config.learned.get("data") == identity["data"]:
        return config.learned
    for given in filter(None, (config.continue_from, config.reference)):
        folder = Path(given).expanduser()
        with suppress(UsageError):
            theirs = problem_part(read_record(folder)["identity"])
            if theirs.pop("learned", None) and theirs == identity:
                stored = read_settings(folder)
                # These two count only through the choices, so the identity does not show them.
                keys, ours = ("target_scale", "bounds"), asdict(config.dataset)
                if all(ours.get(key) in ("auto", stored["dataset"].get(key)) for key in keys):
                    return stored["learned"]
    return None


def prior_table(
    learned: empirical_bayes.Learned, preprocessor: Preprocessor, importance: Table
) -> Table:
    """Gives a row for each variance. Inputs without names are numbered from 0.

    A variance says little about how much an input matters. So an input's `relevance` is the
    importance of the column that it comes from.
    """
    by_column = {row["column"]: row["importance"] for row in importance}
    relevance = {
        feature: by_column.get(column.name, "")
        for column, features in preprocessor.input_columns
        for feature in features
    }
    rows, input_names = [], preprocessor.feature_names
    for name, variances in learned.layers.items():
        grid = np.atleast_2d(variances)
        # A layer that does not take the inputs has one variance, or one for each output.
        is_by_input = np.ndim(variances) == 1 or grid.shape[1] > 1
        names = input_names if len(input_names) == grid.shape[1] else range(grid.shape[1])
        for (output, feature), variance in np.ndenumerate(grid):
            rows.append(
                {
                    "parameter": name,
                    "input": names[feature] if is_by_input else "",
                    "output": output if len(grid) > 1 else "",
                    "variance": float(variance),
                    "relevance": relevance.get(feature, "") if is_by_input and not output else "",
                }
            )
    return rows
