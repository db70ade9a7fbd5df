"""From settings to the objects that they describe."""

import csv
from dataclasses import replace
from pathlib import Path

from bdlrun.bayes.prior import GaussianPrior
from bdlrun.bayes.problem import Problem, likelihood_for
from bdlrun.data import load_dataset
from bdlrun.devices import resolve_device
from bdlrun.errors import UsageError
from bdlrun.models import build_model
from bdlrun.runs.files import read_csv
from bdlrun.settings import Config, GibbsSettings, data_folder


def build_problem(config: Config) -> Problem:
    device = resolve_device(config.device)
    dataset = load_dataset(config.dataset, data_folder(config.data_dir))
    likelihood = likelihood_for(dataset, config.likelihood.noise_std)
    module = build_model(
        config.model, dataset.input_shape, likelihood.outputs, dataset.vocabulary_size
    )
    return Problem.build(dataset, module, GaussianPrior(config.prior.variance), likelihood, device)


def with_variances_read(config: Config) -> Config:
    """Replace the path of an acceptance table by its variances: methods read no files."""
    method = config.method
    if not isinstance(method, GibbsSettings) or not isinstance(method.proposal_variance, str):
        return config
    path = Path(method.proposal_variance).expanduser()
    try:
        variances = [float(row["proposal_variance"]) for row in read_csv(path)]
    except (OSError, KeyError, TypeError, ValueError, csv.Error) as error:
        raise UsageError(
            f"method.proposal_variance={path} is neither a number, nor a list of numbers, nor a "
            "run's acceptance.csv or blocks.csv as bdlrun wrote it. Give one of these."
        ) from error
    return replace(config, method=replace(method, proposal_variance=variances))
