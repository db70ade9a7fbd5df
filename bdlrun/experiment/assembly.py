"""From settings to the objects that they describe."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from bdlrun.bayes.likelihoods import build_likelihood
from bdlrun.bayes.problem import Problem
from bdlrun.data import Dataset, load_dataset, load_ood_inputs
from bdlrun.evaluation.scorers import Scorer, scorer_for
from bdlrun.experiment.given_model import Load, Pairing, as_built_in, pair
from bdlrun.experiment.resources import choose_device, require_room_for_model
from bdlrun.models import build_model
from bdlrun.models.probe import Probe, describe_rows
from bdlrun.models.released import released_digest
from bdlrun.models.torchvision import is_file
from bdlrun.runs.formats import Identity, problem_part, settings_identity
from bdlrun.settings import (
    Config,
    GivenModelSettings,
    OwnDataSettings,
    TorchvisionSettings,
    data_folder,
)
from bdlrun.support.devices import exact_arithmetic, resolve_device
from bdlrun.support.randomness import derive
from bdlrun.support.remarks import Filed, filed

log = logging.getLogger(__name__)

_VALUES_FOR_A_PROBE = 2_000_000


@dataclass(frozen=True)
class Setup:
    """What a run is about, whatever its method."""

    problem: Problem
    scorer: Scorer
    identity: Identity
    ood_inputs: np.ndarray | None
    # The groups of settings whose `auto` and paths are now settled.
    settled: dict[str, Any]
    remarks: list[Filed]
    # The rest is for a network that was given. `model_code` is what release 0.1.0 knew it by, and
    # `again` assembles the same data and module with other settings.
    probe: Probe | None
    model_code: str | None
    again: Callable[[Config], "Setup"]


@exact_arithmetic()
def assemble(
    config: Config, data: Dataset | Load | None = None, module: nn.Module | None = None
) -> Setup:
    """A dataset or a way to load one, and a module, stand in for the configured ones."""
    resolve_device(config.device)  # so that a missing one shows before the data is read
    data_dir = data_folder(config.data_dir)
    load = (lambda _: data) if isinstance(data, Dataset) else data
    load, model = load or partial(load_dataset, data_dir=data_dir), config.model
    is_given = isinstance(model, GivenModelSettings)
    pairing = pair(config, load, module) if is_given else _built_in(config, load)
    dataset, likelihood = pairing.dataset, pairing.likelihood
    # What was decided about a user's own data and network is worth checking before a long run.
    decided = dataset.notes if isinstance(config.dataset, OwnDataSettings) else ()
    for text in (*decided, *(note.text for note in pairing.notes)):
        log.info("%s", text)
    for warning in pairing.warnings:
        log.warning("%s", warning.text)
    if isinstance(model, TorchvisionSettings) and model.weights and is_file(model.weights):
        model = replace(model, weights=str(Path(model.weights).expanduser().absolute()))
    settled: dict[str, Any] = {"dataset": pairing.settings, "model": model}
    identity = problem_part(settings_identity(replace(config, **settled)))
    identity["data"], probe, model_code = pairing.fingerprint, None, None
    if is_given:
        spread = max(1, dataset.train.inputs.size // _VALUES_FOR_A_PROBE)
        rows = describe_rows(dataset.network_inputs(dataset.train.inputs[::spread]))
        probe = Probe.of(pairing.module, rows)
        model_code = released_digest(model, pairing.module, dataset)
    device, why = choose_device(config.device, pairing.module, dataset, config.method)
    if why:
        log.info("device=auto picks %s, because %s.", device, why)
    problem = Problem.build(dataset, pairing.module, config.prior, likelihood, device, pairing.kept)
    if probe:
        identity["model_digest"] = probe.digest(problem.network.initial(derive(0, "identity")))
    return Setup(
        problem=problem,
        scorer=scorer_for(likelihood, dataset.target_scaling, dataset.class_names),
        identity=identity,
        ood_inputs=load_ood_inputs(config.ood, dataset, data_dir) if config.ood else None,
        settled=settled,
        remarks=filed("note", "model", pairing.notes) + filed("warning", "model", pairing.warnings),
        probe=probe,
        model_code=model_code,
        again=partial(assemble, data=data, module=module),
    )


def _built_in(config: Config, load: Load) -> Pairing:
    dataset = load(settings := as_built_in(config.dataset))
    likelihood = build_likelihood(config.likelihood, len(dataset.class_names))
    facts = dataset.input_shape, likelihood.outputs, dataset.vocabulary_size
    require_room_for_model(config.model, *facts[:2])
    return Pairing(
        settings, dataset, dataset.fingerprint, build_model(config.model, *facts), likelihood
    )
