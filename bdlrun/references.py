"""Finding what a run is judged against."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from bdlrun.assembly import Subject
from bdlrun.bayes.dense.layout import recognise
from bdlrun.bayes.problem import Problem
from bdlrun.data import Dataset, MissingDataError, Reference
from bdlrun.data.prediction_checks import few_samples_note
from bdlrun.data.predictions import read_predictions
from bdlrun.data.published import PublishedReference, published_reference
from bdlrun.errors import UsageError
from bdlrun.evaluation.scores import Metrics
from bdlrun.runs.identity import Identity, array_digest, differences, digest, run_identity
from bdlrun.runs.result import Result
from bdlrun.settings import Config, EvaluationSettings, PosteriorSettings, data_folder
from bdlrun.wording import NO_REFERENCE

# Not a seed that a user would try, so that method=hmc is never scored against itself.
_REFERENCE_SEED = 2_718_281_828
# Forward multiplications over a whole HMC run: some minutes on two cores.
_CHEAP = 5e12
_CHEAP_WITHOUT_KERNEL = 5e11
_QUALITY = {
    "rhat_predictions": "reference_rhat",
    "accuracy": "reference_accuracy",
    "rmse": "reference_rmse",
}


@dataclass(frozen=True)
class ReferenceChoice:
    """Settled before any long work. Where it is our own HMC, `get` does that work."""

    identity: str | None
    get: Callable[[], Reference | None]
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, reference: Reference) -> "ReferenceChoice":
        return cls(reference.identity, lambda: reference)

    @classmethod
    def nothing(cls, *notes: str) -> "ReferenceChoice":
        return cls(None, lambda: None, notes)


def choose_reference(
    config: Config, subject: Subject, run: Callable[[Config], Result]
) -> ReferenceChoice:
    """`run` makes, or waits for, a run on the same subject with the given settings."""
    problem, identity = subject.problem, subject.identity
    dataset, published = problem.dataset, published_reference(config)
    if config.reference == "none":
        return ReferenceChoice.nothing()
    if config.reference == "hmc":
        return _own_hmc(config, dataset, identity, run)
    if config.reference == "published":
        if published is None:
            raise UsageError(
                f"No HMC reference is published for {dataset.name}. Use reference=hmc."
            )
        return ReferenceChoice.of(_published(published, config, dataset))
    if config.reference != "auto":
        return ReferenceChoice.of(
            reference_at(Path(config.reference).expanduser(), dataset, identity)
        )

    mismatches = published.mismatches(config) if published else []
    if published and not mismatches:
        try:
            return ReferenceChoice.of(_published(published, config, dataset))
        except MissingDataError as error:
            raise MissingDataError(f"{error}\nOr run without it: reference=none.") from error
    if _is_cheap(config, problem):
        return _own_hmc(config, dataset, identity, run)
    why = (
        f"the published one is for another problem ({'; '.join(mismatches)})"
        if published
        else "none is published"
    )
    return ReferenceChoice.nothing(
        f"{NO_REFERENCE}: {why}, and HMC is not cheap here. Use reference=hmc to run it anyway, "
        "or reference=PATH for a run or a file of predictions."
    )


def reference_at(path: Path, dataset: Dataset, identity: Identity) -> Reference:
    if not path.exists():
        raise UsageError(
            f"reference={path} does not exist. Use auto, none, published, hmc, or the path of a "
            "run or of a predictions file."
        )
    if path.is_dir():
        return _from_run(Result.load(path), dataset, identity, f"the run {path.resolve().name}")
    values = read_predictions(path, dataset)
    quality, doubts = _fit_to_targets(values, dataset)
    return Reference(
        label=f"the file {path.name}",
        identity=f"file:{array_digest(values)}",
        values=values,
        quality=quality,
        notes=doubts + few_samples_note(values, dataset, path),
    )


def _fit_to_targets(values: np.ndarray, dataset: Dataset) -> tuple[Metrics, tuple[str, ...]]:
    """A file's own score, which is all that can show rows out of order, or other units."""
    if dataset.test.targets is None:
        return {}, ()
    targets = dataset.test.targets[: len(values)]
    if dataset.task == "classification":
        accuracy = float(np.mean(values.argmax(1) == targets))
        quality = {"reference_accuracy": accuracy}
        is_useless = accuracy <= np.bincount(targets).max() / len(targets)
    else:
        rmse = float(np.sqrt(np.mean(np.square(values.mean(1) - targets))))
        quality, is_useless = {"reference_rmse": rmse}, rmse >= targets.std()
    doubt = (
        "The reference predicts the test rows no better than a constant. Check that its rows are "
        "in this split's order, and that any samples are in the target's own units."
    )
    return quality, (doubt,) if is_useless else ()


