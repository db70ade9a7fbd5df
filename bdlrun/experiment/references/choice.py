"""Finding what a run is judged against."""

import logging
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from bdlrun.backends.recognition import recognise
from bdlrun.core.remarks import Remark
from bdlrun.core.wording import duration
from bdlrun.data import Dataset, MissingDataError, Reference
from bdlrun.data.published import PublishedReference, published_reference
from bdlrun.data.references.prediction_checks import few_samples_note
from bdlrun.data.references.predictions import read_predictions
from bdlrun.data.references.reference import UNKNOWN_ERROR
from bdlrun.data.references.shipped import shipped_reference
from bdlrun.errors import UsageError
from bdlrun.experiment.assembly import Setup
from bdlrun.experiment.location import ReferenceChoice
from bdlrun.experiment.references.from_run import from_run, not_comparable
from bdlrun.experiment.references.growing import growing_reference
from bdlrun.experiment.references.own import SEED, CachedRun, cached_runs, single_run
from bdlrun.experiment.references.released_rounds import released_reference
from bdlrun.experiment.stored_problem import as_stored
from bdlrun.problem import Problem
from bdlrun.runs.identity import Identity, array_digest, problem_part
from bdlrun.runs.result import Result
from bdlrun.settings import Config, SuiteSettings, data_folder

log = logging.getLogger(__name__)

# Forward multiplications over a whole HMC run: some minutes on two cores.
_CHEAP = 5e12
_CHEAP_WITHOUT_KERNEL = 5e11
# In a second, on one core.
_USUAL_RATE = 1e10
_NO_BETTER_THAN_A_CONSTANT = (
    "The reference predicts the test rows no better than a constant. Check that its rows are "
    "in this split's order, and that any samples are in the target's own units."
)


def choose_reference(config: Config, setup: Setup, is_wanted: bool = False) -> ReferenceChoice:
    """Under `method=auto`, none is made unless it is named or `is_wanted`."""
    problem, dataset, published = setup.problem, setup.dataset, published_reference(config)
    if config.reference == "none":
        return ReferenceChoice()
    is_ours = config.reference in ("auto", "hmc", "checked")
    if (is_ours or not dataset.has_test_rows) and (obstacle := _obstacle(setup)):
        if config.reference != "auto":
            raise UsageError(f"{obstacle}, or use reference=none.")
        return ReferenceChoice(notes=(Remark("no_reference", f"No reference: {obstacle}."),))
    if config.reference in ("hmc", "checked"):
        return _own_hmc(config, setup)
    if config.reference == "published":
        if published is None:
            raise UsageError(
                f"No HMC reference is published for {dataset.name}. Use reference=hmc."
            )
        return ReferenceChoice.of(_published(published, config, dataset))
    if config.reference != "auto":
        path, is_hidden = Path(config.reference).expanduser(), config.evaluation.hide_test_scores
        given = reference_at(path, setup, is_hidden)
        temperature = Result.load(path).config.method.aimed_temperature if path.is_dir() else 1
        return ReferenceChoice.of(_at_temperature(temperature, given, config))

    is_plain = isinstance(config.dataset, SuiteSettings) and config.temperature_of_reference == 1
    if is_plain and (shipped := shipped_reference(dataset.name, setup.identity)):
        return ReferenceChoice.of(shipped)
    mismatches = published.mismatches(config) if published else []
    if published and not mismatches:
        try:
            return ReferenceChoice.of(_published(published, config, dataset))
        except MissingDataError as error:
            raise MissingDataError(f"{error}\nOr run without it: reference=none.") from error
    if setup.teacher and not is_wanted:
        text = "No reference: the teacher judges instead. For one as well, add reference=hmc."
        return ReferenceChoice(notes=(Remark("no_reference", text),))
    if config.method.kind == "auto" and not is_wanted:
        text = "No reference: method=auto makes none. For the distance to HMC, add reference=hmc."
        return ReferenceChoice(notes=(Remark("no_reference", text),))
    if _is_cheap(config, problem):
        return _own_hmc(config, setup)
    why = (
        f"the published one is for another problem ({'; '.join(mismatches)})"
        if published
        else "none is published"
    )
    passes = _passes(config)
    text = (
        f"No reference: {why}, and HMC is not cheap here: {passes:,} passes, or roughly "
        f"{duration(_multiplications(config, problem) / _USUAL_RATE)} on one CPU core. Use "
        "reference=hmc to run it anyway, or reference=PATH for a run or a file of predictions. To "
        "rank methods here without one: bdlrun compare dataset.labels=teacher, with these keys."
    )
    return ReferenceChoice(notes=(Remark("no_reference", text),))


def _own_hmc(config: Config, setup: Setup) -> ReferenceChoice:
    return (growing_reference if config.reference_grows else single_run)(config, setup)


def _obstacle(setup: Setup) -> str | None:
    """To our own HMC, with a remedy."""
    if not setup.dataset.has_test_rows:
        return "A distance is taken on test rows, and there are none. Raise dataset.test_share"
    if setup.problem.prior.family.is_bounded:
        return "HMC would leave the bounds of your prior. Give a long Gibbs run as reference=PATH"
    if setup.problem.source.are_augmented:
        return "HMC cannot follow a random augmentation. Give a long SGHMC run as reference=PATH"
    return None


