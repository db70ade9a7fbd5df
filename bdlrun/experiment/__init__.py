"""The way through: settings -> problem -> reference -> run -> report."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from bdlrun.core.devices import exact_arithmetic, explained_memory_errors, thread_limit
from bdlrun.errors import StoppedError
from bdlrun.experiment.assembly import Setup, assemble
from bdlrun.experiment.inference import infer
from bdlrun.experiment.location import ReferenceChoice, locate
from bdlrun.experiment.references.choice import choose_reference, kept_reference
from bdlrun.experiment.stored_problem import as_stored
from bdlrun.experiment.targets import require_free_names
from bdlrun.reporting.report.page import check_report_settings, write_report
from bdlrun.runs.continuation import check_continuation, continued_settings
from bdlrun.runs.folder import RunFolder, resume_command
from bdlrun.runs.posterior import RunPosterior
from bdlrun.runs.result import Result
from bdlrun.settings import Config


def run(config: Config, subject: Setup | None = None) -> Result:
    """Make the run, resume it, or find it finished. `subject` replaces the configured problem."""
    with computing(config):
        config, setup, reference = _prepared(config, subject)
        folder = locate(config, setup, reference)
        if config.continue_from:
            earlier = Result.load(config.continue_from)
            check_continuation(earlier, config.method, folder.record["identity"], folder.path)
        return complete(config, setup, reference, folder)


def complete(config: Config, setup: Setup, reference: ReferenceChoice, folder: RunFolder) -> Result:
    """Do what is missing in the folder, up to the report."""
    problem = setup.problem
    check_report_settings(config.report, setup.dataset)
    try:
        result = infer(config, setup, reference, folder)
    except (KeyboardInterrupt, StoppedError) as stop:
        if folder.record["attempts"]:
            stop.add_note(f"To go on from the last checkpoint: {resume_command(folder.path)}")
        raise
    is_missing = not (result.folder / "report.html").exists()
    if config.report.enabled and (is_missing or config.report.along is not None):
        posterior = RunPosterior(result.folder, problem.device)
        posterior.network, posterior.scorer = problem.network, setup.scorer
        write_report(result, setup.dataset, config.report, posterior, problem)
    return result


def find(config: Config) -> Result | None:
    """The finished run with these settings, if there is one."""
    with computing(config):
        folder = locate(*_prepared(config, None))
    return Result.load(folder.path) if folder.is_finished() else None


@contextmanager
def computing(config: Config) -> Iterator[None]:
    with thread_limit(config.threads), exact_arithmetic(), explained_memory_errors(config.method):
        yield


def _prepared(config: Config, setup: Setup | None) -> tuple[Config, Setup, ReferenceChoice]:
    config = replace(config, method=config.method.resolved())
    setup = setup or assemble(config)
    config = replace(config, **setup.settled)
    require_free_names(setup.dataset.target_names, config.shifts)
    if not config.continue_from:
        return config, setup, choose_reference(config, setup)
    earlier = Result.load(config.continue_from)
    config = replace(config, method=continued_settings(earlier, config.method))
    reference = kept_reference(earlier, config, setup)
    return config, as_stored(setup, earlier.record["identity"], earlier.folder), reference