def _published(published: PublishedReference, config: Config, dataset: Dataset) -> Reference:
    reference = published.load(dataset, data_folder(config.data_dir))
    return replace(reference, notes=_not_comparable(published.mismatches(config)) + reference.notes)


def _not_comparable(mismatches: list[str]) -> tuple[str, ...]:
    if not mismatches:
        return ()
    return (f"Not comparable: the reference is for another problem ({'; '.join(mismatches)}).",)


def _is_cheap(config: Config, problem: Problem) -> bool:
    """By counting, not timing, so that every job of a sweep decides alike."""
    hmc = config.reference_hmc
    gradients = hmc.chains * hmc.iterations * hmc.leapfrog_steps
    limit = _CHEAP if recognise(problem.network, problem.likelihood) else _CHEAP_WITHOUT_KERNEL
    return gradients * problem.rows * problem.network.row_cost.multiplications <= limit


def _own_hmc(
    config: Config, dataset: Dataset, identity: Identity, run: Callable[[Config], Result]
) -> ReferenceChoice:
    hmc = replace(
        config,
        method=config.reference_hmc,
        seed=_REFERENCE_SEED,
        reference="none",
        ood=None,
        evaluation=EvaluationSettings(),
        posterior=PosteriorSettings(max_bytes=0),
        output_dir=str(_cache_folder(config)),
        run_dir=None,
        restart=False,
        continue_from=None,
    )
    name = f"hmc:{digest(run_identity(hmc, identity))}"
    return ReferenceChoice(name, lambda: _from_run(run(hmc), dataset, identity, "our own HMC"))


def _cache_folder(config: Config) -> Path:
    """With the data, unless that is a read-only share."""
    folder = data_folder(config.data_dir).absolute() / "references"
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    return folder if os.access(nearest, os.W_OK) else Path(config.output_dir, "references")


def _from_run(run: Result, dataset: Dataset, identity: Identity, label: str) -> Reference:
    if (
        run.record["test_inputs_sha256"] != array_digest(dataset.test.inputs)
        or run.record["task"] != dataset.task
    ):
        raise UsageError(
            f"The run {run.folder} predicts other test rows than this one. Choose a reference "
            "made with the same dataset, split and dataset.seed."
        )
    values = run.predictions()["samples" if dataset.task == "regression" else "probs"]
    if dataset.task == "classification" and values.shape[1] != len(dataset.class_names):
        raise UsageError(
            f"The run {run.folder} has other classes than this one. Choose another reference."
        )
    theirs = {key: value for key, value in run.record["identity"].items() if key in identity}
    quality = {new: run.metrics[old] for old, new in _QUALITY.items() if old in run.metrics}
    quality |= {f"reference_{n}": v for n, v in run.metrics.items() if n.startswith("floor_")}
    notes = _not_comparable(differences(theirs, identity))
    if (method := run.record["identity"]["method.kind"]) != "hmc":
        notes += (f"The reference was made by {method}, not by HMC.",)
    if (
        not any(name.startswith("reference_floor") for name in quality)
        or "reference_rhat" not in quality
    ):
        notes += (
            "The reference's own error is not fully known: that takes two longer chains or more.",
        )
    notes += tuple(f"Of the reference: {w}" for w in run.record["warnings"] if "R-hat" not in w)
    return Reference(
        label=label,
        identity=f"run:{array_digest(values)}",
        values=values,
        quality=quality,
        notes=notes,
    )
