"""`bdlrun table`: runs side by side."""

import argparse
from pathlib import Path

from bdlrun.errors import UsageError
from bdlrun.reporting.tables.showing import show_comparison
from bdlrun.runs.search import find_runs


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="bdlrun table",
        description="Runs side by side: a table for each problem and reference, with the mean and "
        "standard error over seeds.",
    )
    parser.add_argument(
        "folders",
        nargs="+",
        type=Path,
        metavar="DIR",
        help="a run, a sweep, a comparison, or a folder above runs",
    )
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="also write CSV, Markdown, LaTeX and plots here"
    )
    options = parser.parse_intermixed_args(arguments)
    out_folder = options.out.expanduser() if options.out else None
    if out_folder and out_folder.is_file():
        raise UsageError(f"--out {out_folder} is a file. Name a folder.")
    found = find_runs(folder.expanduser() for folder in options.folders)
    if not found.results:
        message = (
            f"There is no finished run in {', '.join(map(str, options.folders))}. Name a folder "
            "that holds runs, such as outputs."
        )
        raise UsageError("\n  ".join([message, *found.left_out]))
    show_comparison(found.results, out_folder, found.left_out, found.failed_methods)
    return 0
