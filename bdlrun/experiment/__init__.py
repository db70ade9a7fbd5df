"""The way from settings to a finished run: problem, draws, reference, outputs and report."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from bdlrun.core.devices import exact_arithmetic, explained_memory_errors, thread_limit
from bdlrun.errors import StoppedError
from bdlrun.experiment.assembly import ConfiguredProblem, assemble
from bdlrun.experiment.identification import identity_as_stored, locate, preparation_to_reuse
from bdlrun.experiment.inference import attempt_at
from bdlrun.experiment.precision import settled_precision
from bdlrun.experiment.references.choice import (
    ReferenceChoice,
    asks_for_same_reference,
    choose_reference,
    reference_to_go_on_with,
)
from bdlrun.experiment.targets import require_free_names
from bdlrun.reporting.report.page import check_report_settings, write_report
from bdlrun.runs.continuation import check_continuation, continued_settings
from bdlrun.runs.folder import RunFolder, resume_command
from bdlrun.runs.posterior import RunPosterior
from bdlrun.runs.result import Result
from bdlrun.settings import Config


def run(config: Config, subject: ConfiguredProblem | None = None) -> Result:
    """Makes the run, resumes it, or finds it finished.

    Args:
        config: The run's settings.
        subject: An assembled problem, which replaces the one that the settings describe.
    """
    with computing(config):
        return complete(*_prepare(config, subject))


def find(config: Config) -> Result | None:
    """Returns the finished run with these settings, if there is one."""
    with computing(config):
        *_, folder = _prepare(config, None)
    return Result.load(folder.path) if folder.is_finished() else None


@contextmanager
def computing(config: Config) -> Iterator[None]:
    """Sets the threads and the arithmetic that all work on a run is done with."""
    with thread_limit(config.threads), exact_arithmetic(), explained_memory_errors(config.method):
        yield


def complete(
    config: Config, setup: ConfiguredProblem, choice: ReferenceChoice, folder: RunFolder
) -> Result:
    """Does whatever is still missing in the folder, up to the report."""
    check_report_settings(config.report, setup.dataset)
    try:
        _sample_and_judge(config, setup, choice, folder)
    except (KeyboardInterrupt, StoppedError) as stop:
        if folder.record["attempts"]:
            stop.add_note(f"To go on from the last checkpoint: {resume_command(folder.path)}")
        raise
    result, problem = Result.load(folder.path), setup.problem
    lacks_report = not (result.folder / "report.html").exists()
    if config.report.enabled and (lacks_report or config.report.along is not None):
        posterior = RunPosterior(result.folder, problem.device)
        posterior.network, posterior.scorer = problem.network, setup.scorer
        write_report(result, setup.dataset, config.report, posterior, problem)
    return result


def _sample_and_judge(
    config: Config, setup: ConfiguredProblem, choice: ReferenceChoice, folder: RunFolder
) -> None:
    """Our own reference is made after the draws, since it grows until it can judge them."""
    if config.restart and folder.holds_a_run():
        choice.get()  # A run is not deleted for one whose reference cannot be made.
    with attempt_at(config, setup, folder) as attempt:
        if attempt is None:
            return
        attempt.sample(choice.given, awaits_reference=choice.own is not None)
        reference = (
            choice.own.grown(attempt.judge(), attempt.some_draws()) if choice.own else choice.given
        )
        attempt.explain()
        attempt.write_outputs(reference, choice.notes)


def _prepare(
    config: Config, setup: ConfiguredProblem | None
) -> tuple[Config, ConfiguredProblem, ReferenceChoice, RunFolder]:
    """Settles everything that decides which run the settings mean."""
    config = replace(config, method=config.method.resolved())
    setup = setup or assemble(config, stored=preparation_to_reuse(config.continue_from, config))
    config = replace(
        config, precision=settled_precision(config, setup.problem.device), **setup.settled
    )
    require_free_names(setup.dataset.target_names, config.shifts)
    if config.continue_from:
        return _prepare_continuation(config, setup, Result.load(config.continue_from))
    choice = choose_reference(config, setup)
    return config, setup, choice, locate(config, setup, choice.identity)


def _prepare_continuation(
    config: Config, setup: ConfiguredProblem, earlier: Result
) -> tuple[Config, ConfiguredProblem, ReferenceChoice, RunFolder]:
    config = replace(config, method=continued_settings(earlier, config.method))
    stored = earlier.record["identity"]
    keeps_reference = asks_for_same_reference(earlier, config)
    if keeps_reference:
        choice = reference_to_go_on_with(stored["reference"], config, setup)
    else:
        choice = choose_reference(config, setup)
    folder = locate(config, setup, choice.identity)
    identity = identity_as_stored(folder.record["identity"], stored, earlier.folder, setup)
    if keeps_reference:
        # The same settings give another reference once the version of HMC has risen.
        identity["reference"] = stored["reference"]
    check_continuation(earlier, config.method, identity, folder.path)
    return config, setup, choice, folder
