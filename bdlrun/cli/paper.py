"""`bdlrun paper`: the runs behind a table or figure of the papers, and that table or figure."""

import argparse
import logging
import shlex
from collections.abc import Collection
from itertools import chain
from pathlib import Path

from bdlrun import checks
from bdlrun.cli.compare import comma_separated
from bdlrun.cli.composition import compose_config
from bdlrun.core.wording import counted, duration
from bdlrun.errors import NonFiniteError, UsageError
from bdlrun.experiment.papers.catalogue import EXHIBITS, commands_of, part_of
from bdlrun.experiment.papers.costs import Costs
from bdlrun.experiment.papers.exhibit import Job
from bdlrun.experiment.papers.sheet import JobRuns, Sheet
from bdlrun.reporting.tables.table import print_tables
from bdlrun.reporting.terminal import print_records

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> int:
    options = _parse(arguments)
    checks.positive("--seeds", options.seeds)
    if options.name is None:
        _list_exhibits(options.overrides, options.seeds)
        return 0
    checks.one_of("NAME", options.name, [*EXHIBITS, "all"])
    if options.name == "all" and (options.rows or options.columns):
        raise UsageError("--rows and --columns belong to one table. Name it in place of all.")
    names = list(EXHIBITS) if options.name == "all" else [options.name]
    exhibits = {name: part_of(EXHIBITS[name], options.rows, options.columns) for name in names}
    jobs = dict.fromkeys(job for exhibit in exhibits.values() for job in exhibit.jobs)
    smoke = options.scale == "smoke"
    commands = {job: commands_of(job, smoke, options.seeds, options.overrides) for job in jobs}
    for runs in commands.values():
        compose_config(runs[0])  # so that a mistake in any shows before the first long run

    if options.commands:
        for command in chain(*commands.values()):
            if not _gather([command], make=False).finished:
                print(shlex.join(["bdlrun", *command]))
        return 0
    if commands and not (smoke or options.collect):
        log.info("In all: %s, without scoring or references.", _cost(commands.values(), Costs()))
    folder = options.out or Path("outputs", "paper-smoke" if smoke else "paper")
    gathered: dict[Job, JobRuns] = {}
    for name, exhibit in exhibits.items():
        for job in exhibit.jobs:
            if job not in gathered:  # some exhibits share their runs
                gathered[job] = _gather(commands[job], make=not options.collect)
        sheet = Sheet(exhibit, gathered, smoke, options.overrides)
        print_tables(sheet.table())
        print(f"Written: {', '.join(map(str, sheet.write(folder, name)))}\n")
    return 0


def _gather(commands: list[list[str]], make: bool) -> JobRuns:
    """Finds the runs of these commands, and with `make` makes the missing ones."""
    from bdlrun import experiment
    from bdlrun.data import MissingDataError

    finished, reason = [], None
    for command in commands:
        try:
            result = (experiment.run if make else experiment.find)(compose_config(command))
        except (MissingDataError, NonFiniteError) as error:
            log.warning("Passing over %s: %s", " ".join(command), error)
            result, reason = None, str(error).splitlines()[0]
        if result:
            finished.append(result)
    return JobRuns(finished, len(commands), reason)


def _cost(jobs: Collection[list[list[str]]], costs: Costs) -> str:
    """Estimates the time of some jobs, each given as the overrides of its runs."""
    seconds = sum(len(runs) * costs.seconds(compose_config(runs[0])) for runs in jobs)
    return f"{counted(sum(map(len, jobs)), 'run')}, {duration(seconds)}"


def _list_exhibits(overrides: list[str], seeds: int | None) -> None:
    log.info("Timing a few steps of each run. The first time, its kernels are compiled too.")
    costs, rows = Costs(), []
    for name, exhibit in EXHIBITS.items():
        jobs = [commands_of(job, False, seeds, overrides) for job in exhibit.jobs]
        cost = _cost(jobs, costs) if jobs else "no runs"
        rows.append({"name": name, "rough cost": cost, "shows": exhibit.title})
    title = "bdlrun paper NAME. Costs are for the full scale here, without scoring or references."
    print_records(title, rows)


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="bdlrun paper",
        description="Regenerate a table or figure of the papers. Finished runs are reused.",
        epilog="Example: bdlrun paper sae_fidelity --rows dermamnist --columns ae_1000,sae_1000",
    )
    parser.add_argument(
        "name",
        nargs="?",
        metavar="NAME",
        help="a table or figure, or all. Leave it out to list them",
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="given to every run")
    parser.add_argument("--scale", choices=("smoke", "full"), default="full")
    for part in ("rows", "columns"):
        parser.add_argument(
            f"--{part}", type=comma_separated, default=[], metavar="A,B", help=f"only these {part}"
        )
    parser.add_argument(
        "--seeds",
        type=int,
        metavar="N",
        help="runs for each cell (default: the table's own, from 1 to 10)",
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="by default outputs/paper")
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--commands", action="store_true", help="print the missing runs, one a line")
    only.add_argument("--collect", action="store_true", help="use the finished runs, and make none")
    options = parser.parse_intermixed_args(arguments)
    if "=" in (options.name or ""):  # no exhibit is named, so this is the first override
        options.name, options.overrides = None, [options.name, *options.overrides]
    if options.name is None and options.scale == "smoke":
        options.name = "all"
    return options
