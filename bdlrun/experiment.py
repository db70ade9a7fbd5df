"""The way through: settings -> problem -> draws -> predictive -> metrics -> report."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from bdlrun.assembly import Subject, assemble, folder_for, with_variances_read
from bdlrun.devices import exact_arithmetic, explained_memory_errors, thread_limit
from bdlrun.evaluation.evaluator import Evaluator
from bdlrun.evaluation.judge import Judge
from bdlrun.methods import build_method
from bdlrun.prediction.posterior import Posterior
from bdlrun.references import ReferenceChoice, choose_reference
from bdlrun.reporting.progress import progress_bar
from bdlrun.reporting.report import check_report_settings, write_report
from bdlrun.runs.continuation import check_continuation, continued_state
from bdlrun.runs.driver import Driver, window_starts
from bdlrun.runs.outputs import with_chain_lengths, write_outputs
from bdlrun.runs.record import describe_attempt
from bdlrun.runs.result import Result
from bdlrun.settings import Config

log = logging.getLogger(__name__)


def run(config: Config, subject: Subject | None = None) -> Result:
    """Make the run, resume it, or find it finished. `subject` replaces the configured problem."""
    with computing(config):
        config, subject = with_variances_read(config), subject or assemble(config)
        problem = subject.problem
        check_report_settings(config.report, problem.dataset)
        result = _infer(config, subject)
        is_missing = not (result.folder / "report.html").exists()
        if config.report.enabled and (is_missing or config.report.along is not None):
            own = problem.network.module if config.model.kind == "custom" else None
            posterior = Posterior(result.folder, str(problem.device), module=own)
            write_report(result, problem.dataset, config.report, posterior)
        return result


def find(config: Config) -> Result | None:
    """The finished run with these settings, if there is one."""
    config, subject = with_variances_read(config), assemble(config)
    folder = folder_for(config, subject, reference_for(config, subject).identity)
    return Result.load(folder.path) if folder.is_finished() else None


@contextmanager
def computing(config: Config) -> Iterator[None]:
    with thread_limit(config.threads), exact_arithmetic(), explained_memory_errors(config.method):
        yield


def reference_for(config: Config, subject: Subject) -> ReferenceChoice:
    plain = replace(subject, ood_inputs=None)
    return choose_reference(config, subject, lambda hmc: _infer(hmc, plain, is_reference=True))


def _infer(config: Config, subject: Subject, is_reference: bool = False) -> Result:
    problem, reference = subject.problem, reference_for(config, subject)
    folder = folder_for(config, subject, reference.identity)
    if not config.restart and folder.is_finished():
        return Result.load(folder.path)
    earlier = Result.load(config.continue_from) if config.continue_from else None
    if earlier:
        check_continuation(earlier, config, folder.record["identity"], folder.path)
    method = build_method(problem, config.method, config.seed)
    plan, evaluator = method.plan, Evaluator(problem, subject.ood_inputs)
    driver = Driver(config, method, evaluator, folder.path)

    with folder.claimed(config.restart, wait=is_reference):
        if folder.is_finished():  # by the process that was waited for
            return Result.load(folder.path)
        with folder.recording(config, describe_attempt(problem.device, plan.execution)):
            for warning in plan.warnings:
                log.warning(warning)
            judge = Judge(problem.dataset, reference.get(), config.evaluation, config.seed)
            label = "HMC reference" if is_reference else config.method.kind
            log.info("%s on %s (%s): %s", label, problem.device, plan.execution, folder.path)
            state = driver.resumed_state()
            state = state or (continued_state(earlier, driver) if earlier else driver.fresh_state())
            with progress_bar(label, plan, state.progress.work) as show:
                driver.run(state, judge, show)

            report = method.report(state.method)
            report = replace(report, notes=reference.notes + report.notes)
            starts = window_starts(plan, config.evaluation.chain_lengths)
            write_outputs(folder, state, judge, with_chain_lengths(report, state, judge, starts))
    return Result.load(folder.path)
