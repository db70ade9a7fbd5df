"""From settings to the objects that they describe."""

from dataclasses import dataclass

import numpy as np
from torch import nn

from bdlrun.bayes.likelihoods import build_likelihood
from bdlrun.bayes.problem import Problem
from bdlrun.data import Dataset, load_dataset, load_ood_inputs
from bdlrun.evaluation.scorers import Scorer, scorer_for
from bdlrun.models import build_model
from bdlrun.models.custom import adopted, behaviour_digest
from bdlrun.runs.formats import Identity, problem_part, settings_identity
from bdlrun.settings import Config, CustomModelSettings, data_folder
from bdlrun.support import user_code
from bdlrun.support.devices import resolve_device


@dataclass(frozen=True)
class Setup:
    """What a run is about, whatever its method."""

    problem: Problem
    scorer: Scorer
    identity: Identity
    ood_inputs: np.ndarray | None


def assemble(
    config: Config, dataset: Dataset | None = None, module: nn.Module | None = None
) -> Setup:
    """A dataset or a module that is given stands in for the configured one."""
    device, data_dir = resolve_device(config.device), data_folder(config.data_dir)
    dataset = dataset or load_dataset(config.dataset, data_dir)
    likelihood = build_likelihood(config.likelihood, len(dataset.class_names))
    facts = dataset.input_shape, likelihood.outputs, dataset.vocabulary_size
    identity = problem_part(settings_identity(config)) | {"data": dataset.fingerprint}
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
    return Setup(
        Problem.build(dataset, module, config.prior, likelihood, device),
        scorer_for(likelihood, dataset.target_scaling, dataset.class_names),
        identity,
        load_ood_inputs(config.ood, dataset, data_dir) if config.ood else None,
    )
