"""From settings to the objects that they describe."""

import hashlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from bdlrun import priors
from bdlrun.core.devices import exact_arithmetic, resolve_device
from bdlrun.core.network.definition import object_digest
from bdlrun.core.network.probe import Probe, describe_rows
from bdlrun.core.network.shared_noise import PRIOR_MEAN, PRIOR_VARIANCE
from bdlrun.core.randomness import derive
from bdlrun.core.remarks import Filed, Remark, filed
from bdlrun.data import Dataset, load_dataset, load_ood_inputs
from bdlrun.data.new_rows.labelled import with_shifts
from bdlrun.data.own.loaders import LoadedData
from bdlrun.errors import UsageError
from bdlrun.experiment.for_transformers import is_about_text, pair_with_text
from bdlrun.experiment.given_model import Load, Pairing, as_built_in, pair
from bdlrun.experiment.learning import outcome_for
from bdlrun.experiment.resources import choose_device, require_room_for_model
from bdlrun.experiment.targets import blaming_likelihood, likelihood_for, suited, with_task
from bdlrun.experiment.teaching import taught
from bdlrun.likelihoods.custom import likelihood_digest, likelihood_values_digest
from bdlrun.methods.empirical_bayes import Learned
from bdlrun.metrics.scorer import Scorer
from bdlrun.metrics.scorers import scorer_for
from bdlrun.models import build_model
from bdlrun.models.torchvision import is_file
from bdlrun.models.transformers import name_or_folder
from bdlrun.problem import Problem
from bdlrun.runs.folder import RunFolder
from bdlrun.runs.identity import Identity, digest, problem_part, settings_identity
from bdlrun.runs.teacher import Teacher
from bdlrun.settings import (
    Config,
    CustomDataSettings,
    DatasetSettings,
    GivenModelSettings,
    OwnDataSettings,
    TableSettings,
    TorchvisionSettings,
    TransformersSettings,
    data_folder,
)

log = logging.getLogger(__name__)

_VALUES_FOR_A_PROBE = 2_000_000


@dataclass(frozen=True)
class Setup:
    """What a run is about, whatever its method."""

    problem: Problem
    dataset: Dataset
    scorer: Scorer
    identity: Identity
    ood_inputs: np.ndarray | None
    # The groups of settings whose `auto` and paths are now settled.
    settled: dict[str, Any]
    remarks: list[Filed]
    # Of a network that was given. Its digest here is the same on every fold of the data.
    probe: Probe | None
    network: str | None
    # Assembles the same data and module with other settings.
    again: Callable[[Config], "Setup"]
    # Its variances, if they were learned.
    learned_prior: Learned | None = None
    teacher: Teacher | None = None
    # Cached HMC runs of an earlier release, against which a stored run goes on.
    earlier_references: Sequence[RunFolder] = ()


