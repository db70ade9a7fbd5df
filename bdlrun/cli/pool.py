"""`bdlrun pool`: several runs as one posterior."""

import argparse
from dataclasses import asdict, replace
from pathlib import Path

from bdlrun.errors import UsageError
from bdlrun.runs.result import Result
from bdlrun.settings import Config, PosteriorSettings
from bdlrun.settings.schemas import group_from


def main(arguments: list[str]) -> int:
    options = _parser().parse_intermixed_args(arguments)
    runs = [Result.load(folder) for folder in options.runs]
    config = _config(runs[0].config, options)

    from bdlrun.experiment.pool import pool
    from bdlrun.reporting.terminal import print_result

    print_result(pool(runs, config, options.out.expanduser(), options.trust_code))
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="bdlrun pool",
        description="Join runs of one problem and one method, such as a chain from each node, "
        "into one posterior with its own metrics. Every draw weighs the same.",
    )
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN", help="a finished run or pool")
    add("--out", required=True, type=Path, metavar="DIR", help="the pool's folder")
    add("--restart", action="store_true", help="delete the run or pool that is in DIR")
    add("--max-bytes", type=int, metavar="N", help="posterior.max_bytes of the pool")
    add("--data-dir", metavar="DIR", help="data_dir, if the data has moved")
    add("--path", metavar="FILE", help="dataset.path, if the file has moved")
    add("--test-path", metavar="FILE", help="dataset.test_path, if the file has moved")
    add("--trust-code", action="store_true", help="import the code that the runs name")
    return parser


def _config(first: Config, options: argparse.Namespace) -> Config:
    """Returns the first run's settings, without those that are about that run alone."""
    dataset = asdict(first.dataset)
    for key in ("path", "test_path"):
        if (path := getattr(options, key)) is not None:
            if key not in dataset:
                raise UsageError(f"dataset={dataset['kind']} has no {key}. Use --data-dir.")
            dataset[key] = path
    has_limit = options.max_bytes is not None
    return replace(
        first,
        dataset=group_from("dataset", dataset),
        data_dir=options.data_dir or first.data_dir,
        evaluation=replace(first.evaluation, chain_lengths=[]),
        posterior=PosteriorSettings(max_bytes=options.max_bytes) if has_limit else first.posterior,
        run_dir=str(options.out),
        restart=options.restart,
        continue_from=None,
    )
