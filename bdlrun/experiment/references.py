"""Finding what a run is judged against."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path

from bdlrun.bayes.problem import Problem
from bdlrun.bayes.routes.recognition import recognise
from bdlrun.data import Dataset, MissingDataError, Reference
from bdlrun.data.references.prediction_checks import few_samples_note
from bdlrun.data.references.predictions import read_predictions
from bdlrun.data.references.published import PublishedReference, published_reference
from bdlrun.errors import UsageError
from bdlrun.experiment.assembly import Setup
from bdlrun.experiment.inference import infer
from bdlrun.experiment.location import ReferenceChoice, folders_for, run_identities
from bdlrun.experiment.released import as_released, had_this_network, identity_like, is_released
from bdlrun.runs.folder import RunFolder
from bdlrun.runs.formats import array_digest, differences, digest, problem_part
from bdlrun.runs.result import Result
from bdlrun.settings import Config, EvaluationSettings, PosteriorSettings, data_folder
from bdlrun.support.remarks import Remark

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
_TOLD_BY_RHAT = ("no_rhat", "high_rhat")
_NO_BETTER_THAN_A_CONSTANT = (
    "The reference predicts the test rows no better than a constant. Check that its rows are "
    "in this split's order, and that any samples are in the target's own units."
)


def choose_reference(config: Config, setup: Setup) -> ReferenceChoice:
    problem, dataset, published = setup.problem, setup.problem.dataset, published_reference(config)
    if config.reference == "none":
        return ReferenceChoice()
    if problem.prior.is_bounded and config.reference in ("auto", "hmc"):
        text = "HMC would leave the bounds of your prior. Give a long Gibbs run as reference=PATH"
        if config.reference == "hmc":
            raise UsageError(f"{text}, or use reference=none.")
        return ReferenceChoice(notes=(Remark("no_reference", f"No reference: {text}."),))
    if config.reference == "hmc":
        return _own_hmc(config, setup)
    if config.reference == "published":
        if published is None:
            raise UsageError(
                f"No HMC reference is published for {dataset.name}. Use reference=hmc."
            )
        return ReferenceChoice.of(_published(published, config, dataset))
    if config.reference != "auto":
        return ReferenceChoice.of(reference_at(Path(config.reference).expanduser(), setup))

    mismatches = published.mismatches(config) if published else []
    if published and not mismatches:
        try:
            return ReferenceChoice.of(_published(published, config, dataset))
        except MissingDataError as error:
            raise MissingDataError(f"{error}\nOr run without it: reference=none.") from error
    if _is_cheap(config, problem):
        return _own_hmc(config, setup)
    why = (
        f"the published one is for another problem ({'; '.join(mismatches)})"
        if published
        else "none is published"
    )
    text = (
        f"No reference: {why}, and HMC is not cheap here. Use reference=hmc to run it anyway, "
        "or reference=PATH for a run or a file of predictions."
    )
    return ReferenceChoice(notes=(Remark("no_reference", text),))


def reference_at(path: Path, setup: Setup) -> Reference:
    dataset = setup.problem.dataset
    if not path.exists():
        raise UsageError(
            f"reference={path} does not exist. Use auto, none, published, hmc, or the path of a "
            "run or of a predictions file."
        )
    if path.is_dir():
        return _from_run(Result.load(path), setup, f"the run {path.resolve().name}")
    values = read_predictions(path, dataset)
    quality: dict[str, float] = {}
    notes = few_samples_note(values, dataset, path)
    if dataset.test.targets is not None:
        # A file's own score is all that can show rows out of order, or other units.
        quality, is_useful = setup.scorer.quality(values, dataset.test.targets[: len(values)])
        notes = notes if is_useful else (_NO_BETTER_THAN_A_CONSTANT, *notes)
    return Reference(
        label=f"the file {path.name}",
        identity=f"file:{array_digest(values)}",
        values=values,
        quality=quality,
        notes=notes,
    )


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


def _own_hmc(config: Config, setup: Setup) -> ReferenceChoice:
    hmc = replace(
        config,
        method=config.reference_hmc,
        seed=_REFERENCE_SEED,
        reference="none",
        precision="float32",
        ood=None,
        evaluation=EvaluationSettings(),
        posterior=PosteriorSettings(max_bytes=0),
        output_dir=str(_cache_folder(config)),
        run_dir=None,
        restart=False,
        continue_from=None,
    )
    plain = replace(setup, ood_inputs=None, remarks=[])
    if setup.model_code and not is_released(setup.identity):
        cached = folders_for(hmc, as_released(plain), None)[0]
        if cached.stored_status() == "finished" and had_this_network(cached.path, setup):
            plain = as_released(plain)

    def get(folder: RunFolder) -> Reference:
        own = plain
        if (
            config.device == "auto"
            and setup.problem.device.type != "cpu"
            and not folder.is_finished()
        ):
            own = replace(plain, problem=setup.again(hmc).problem)  # HMC may suit another device
        run = infer(replace(hmc, run_dir=str(folder.path)), own, ReferenceChoice(), True)
        return _from_run(run, plain, "our own HMC")

    editions = zip(run_identities(hmc, plain), folders_for(hmc, plain, None), strict=True)
    today, *earlier = (
        ReferenceChoice(f"hmc:{digest(identity)}", partial(get, folder), folder=folder.path)
        for identity, folder in editions
    )
    return replace(today, earlier=tuple(earlier))


def _cache_folder(config: Config) -> Path:
    """With the data, unless that is a read-only share."""
    folder = data_folder(config.data_dir).absolute() / "references"
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    return folder if os.access(nearest, os.W_OK) else Path(config.output_dir, "references")


def _from_run(run: Result, setup: Setup, label: str) -> Reference:
    dataset = setup.problem.dataset
    if (
        run.record["test_inputs_sha256"] != array_digest(dataset.test.inputs)
        or run.record["task"] != dataset.task
    ):
        raise UsageError(
            f"The run {run.folder} predicts other test rows than this one. Choose a reference "
            "made with the same dataset, split and dataset.seed."
        )
    values = run.stored_predictions()[setup.scorer.values_name]
    if values.shape[1:-1] != (dataset.target_count,) * bool(dataset.target_names):
        raise UsageError(f"The run {run.folder} has other targets than this one. Choose another.")
    if dataset.class_names and values.shape[-1] != len(dataset.class_names):
        raise UsageError(
            f"The run {run.folder} has other classes than this one. Choose another reference."
        )
    quality = {new: run.metrics[old] for old, new in _QUALITY.items() if old in run.metrics}
    quality |= {f"reference_{n}": v for n, v in run.metrics.items() if n.startswith("floor_")}
    theirs = problem_part(run.record["identity"])
    ours = setup.identity if theirs == setup.identity else identity_like(theirs, setup, run.folder)
    notes = _not_comparable(differences(theirs, ours))
    if (method := run.record["identity"]["method.kind"]) != "hmc":
        notes += (f"The reference was made by {method}, not by HMC.",)
    if (
        not any(name.startswith("reference_floor") for name in quality)
        or "reference_rhat" not in quality
    ):
        notes += (
            "The reference's own error is not fully known: that takes two longer chains or more.",
        )
    notes += tuple(
        f"Of the reference: {text}"
        for code, text in run.remarks("warning")
        if code not in _TOLD_BY_RHAT
    )
    return Reference(
        label=label,
        identity=f"run:{array_digest(values)}",
        values=values,
        quality=quality,
        notes=notes,
    )
