"""The way through: settings -> problem -> draws -> predictive -> metrics."""

import logging
from dataclasses import replace

from bdlrun.assembly import build_problem, with_variances_read
from bdlrun.bayes.problem import Problem
from bdlrun.data import load_ood_inputs
from bdlrun.devices import exact_arithmetic, explained_memory_errors, thread_limit
from bdlrun.evaluation.evaluator import Evaluator
from bdlrun.evaluation.judge import Judge
from bdlrun.methods import build_method
from bdlrun.references import choose_reference
from bdlrun.reporting.progress import progress_bar
from bdlrun.runs.continuation import check_continuation, continued_state
from bdlrun.runs.driver import Driver, window_starts
from bdlrun.runs.folder import RunFolder
from bdlrun.runs.identity import array_digest, problem_identity, run_identity
from bdlrun.runs.outputs import with_chain_lengths, write_outputs
from bdlrun.runs.record import describe_attempt, new_record
from bdlrun.runs.result import Result
from bdlrun.settings import Config, data_folder

log = logging.getLogger(__name__)


def run(config: Config) -> Result:
    """Make the run, resume it, or find it finished."""
    with thread_limit(config.threads), exact_arithmetic(), explained_memory_errors(config.method):
        return _run(with_variances_read(config), build_problem(config))


def _run(config: Config, problem: Problem, is_reference: bool = False) -> Result:
    dataset, of_problem = problem.dataset, problem_identity(config, problem.dataset)
    reference = choose_reference(config, problem, of_problem, lambda hmc: _run(hmc, problem, True))
    ood = load_ood_inputs(config.ood, dataset, data_folder(config.data_dir)) if config.ood else None
    earlier = Result.load(config.continue_from) if config.continue_from else None
    identity = run_identity(
        config,
        of_problem,
        reference=reference.identity,
        ood=None if ood is None else array_digest(ood),
        continued_from=earlier.record["id"] if earlier else None,
    )
    folder = RunFolder.for_run(config, new_record(problem, of_problem, identity))
    if not config.restart and folder.is_finished():
        return Result.load(folder.path)
    if earlier:
        check_continuation(earlier, config, identity, folder.path)
    method = build_method(problem, config.method, config.seed)
    plan, driver = method.plan, Driver(config, method, Evaluator(problem, ood), folder.path)

    with folder.claimed(config.restart, wait=is_reference):
        if folder.is_finished():  # by the process that was waited for
            return Result.load(folder.path)
        with folder.recording(config, describe_attempt(problem.device, plan.execution)):
            for warning in plan.warnings:
                log.warning(warning)
            judge = Judge(dataset, reference.get(), config.evaluation, config.seed)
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
