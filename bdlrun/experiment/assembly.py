"""From a run's settings to its data, its problem, and the identity of that problem."""

import hashlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from bdlrun import priors
from bdlrun.core.devices import exact_arithmetic, resolve_device
from bdlrun.core.network.definition import object_digest
from bdlrun.core.network.mlp import USUAL_HIDDEN
from bdlrun.core.network.probe import Probe, describe_rows
from bdlrun.core.network.shared_noise import PRIOR_MEAN, PRIOR_VARIANCE
from bdlrun.core.randomness import derive
from bdlrun.core.remarks import Filed, Remark, filed
from bdlrun.data import Dataset, load_ood_inputs
from bdlrun.data.catalogue import Read, reader_for
from bdlrun.data.new_rows.labelled import with_shifts
from bdlrun.data.preparation import Preparation, prepare
from bdlrun.errors import UsageError
from bdlrun.experiment.for_transformers import is_about_text, pair_with_text
from bdlrun.experiment.given_model import Load, ModelAndData, as_built_in, pair
from bdlrun.experiment.learning import digest_of_choices, remembered_choices
from bdlrun.experiment.resources import choose_device, require_room_for_model
from bdlrun.experiment.targets import (
    blaming_likelihood,
    drafted_likelihood,
    target_options,
    with_scaled_targets,
    with_task,
)
from bdlrun.experiment.teaching import taught
from bdlrun.likelihoods.custom import likelihood_digest, likelihood_values_digest
from bdlrun.likelihoods.elements import for_prediction
from bdlrun.metrics.scorer import Scorer
from bdlrun.metrics.scorers import scorer_for
from bdlrun.models import build_model
from bdlrun.models.torchvision import is_file
from bdlrun.models.transformers import name_or_folder
from bdlrun.problem import Problem
from bdlrun.problem_builder import ProblemBuilder, model_of_architecture
from bdlrun.reporting.overview import reading_in_brief
from bdlrun.runs.identity import Identity, digest, problem_part, settings_identity
from bdlrun.runs.preparation import RunPreparation
from bdlrun.runs.teacher import Teacher
from bdlrun.selection.choices import Choices
from bdlrun.settings import (
    Config,
    GivenModelSettings,
    MlpSettings,
    OwnDataSettings,
    TableSettings,
    TorchvisionSettings,
    TransformersSettings,
    data_folder,
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ConfiguredProblem:
    """What a run is about, whatever its method."""

    problem: Problem
    dataset: Dataset
    preparation: RunPreparation
    scorer: Scorer
    identity: Identity
    ood_inputs: np.ndarray | None
    # The groups of settings whose `auto` and paths are now settled.
    settled: dict[str, Any]
    remarks: list[Filed]
    # What a given network computes, and a digest of it that is the same on every fold of the data.
    probe: Probe | None
    network: str | None
    # Assembles the same data and module with other settings.
    again: Callable[[Config], "ConfiguredProblem"]
    # What the training rows said about all that the settings left open.
    choices: Choices
    teacher: Teacher | None = None


@exact_arithmetic()
def assemble(
    config: Config,
    data: Dataset | Read | None = None,
    module: nn.Module | None = None,
    stored: RunPreparation | None = None,
) -> ConfiguredProblem:
    """Reads the data, builds the model, and hands both to the problem builder.

    Args:
        config: The run's settings.
        data: A dataset, or a function that reads one, in place of the one that the settings name.
        module: A network in place of the one that they name.
        stored: The preparation of a stored run, whose rows and scale are then used.
    """
    again = partial(assemble, data=data, module=module, stored=stored)
    resolve_device(config.device)  # so that a missing one shows before the data is read
    paired, preparation = _model_and_data(config, data, module, stored or RunPreparation())
    dataset, model = paired.dataset, paired.model
    # What was decided about a user's own data and network is worth checking before a long run.
    decided = dataset.remarks if isinstance(config.dataset, OwnDataSettings) else ()
    for line in reading_in_brief(dataset.columns, [*decided, *paired.notes]):
        log.info("%s", line)

    device, reason = choose_device(config.device, model.module, dataset, config.method)
    if reason:
        log.info("device=auto picks %s, because %s.", device, reason)
    settled, rows = _settled_settings(config, paired), dataset.training_rows()
    probe = None
    if isinstance(settings := paired.model_settings, GivenModelSettings):
        given = paired.rows_for_probe
        example = rows.example_for_a_probe() if given is None else given
        described = describe_rows(example, settings.unscaled_columns, rows.parts)
        probe = Probe.of(model.module, described)
    options = target_options(paired.dataset_settings, dataset, is_built_in=probe is None)
    builder = ProblemBuilder(rows, model, config.prior, device, options)
    builder.require_gradient_for(config.method.kind)

    identity = problem_part(settings_identity(replace(config, **settled)))
    identity |= {"data": preparation.fingerprint} | _digests(builder.draft, dataset)
    network = None
    if probe:
        identity["model_digest"], network = _digests_of_network(builder.draft, probe, config)
    choices, settled["learned"] = Choices(), {}
    if builder.has_open_choices:
        choices = remembered_choices(builder, config, identity)
        settled["learned"] = {"data": identity["data"]} | asdict(choices)
        identity["learned"] = digest_of_choices(choices)
    problem = builder.build(choices)

    likelihood, fitted, teacher = for_prediction(problem.likelihood), dataset.preprocessor, None
    if config.shifts:
        dataset = with_shifts(dataset, config.shifts, fitted, likelihood)
    if config.dataset.labels == "teacher":
        # The labels follow from the rest of the identity, and their last bits from the device.
        identity["data"] = digest({"data": identity["data"], "teacher": config.dataset.seed})
        problem, dataset, teacher = taught(problem, dataset, config.dataset.seed)
    data_dir = data_folder(config.data_dir)
    notes = [*paired.notes, *choices.notes, *_notes_on_problem(problem)]
    return ConfiguredProblem(
        problem=problem,
        dataset=dataset,
        preparation=preparation,
        scorer=scorer_for(
            likelihood,
            fitted.target_scaling,
            fitted.class_names,
            fitted.target_names,
            fitted.target_classes,
            tuple(fitted.fact_columns),
        ),
        identity=identity,
        ood_inputs=load_ood_inputs(config.ood, dataset, data_dir) if config.ood else None,
        settled=settled,
        remarks=filed("note", "model", notes) + filed("warning", "model", choices.warnings),
        probe=probe,
        network=network,
        again=again,
        choices=choices,
        teacher=teacher,
    )


def _model_and_data(
    config: Config, data: Dataset | Read | None, module: nn.Module | None, stored: RunPreparation
) -> tuple[ModelAndData, RunPreparation]:
    is_given = isinstance(config.model, GivenModelSettings)
    if config.prior.mean == "weights" and not is_given:
        raise UsageError(
            "prior.mean=weights needs a network that comes with weights, and "
            f"model={config.model.kind} has none. Use prior.mean=zero."
        )
    load, chosen = _loader(config, data, stored), config.likelihood
    config = replace(config, likelihood=drafted_likelihood(config.dataset, chosen))
    if (with_a_task := with_task(config.dataset, config.likelihood)) != config.dataset:
        config = replace(config, dataset=with_a_task)
        load = blaming_likelihood(load, config.likelihood)
    if is_about_text(config):
        paired = pair_with_text(config, load)
    elif is_given:
        paired = pair(config, load, module, stored.refreshes_state)
    else:
        paired = _with_built_in_model(config, load)

    dataset = paired.dataset
    if stored.data:
        # The model and the likelihood have adapted the scalings as today's code does.
        fitted = stored.data.preprocessor
        dataset = dataset.with_preprocessor(
            input_scaling=fitted.input_scaling, target_scaling=fitted.target_scaling
        )
    if dataset.fingerprint != stored.checksum:  # a new run, or one whose data has changed
        partition = dataset.partition
        stored = replace(
            stored,
            data=None if partition is None else Preparation(partition, dataset.preprocessor),
            fingerprint=paired.fingerprint,
            checksum=dataset.fingerprint,
        )
    model = replace(paired.model, chosen_likelihood=chosen)
    return replace(paired, dataset=dataset, model=model), stored


def _loader(config: Config, data: Dataset | Read | None, stored: RunPreparation) -> Load:
    if isinstance(data, Dataset):
        return lambda _: data
    read = data or reader_for(config.dataset, data_folder(config.data_dir), stored.eight_bits)
    return lambda settings: prepare(read(settings), settings, stored.data)


def _with_built_in_model(config: Config, load: Load) -> ModelAndData:
    settings = as_built_in(config.dataset)
    dataset = load(settings)
    fitted, shape = dataset.preprocessor, dataset.input_shape
    if fitted.element_shape:
        raise UsageError(
            f"The targets have a value for each of {list(fitted.element_shape)} elements of a row, "
            f"and model={config.model.kind} has outputs only for a whole row. Give a network of "
            "your own, by model=custom or to bdlrun.fit."
        )

    def architecture(outputs: int, hidden: tuple[int, ...] | None) -> nn.Module:
        model = config.model if hidden is None else replace(config.model, hidden=list(hidden))  # type: ignore[call-arg]
        require_room_for_model(model, shape, outputs)
        return build_model(model, shape, outputs, fitted.vocabulary_size, fitted.input_parts)

    are_widths_open = isinstance(config.model, MlpSettings) and config.model.hidden == "auto"
    are_widths_open &= not config.prior.layers  # Those name the usual layers.
    model = model_of_architecture(
        architecture,
        config.likelihood,
        len(fitted.class_names),
        fitted.target_count,
        USUAL_HIDDEN if are_widths_open else None,
    )
    return ModelAndData(
        model=model,
        model_settings=config.model,
        dataset=with_scaled_targets(dataset, settings, model.likelihood, config.likelihood.kind),
        dataset_settings=settings,
        fingerprint=dataset.fingerprint,
    )


def _settled_settings(config: Config, paired: ModelAndData) -> dict[str, Any]:
    """Gives the groups of settings in one form for all commands that mean the same problem."""
    data, model, train = paired.dataset_settings, paired.model_settings, paired.dataset.train
    if isinstance(data, TableSettings) and data.split == "auto" and not train.are_related:
        data = replace(data, split="random", group=None, time=None)
    if isinstance(model, TorchvisionSettings) and model.weights and is_file(model.weights):
        model = replace(model, weights=str(Path(model.weights).expanduser().absolute()))
    if isinstance(model, TransformersSettings):
        model = replace(model, name=name_or_folder(model))
    settled: dict[str, Any] = {"dataset": data, "model": model}
    has_noise = paired.model.likelihood.of_one_target.has_noise
    if config.likelihood.noise_std == "auto" and not has_noise:
        settled["likelihood"] = config.likelihood.with_noise(None)
    return settled


def _digests(problem: Problem, dataset: Dataset) -> Identity:
    """Gives what decides the numbers and shows neither in the settings nor in the fingerprint."""
    digests: Identity = {}
    fitted, likelihood = dataset.preprocessor, problem.likelihood.unweighted
    if fitted.tokenizer_digest:
        digests["tokenizer"] = fitted.tokenizer_digest
    if fitted.target_classes:
        digests["target_classes"] = [list(classes) for classes in fitted.target_classes]
    if isinstance(prior := problem.prior.family, priors.Custom):
        digests["prior_digest"] = object_digest(prior.distribution, is_copied=True)
        digests["prior_values"] = prior.values_digest()
    if likelihood.of_one_target.kind == "custom":
        digests["likelihood_digest"] = likelihood_digest(likelihood)
        digests["likelihood_values"] = likelihood_values_digest(likelihood)
    return digests


def _digests_of_network(problem: Problem, probe: Probe, config: Config) -> tuple[str, str]:
    """Gives a digest with the probe's outputs, and one that does not depend on the data."""
    start = problem.network.initial(derive(0, "identity"))
    if config.prior.mean == "weights":
        start = torch.cat([start, problem.prior.mean.cpu()])
    if (held := problem.network.held).may_matter:
        start = torch.cat([start, held.positions.cpu().float(), held.values.cpu()])
    without_data = hashlib.sha256(probe.definition.encode() + start.numpy().tobytes())
    return probe.digest(start), without_data.hexdigest()


def _notes_on_problem(problem: Problem) -> Iterator[Remark]:
    likelihood = problem.likelihood
    if problem.prior.family.kind == "custom":
        text = (
            f"Your prior is used as it is, with a variance of about {problem.prior.variance:.3g}. "
            "prior.variance reaches it only through a factory's argument of that name."
        )
        yield Remark("custom_prior", text)
    if likelihood.shared_noises and likelihood.of_one_target.has_noise:
        text = (
            "The noise is shared by all rows. The logarithm of its deviation, in the unit that the "
            f"network sees, has the prior N({PRIOR_MEAN:g}, {PRIOR_VARIANCE**0.5:g}^2)."
        )
        yield Remark("shared_noise", text)
    if likelihood.of_one_target.task == "regression" and not likelihood.allows_rescaling:
        yield Remark("unscaled_targets", "The likelihood takes the targets as they are, unscaled.")
