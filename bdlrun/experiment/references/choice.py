"""Choosing what a run is judged against, by the setting `reference`."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from bdlrun.core.remarks import Remark
from bdlrun.core.wording import duration
from bdlrun.data import Dataset, MissingDataError, Reference
from bdlrun.data.published import PublishedReference, published_reference
from bdlrun.data.references.prediction_checks import few_samples_note
from bdlrun.data.references.predictions import read_predictions
from bdlrun.data.references.reference import UNKNOWN_ERROR
from bdlrun.data.references.shipped import shipped_reference
from bdlrun.errors import UsageError
from bdlrun.experiment.assembly import ConfiguredProblem
from bdlrun.experiment.inference import Judge
from bdlrun.experiment.references.from_run import from_run, not_comparable
from bdlrun.experiment.references.own import OwnReference, expected_seconds
from bdlrun.problem import Problem
from bdlrun.runs.identity import array_digest, is_own_reference
from bdlrun.runs.result import Result
from bdlrun.settings import Config, data_folder

log = logging.getLogger(__name__)

# With these values of `reference`, our own HMC may be made.
_MAY_BE_OWN = ("auto", "hmc", "checked")
# HMC counts as cheap up to this many forward multiplications: some minutes on two cores.
_CHEAP_WITH_KERNEL = 5e12
# Autograd is about ten times slower than a kernel on networks this small.
_CHEAP_WITHOUT_KERNEL = 5e11
_NO_BETTER_THAN_A_CONSTANT = (
    "The reference predicts the test rows no better than a constant. Check that its rows are "
    "in this split's order, and that any samples are in the target's own units."
)


@dataclass(frozen=True)
class ReferenceChoice:
    """Predictions that exist, or the plan of our own HMC, or neither. It takes no long work."""

    given: Reference | None = None
    own: OwnReference | None = None
    notes: tuple[Remark, ...] = ()

    @classmethod
    def none(cls, reason: str) -> "ReferenceChoice":
        return cls(notes=(Remark("no_reference", f"No reference: {reason}."),))

    @property
    def identity(self) -> str | None:
        chosen = self.given or self.own
        return chosen.identity if chosen else None

    def get(self, judge: Judge = lambda _: {}, draws: Tensor | None = None) -> Reference | None:
        """Returns the reference. Our own is made now, and grows as far as the judge needs."""
        return self.own.grown(judge, draws) if self.own else self.given


def choose_reference(
    config: Config, setup: ConfiguredProblem, is_wanted: bool = False
) -> ReferenceChoice:
    """With `is_wanted`, `reference=auto` makes one even for a teacher or for `method=auto`."""
    dataset = setup.dataset
    if config.reference == "none":
        return ReferenceChoice()
    if obstacle := _obstacle(config, setup):
        if config.reference != "auto":
            raise UsageError(f"{obstacle}, or use reference=none.")
        return ReferenceChoice.none(obstacle)
    if config.reference == "auto":
        return _automatic_choice(config, setup, is_wanted)
    if config.reference in ("hmc", "checked"):
        return ReferenceChoice(own=OwnReference.of(config, setup))
    if config.reference != "published":
        return ReferenceChoice(_reference_at(Path(config.reference).expanduser(), config, setup))
    if (published := published_reference(config)) is None:
        raise UsageError(f"No HMC reference is published for {dataset.name}. Use reference=hmc.")
    return ReferenceChoice(_load_published(published, config, dataset))


def asks_for_same_reference(run: Result, config: Config) -> bool:
    """Whether `config` leaves the choice as the run had it. A path may hold other things now."""
    theirs, ours = (
        (c.reference, c.reference_hmc, c.reference_checked, c.temperature_of_reference)
        for c in (run.config, config)
    )
    return config.reference in _MAY_BE_OWN and theirs == ours


def reference_to_go_on_with(
    stored: str | None, config: Config, setup: ConfiguredProblem
) -> ReferenceChoice:
    """Returns the reference of a run that is resumed or continued.

    `stored` is the identity of the reference that the run began with. The run keeps that kind of
    reference, even if `reference=auto` would now decide otherwise.
    """
    if stored is None:
        with suppress(UsageError):
            if (choice := choose_reference(config, setup)).identity is None:
                return choice  # Its notes say why there is none.
        return ReferenceChoice()
    if config.reference == "auto" and is_own_reference(stored):
        config = replace(config, reference="hmc")
    elif config.reference == "auto" and stored.startswith("published"):
        config = replace(config, reference="published")
    elif config.reference == "auto":
        shipped = shipped_reference(setup.identity, setup.dataset)
        if shipped and shipped.identity == stored:
            return ReferenceChoice(shipped)
    choice = choose_reference(config, setup)
    if choice.identity == stored:
        return choice
    if not (is_own_reference(stored) and choice.own):
        raise UsageError(
            f"reference={config.reference} is not what the run was begun with. Say where that is "
            "now, with reference=PATH, or go on without it, with reference=none."
        )
    text = (
        "Our own HMC reference has changed since the run was begun, so the run is scored against "
        "a new one with the same settings."
    )
    log.info(text)
    return replace(choice, notes=(Remark("new_reference", text),))


def _obstacle(config: Config, setup: ConfiguredProblem) -> str | None:
    """Returns why the reference that is asked for cannot be had, with a remedy."""
    if not setup.dataset.has_test_rows:
        return "A distance is taken on test rows, and there are none. Raise dataset.test_share"
    if config.reference not in _MAY_BE_OWN:
        return None
    if setup.problem.prior.family.is_bounded:
        return "HMC would leave the bounds of your prior. Give a long Gibbs run as reference=PATH"
    if setup.problem.source.are_augmented:
        return "HMC cannot follow a random augmentation. Give a long SGHMC run as reference=PATH"
    return None


def _automatic_choice(config: Config, setup: ConfiguredProblem, is_wanted: bool) -> ReferenceChoice:
    """Takes an existing reference for exactly this problem, or else our own if that is cheap."""
    dataset, published = setup.dataset, published_reference(config)
    if _leaves_the_reference_open(config) and (
        shipped := shipped_reference(setup.identity, dataset)
    ):
        return ReferenceChoice(shipped)
    mismatches = published.mismatches(config) if published else []
    if published and not mismatches:
        try:
            return ReferenceChoice(_load_published(published, config, dataset))
        except MissingDataError as error:
            raise MissingDataError(f"{error}\nOr run without it: reference=none.") from error
    if setup.teacher and not is_wanted:
        return ReferenceChoice.none(
            "the teacher judges instead. For one as well, add reference=hmc"
        )
    if config.method.kind == "auto" and not is_wanted:
        return ReferenceChoice.none(
            "method=auto makes none. For the distance to HMC, add reference=hmc"
        )
    # The copy has the default length if none was given, which stands in for a growing reference.
    hmc = replace(config.reference_hmc)
    if _is_cheap(setup.problem, hmc.passes):
        return ReferenceChoice(own=OwnReference.of(config, setup))
    reason = "none is published"
    if published:
        reason = f"the published one is for another problem ({'; '.join(mismatches)})"
    return ReferenceChoice.none(
        f"{reason}, and HMC is not cheap here: {hmc.passes:,} passes, or roughly "
        f"{duration(expected_seconds(setup, hmc))} on two CPU cores. Use reference=hmc to run it "
        "anyway, or reference=PATH for a run or a file of predictions. To rank methods here "
        "without one: bdlrun compare dataset.labels=teacher, with these keys"
    )


def _leaves_the_reference_open(config: Config) -> bool:
    """Whether no setting says how the reference is to be made. A shipped one would ignore it."""
    usual = Config()
    return (
        config.temperature_of_reference == 1
        and config.reference_hmc == usual.reference_hmc
        and config.reference_checked == usual.reference_checked
    )


def _is_cheap(problem: Problem, passes: int) -> bool:
    """The work is counted and not timed, so that every job of a sweep decides alike."""
    cost = problem.network.row_cost
    # Pooling has no multiplications, but its values take time too.
    work = passes * problem.rows * max(cost.multiplications, cost.values)
    limit = _CHEAP_WITH_KERNEL if problem.has_mlp_kernel else _CHEAP_WITHOUT_KERNEL
    return not problem.is_streamed and work <= limit


def _reference_at(path: Path, config: Config, setup: ConfiguredProblem) -> Reference:
    """Reads a finished run, or a file of predictions."""
    if not path.exists():
        raise UsageError(
            f"reference={path} does not exist. Use auto, none, published, hmc, checked, or the "
            "path of a run or of a predictions file."
        )
    if path.is_dir():
        run = Result.load(path)
        reference = from_run(run, setup, f"the run {path.resolve().name}")
        return _with_temperature_note(reference, run.config.method.aimed_temperature, config)
    dataset = setup.dataset.by_element
    values = read_predictions(path, setup.dataset)
    quality: dict[str, float] = {}
    notes = few_samples_note(values, dataset, path)
    if dataset.test.targets is not None and not config.evaluation.hide_test_scores:
        # Only the file's own score can show that its rows are out of order, or in other units.
        quality, beats_constant = setup.scorer.quality(values, dataset.test.observed[: len(values)])
        notes = notes if beats_constant else (_NO_BETTER_THAN_A_CONSTANT, *notes)
    reference = Reference(
        label=f"the file {path.name}",
        identity=f"file:{array_digest(values)}",
        values=values,
        quality=quality,
        notes=(*notes, UNKNOWN_ERROR),
    )
    return _with_temperature_note(reference, 1, config)


def _load_published(published: PublishedReference, config: Config, dataset: Dataset) -> Reference:
    reference = published.load(dataset, data_folder(config.data_dir))
    notes = not_comparable(published.mismatches(config)) + reference.notes
    return _with_temperature_note(replace(reference, notes=notes), 1, config)


def _with_temperature_note(reference: Reference, temperature: float, config: Config) -> Reference:
    """A reference that was not made for this run may be at another temperature."""
    if temperature == config.temperature_of_reference:
        return reference
    text = f"The reference is at temperature {temperature:g}, so the distance includes tempering."
    return replace(reference, notes=(*reference.notes, text))
