"""`bdlrun predict`: a stored posterior on new inputs."""

import argparse
import io
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from bdlrun.core.wording import counted
from bdlrun.settings.dataset import DECIMAL_MARKS, HEADER_CHOICES


def main(arguments: list[str]) -> int:
    given = _parser().parse_args(arguments)
    from bdlrun.cli.prediction_file import check_destination, replacing, write_rows
    from bdlrun.data.new_rows.batch import ReadOptions
    from bdlrun.metrics.questions import Questions
    from bdlrun.runs.posterior import RunPosterior

    if given.out:
        check_destination(given.out, given.input, given.run)
    posterior = RunPosterior(
        given.run, given.device, trust_code=given.trust_code, weights=given.weights
    )
    options = ReadOptions(
        keep=given.keep,
        sheet=given.sheet,
        decimal=given.decimal,
        header=given.header,
        encoding=given.encoding,
        name=given.name,
        data_dir=given.data_dir,
    )
    interval = posterior.interval if given.interval is None else given.interval
    questions = Questions.checked(interval, given.quantiles, given.above, given.draws, given.seed)
    batches = posterior.predict_batches(given.input, questions, options)
    if not given.out:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
        write_rows(batches, sys.stdout)
        return 0
    with replacing(given.out) as stream:
        count = write_rows(batches, stream)
    print(f"Wrote {counted(count, 'prediction')} to {given.out}")
    return 0


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _numbers(text: str) -> list[float]:
    """Reads a list. One that is probably a single number, such as 250,000, is refused."""
    items = [item.strip() for item in text.split(",")]
    with suppress(ValueError):
        if not any(re.match(r"0\d", item) for item in items[1:]):
            return [float(item) for item in items]
    raise argparse.ArgumentTypeError(
        f"{text!r} is not a list of plain numbers. A comma separates two numbers, so write each "
        "like 0.5 or 250000."
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="bdlrun predict",
        description="Predict for new inputs with a run's stored posterior, after the run's own "
        "preprocessing. The CSV has a row for each input: the prediction, class probabilities or "
        "an interval, and data and model uncertainty.",
    )
    add = parser.add_argument
    add("run", type=_path, metavar="RUN", help="the folder of a finished run")
    add(
        "input",
        type=_path,
        metavar="INPUT",
        help="a table or workbook, an .npy or .npz array, an image or a folder of images, or "
        "for IMDB a text file or folder of reviews",
    )
    add("--out", type=_path, metavar="FILE", help="the CSV to write (default: standard output)")
    add(
        "--keep",
        action="append",
        default=[],
        metavar="COLUMN",
        help="copy this column of the input to the output. It may be repeated",
    )
    add("--interval", type=float, metavar="P", help="probability (default: the run's, 0.9)")
    lists: dict[str, Any] = {"type": _numbers, "action": "extend", "default": []}
    add("--quantiles", **lists, metavar="P,...", help="add these quantiles, such as 0.1,0.5,0.9")
    add(
        "--above",
        **lists,
        metavar="Y,...",
        help="add the probability that the target is above each value",
    )
    add(
        "--draws",
        type=int,
        default=0,
        metavar="N",
        help="add N columns, each one possible outcome for all rows together",
    )
    add("--seed", type=int, default=0, help="the seed of those draws (default: 0)")
    add("--name", help="the array in an .npz file, or the column that holds the reviews")
    add("--data-dir", metavar="DIR", help="where IMDB's word index is kept")
    add_posterior_options(add)
    return parser


def add_posterior_options(add: Callable[..., object]) -> None:
    """Adds the options for reading a table, and for building a stored run's network."""
    add("--sheet", metavar="NAME", help="the sheet of a workbook")
    add("--decimal", choices=DECIMAL_MARKS, default="auto", help="the decimal mark of a table")
    add("--header", choices=HEADER_CHOICES, default="auto", help="whether it has column names")
    add(
        "--encoding",
        default="auto",
        metavar="NAME",
        help="the encoding of a text file, such as cp1251",
    )
    add_network_options(add)


def add_network_options(add: Callable[..., object]) -> None:
    add("--device", default="cpu", help="auto, cpu (default), cuda, cuda:N or mps")
    add("--weights", metavar="FILE", help="model.weights, if that file has moved")
    add("--trust-code", action="store_true", help="import a run's own model and likelihood")
