"""`bdlrun compare`: several methods at one budget, ranked."""

import argparse
from pathlib import Path

from bdlrun.cli.comparison import BUDGET, SEEDS, compare


def main(arguments: list[str]) -> int:
    options = parser_for(
        "compare",
        "Run methods at one budget over several seeds, and rank them by their distance to one "
        "reference. Runs that exist are reused, and stopped ones resume.",
    ).parse_intermixed_args(arguments)
    compare(options.overrides, options.methods, options.budget, options.seeds, options.out)
    return 0


def comma_separated(text: str) -> list[str]:
    return text.split(",")


def parser_for(command: str, description: str) -> argparse.ArgumentParser:
    """Makes a parser with the arguments that `compare` and `suite` share."""
    parser = argparse.ArgumentParser(prog=f"bdlrun {command}", description=description)
    add = parser.add_argument
    add(
        "overrides",
        nargs="*",
        metavar="KEY=VALUE",
        help="settings of the runs. A method.KEY goes to every method that has that key",
    )
    add(
        "--methods",
        type=comma_separated,
        metavar="A,B",
        help="names, and your own as FILE.py or FILE.py:CLASS (default: all built-in ones)",
    )
    add(
        "--budget",
        type=int,
        default=BUDGET,
        metavar="PASSES",
        help="over the training rows (default: %(default)s)",
    )
    add("--seeds", type=int, default=SEEDS, metavar="N", help="default: %(default)s")
    add("--out", type=Path, metavar="DIR", help="for the tables and the report")
    return parser