def kept_reference(run: Result, config: Config, setup: Setup) -> ReferenceChoice:
    """For a command on a finished run: its own reference, unless another one is asked for."""
    theirs = problem_part(run.record["identity"])
    asked = [
        (c.reference, c.reference_hmc, c.reference_checked, c.temperature_of_reference)
        for c in (run.config, config)
    ]
    is_a_path = config.reference not in ("auto", "hmc", "checked")
    if is_a_path or asked[0] != asked[1] or as_stored(setup, theirs, run.folder).identity != theirs:
        return choose_reference(config, setup)
    return reference_of(run.record, config, setup, theirs)


def reference_of(
    record: dict[str, Any], config: Config, setup: Setup, problem: Identity
) -> ReferenceChoice:
    """What a stored run is scored against. `problem` is the setup's identity in its terms."""
    stored, in_its_terms = record["identity"]["reference"], replace(setup, identity=problem)
    if stored is None:
        with suppress(UsageError):
            if (choice := choose_reference(config, setup)).identity is None:
                return choice  # with the reason why there is none
        return ReferenceChoice()
    kind = stored.partition(":")[0]
    is_cached = kind in ("hmc", "checked")
    if config.reference == "auto" and (is_cached or kind == "published"):
        # It might decide otherwise today.
        config = replace(config, reference="hmc" if is_cached else kind)
    todays = choose_reference(config, setup if is_cached else in_its_terms)
    if todays.identity == stored:
        return todays
    if not is_cached:
        raise UsageError(
            f"reference={config.reference} is not what the run was begun with. Say where that is "
            "now, with reference=PATH, or go on without it, with reference=none."
        )
    earlier = cached_runs(config, in_its_terms, record["hmc_version"])
    in_its_terms = replace(in_its_terms, earlier_references=earlier)
    kept = ReferenceChoice(stored, hmc_version=record["hmc_version"])
    if kind == "hmc" and CachedRun.of(config, in_its_terms, config.reference_hmc).folder in earlier:
        return replace(kept, get=single_run(config, in_its_terms).get)
    is_released = kind == "checked" and record["hmc_version"] == 1
    if is_released and any(each.record["identity"]["seed"] != SEED for each in earlier):
        return replace(kept, get=partial(released_reference, config, in_its_terms))
    text = (
        "The reference that the run began with is no longer in the cache, so it is scored against "
        "a new one with the same settings."
    )
    log.info(text)
    return replace(todays, notes=(*todays.notes, Remark("new_reference", text)))


def reference_at(path: Path, setup: Setup, hide_test_scores: bool = False) -> Reference:
    dataset = setup.dataset
    if not path.exists():
        raise UsageError(
            f"reference={path} does not exist. Use auto, none, published, hmc, checked, or the "
            "path of a run or of a predictions file."
        )
    if path.is_dir():
        return from_run(Result.load(path), setup, f"the run {path.resolve().name}")
    values = read_predictions(path, dataset)
    quality: dict[str, float] = {}
    notes = few_samples_note(values, dataset, path)
    if dataset.test.targets is not None and not hide_test_scores:
        # A file's own score is all that can show rows out of order, or other units.
        quality, is_useful = setup.scorer.quality(values, dataset.test.targets[: len(values)])
        notes = notes if is_useful else (_NO_BETTER_THAN_A_CONSTANT, *notes)
    return Reference(
        label=f"the file {path.name}",
        identity=f"file:{array_digest(values)}",
        values=values,
        quality=quality,
        notes=(*notes, UNKNOWN_ERROR),
    )


def _published(published: PublishedReference, config: Config, dataset: Dataset) -> Reference:
    reference = published.load(dataset, data_folder(config.data_dir))
    notes = not_comparable(published.mismatches(config)) + reference.notes
    return _at_temperature(1, replace(reference, notes=notes), config)


def _at_temperature(temperature: float, reference: Reference, config: Config) -> Reference:
    """For one that was not made for this run."""
    if temperature == config.temperature_of_reference:
        return reference
    text = f"The reference is at temperature {temperature:g}, so the distance includes tempering."
    return replace(reference, notes=(*reference.notes, text))


def _is_cheap(config: Config, problem: Problem) -> bool:
    """By counting, not timing, so that every job of a sweep decides alike."""
    limit = _CHEAP if recognise(problem.network, problem.likelihood) else _CHEAP_WITHOUT_KERNEL
    return not problem.is_streamed and _multiplications(config, problem) <= limit


def _multiplications(config: Config, problem: Problem) -> int:
    cost = problem.network.row_cost  # pooling has no multiplications, but takes time too
    return _passes(config) * problem.rows * max(cost.multiplications, cost.values)


def _passes(config: Config) -> int:
    """If it grows, those of a run of the usual length."""
    return replace(config.reference_hmc).passes