@exact_arithmetic()
def assemble(
    config: Config,
    data: Dataset | Load | None = None,
    module: nn.Module | None = None,
) -> Setup:
    """A dataset or a way to load one, and a module, replace those that the settings name."""
    resolve_device(config.device)  # so that a missing one shows before the data is read
    data_dir = data_folder(config.data_dir)
    load = (lambda _: data) if isinstance(data, Dataset) else data
    if load is None and isinstance(config.dataset, CustomDataSettings):
        load = LoadedData.of_factory(config.dataset, data_dir)
    load, model = load or partial(load_dataset, data_dir=data_dir), config.model
    is_given = isinstance(model, GivenModelSettings)
    if config.prior.mean == "weights" and not is_given:
        raise UsageError(
            f"prior.mean=weights needs a network that comes with weights, and model={model.kind} "
            "has none. Use prior.mean=zero."
        )
    again = partial(assemble, data=data, module=module)
    if (tasked := with_task(config.dataset, config.likelihood)) != config.dataset:
        config, load = replace(config, dataset=tasked), blaming_likelihood(load, config.likelihood)
    if is_about_text(config):
        pairing = pair_with_text(config, load)
    else:
        pairing = pair(config, load, module) if is_given else _built_in(config, load)
    likelihood, model = pairing.likelihood, pairing.model or model
    dataset = suited(pairing.dataset, pairing.settings, likelihood, config.likelihood.kind)
    # What was decided about a user's own data and network is worth checking before a long run.
    decided = dataset.notes if isinstance(config.dataset, OwnDataSettings) else ()
    for text in (*decided, *(note.text for note in pairing.notes)):
        log.info("%s", text)
    if isinstance(model, TorchvisionSettings) and model.weights and is_file(model.weights):
        model = replace(model, weights=str(Path(model.weights).expanduser().absolute()))
    if isinstance(model, TransformersSettings):
        model = replace(model, name=name_or_folder(model))
    settled: dict[str, Any] = {"dataset": _settled_split(pairing.settings, dataset), "model": model}
    chooses_noise = not is_given and likelihood.of_one_target.has_noise
    chooses_noise &= config.likelihood.noise_std == "auto"
    if not likelihood.of_one_target.has_noise and config.likelihood.noise_std == "auto":
        settled["likelihood"] = config.likelihood.with_noise(None)
    identity = problem_part(settings_identity(replace(config, **settled)))
    identity["data"], probe = pairing.fingerprint, None
    if isinstance(model, GivenModelSettings):
        spread = max(1, dataset.train.inputs.size // _VALUES_FOR_A_PROBE)
        some = dataset.preprocessor.scale_inputs(dataset.train.inputs[::spread])
        rows = describe_rows(some, model.unscaled_columns, dataset.preprocessor.input_parts)
        probe = Probe.of(pairing.module, rows)
    device, why = choose_device(config.device, pairing.module, dataset, config.method)
    if why:
        log.info("device=auto picks %s, because %s.", device, why)

    def problem_of(pairing: Pairing) -> Problem:
        rows, prior = dataset.training_rows(), config.prior
        return Problem.build(rows, pairing.module, prior, pairing.likelihood, device, pairing.kept)

    @cache
    def with_shared_noise() -> Problem:
        shared = replace(config, likelihood=config.likelihood.with_noise("shared"))
        return problem_of(_built_in(shared, lambda _: pairing.dataset))

    problem = problem_of(pairing)
    network = None
    if probe:
        start = problem.network.initial(derive(0, "identity"))
        if config.prior.mean == "weights":
            start = torch.cat([start, problem.prior.mean.cpu()])
        identity["model_digest"] = probe.digest(start)
        network = hashlib.sha256(probe.definition.encode() + start.numpy().tobytes()).hexdigest()
    if dataset.preprocessor.tokenizer_digest:
        identity["tokenizer"] = dataset.preprocessor.tokenizer_digest
    if dataset.preprocessor.target_classes:
        identity["target_classes"] = [list(each) for each in dataset.preprocessor.target_classes]
    identity |= _digests_of_own_code(problem)
    outcome = outcome_for(config, identity, problem, with_shared_noise if chooses_noise else None)
    settled["learned"] = asdict(outcome) if outcome else {}
    if outcome:
        identity["learned"] = outcome.digest
        problem = with_shared_noise() if outcome.is_noise_shared else problem
        problem = problem.under(outcome.prior.fixed(config.prior)) if outcome.prior else problem
    likelihood = problem.likelihood.unweighted
    if config.shifts:
        dataset = with_shifts(dataset, config.shifts, dataset.preprocessor, likelihood)
    teacher = None
    if config.dataset.labels == "teacher":
        # The labels follow from the rest of the identity, and their last bits from the device.
        identity["data"] = digest({"data": identity["data"], "teacher": config.dataset.seed})
        problem, dataset, teacher = taught(problem, dataset, config.dataset.seed)
    notes = [*pairing.notes, *(outcome.notes() if outcome else ()), *_notes_on_problem(problem)]
    return Setup(
        problem=problem,
        dataset=dataset,
        scorer=scorer_for(
            likelihood,
            dataset.preprocessor.target_scaling,
            dataset.class_names,
            dataset.target_names,
            dataset.preprocessor.target_classes,
        ),
        identity=identity,
        ood_inputs=load_ood_inputs(config.ood, dataset, data_dir) if config.ood else None,
        settled=settled,
        remarks=filed("note", "model", notes),
        probe=probe,
        network=network,
        again=again,
        learned_prior=outcome.prior if outcome else None,
        teacher=teacher,
    )


def _settled_split(settings: DatasetSettings, dataset: Dataset) -> DatasetSettings:
    """So that a split which came out random is the same problem as one that was asked for."""
    is_random = dataset.train.groups is None and dataset.train.times is None
    if isinstance(settings, TableSettings) and settings.split == "auto" and is_random:
        return replace(settings, split="random", group=None, time=None)
    return settings


def _digests_of_own_code(problem: Problem) -> Identity:
    """Of the objects that were built, wherever their code came from."""
    digests = {}
    if isinstance(own := problem.prior.family, priors.Custom):
        digests["prior_digest"] = object_digest(own.distribution, is_copied=True)
        digests["prior_values"] = own.values_digest()
    if problem.likelihood.of_one_target.kind == "custom":
        digests["likelihood_digest"] = likelihood_digest(problem.likelihood.unweighted)
        digests["likelihood_values"] = likelihood_values_digest(problem.likelihood.unweighted)
    return digests


def _built_in(config: Config, load: Load) -> Pairing:
    dataset = load(settings := as_built_in(config.dataset))
    likelihood = likelihood_for(dataset, config.likelihood)
    facts = (
        dataset.input_shape,
        likelihood.model_outputs,
        dataset.preprocessor.vocabulary_size,
        dataset.preprocessor.input_parts,
    )
    require_room_for_model(config.model, *facts[:2])
    return Pairing(
        settings, dataset, dataset.fingerprint, build_model(config.model, *facts), likelihood
    )


def _notes_on_problem(problem: Problem) -> Iterator[Remark]:
    if problem.prior.family.kind == "custom":
        text = (
            f"Your prior stands as it is, with a variance of about {problem.prior.variance:.3g}. "
            "prior.variance reaches it only through a factory's argument of that name."
        )
        yield Remark("custom_prior", text)
    if problem.likelihood.shared_noises:
        text = (
            "The noise is shared by all rows. The logarithm of its deviation, in the unit that the "
            f"network sees, has the prior N({PRIOR_MEAN:g}, {PRIOR_VARIANCE**0.5:g}^2)."
        )
        yield Remark("shared_noise", text)
    if (
        problem.likelihood.of_one_target.task == "regression"
        and not problem.likelihood.is_unbounded
    ):
        yield Remark("unscaled_targets", "The likelihood takes the targets as they are, unscaled.")
