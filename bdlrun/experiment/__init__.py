"""The way through: settings -> problem -> reference -> run -> report."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from bdlrun.experiment.assembly import Setup, assemble
from bdlrun.experiment.inference import infer
from bdlrun.experiment.location import ReferenceChoice, locate
from bdlrun.experiment.references import choose_reference
from bdlrun.experiment.released_runs import released_run
from bdlrun.prediction.posterior import Posterior
from bdlrun.reporting.report.page import check_report_settings, write_report
from bdlrun.runs.result import Result
from bdlrun.settings import Config, method_class
from bdlrun.support.devices import exact_arithmetic, explained_memory_errors, thread_limit


def run(config: Config, subject: Setup | None = None) -> Result:
    """Make the run, resume it, or find it finished. `subject` replaces the configured problem."""
    with computing(config):
        config, setup, reference = _prepared(config, subject)
        problem = setup.problem
        check_report_settings(config.report, problem.dataset)
        result = infer(config, setup, reference)
        is_missing = not (result.folder / "report.html").exists()
        if config.report.enabled and (is_missing or config.report.along is not None):
            posterior = Posterior(result.folder, problem.device)
            posterior.network, posterior.scorer = problem.network, setup.scorer
            write_report(result, problem.dataset, config.report, posterior, problem)
        return result


def find(config: Config) -> Result | None:
    """The finished run with these settings, if there is one."""
    with computing(config):
        folder, _ = locate(*_prepared(config, None))
    return Result.load(folder.path) if folder.is_finished() else None


@contextmanager
def computing(config: Config) -> Iterator[None]:
    with thread_limit(config.threads), exact_arithmetic(), explained_memory_errors(config.method):
        yield


def _prepared(config: Config, setup: Setup | None) -> tuple[Config, Setup, ReferenceChoice]:
    config = replace(config, method=method_class(config.method.kind).resolve(config.method)[0])
    setup = setup or assemble(config)
    if setup.model_code and not config.restart and (found := released_run(config, setup)):
        return found
    config = replace(config, **setup.settled)
    return config, setup, choose_reference(config, setup)
