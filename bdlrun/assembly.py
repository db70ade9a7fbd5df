"""From settings to the objects that they describe, and to the identity of a run."""

import csv
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from torch import nn

from bdlrun import user_code
from bdlrun.bayes.prior import GaussianPrior
from bdlrun.bayes.problem import Problem, likelihood_for
from bdlrun.data import Dataset, load_dataset, load_ood_inputs
from bdlrun.devices import resolve_device
from bdlrun.errors import UsageError
from bdlrun.models import build_model
from bdlrun.models.custom import adopted, behaviour_digest
from bdlrun.runs.files import read_csv
from bdlrun.runs.folder import RunFolder
from bdlrun.runs.identity import Identity, array_digest, problem_identity, run_identity
from bdlrun.runs.record import new_record
from bdlrun.runs.result import Result
from bdlrun.settings import (
    Config,
    CustomMethodSettings,
    CustomModelSettings,
    GibbsSettings,
    data_folder,
)


@dataclass(frozen=True)
class Subject:
    """What a run is about, whatever its method."""

    problem: Problem
    identity: Identity
    ood_inputs: np.ndarray | None


def assemble(
    config: Config, dataset: Dataset | None = None, module: nn.Module | None = None
) -> Subject:
    """A dataset or a module that is given stands in for the configured one."""
    device, data_dir = resolve_device(config.device), data_folder(config.data_dir)
    dataset = dataset or load_dataset(config.dataset, data_dir)
    likelihood = likelihood_for(dataset, config.likelihood.noise_std)
    facts = dataset.input_shape, likelihood.outputs, dataset.vocabulary_size
    identity = problem_identity(config, dataset)
    if module is not None:
        module = adopted(module, *facts)
        identity["model_code"] = behaviour_digest(
            module, dataset.network_inputs(dataset.train.inputs[:8])
        )
    else:
        module = build_model(config.model, *facts)
        if isinstance(config.model, CustomModelSettings) and config.model.factory:
            identity["model_code"] = user_code.source_digest(
                user_code.split_function(config.model.factory)[0]
            )
    problem = Problem.build(
        dataset, module, GaussianPrior(config.prior.variance), likelihood, device
    )
    ood_inputs = load_ood_inputs(config.ood, dataset, data_dir) if config.ood else None
    return Subject(problem, identity, ood_inputs)


def folder_for(config: Config, subject: Subject, reference: str | None) -> RunFolder:
    """`reference` is the identity of what the run is scored against."""
    earlier = Result.load(config.continue_from) if config.continue_from else None
    identity = run_identity(
        config,
        subject.identity,
        reference=reference,
        ood=None if subject.ood_inputs is None else array_digest(subject.ood_inputs),
        continued_from=earlier.record["id"] if earlier else None,
    )
    if isinstance(config.method, CustomMethodSettings) and config.method.module:
        identity["method_code"] = user_code.source_digest(config.method.module)
    return RunFolder.for_run(config, new_record(subject.problem, subject.identity, identity))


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
