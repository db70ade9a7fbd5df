"""`bdlrun predict`: a stored posterior on new inputs."""

import argparse
import io
import sys
from collections.abc import Callable
from pathlib import Path

from bdlrun.core.wording import counted
from bdlrun.settings.dataset import DECIMAL_MARKS, HEADER_CHOICES


def main(arguments: list[str]) -> int:
    given = _parser().parse_args(arguments)
    from bdlrun.cli.prediction_file import check_destination, replacing, write_rows
    from bdlrun.data.new_rows.batch import ReadOptions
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
    batches = posterior.predict_batches(given.input, given.interval, options)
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
    add("--keep", action="append", default=[], metavar="COLUMN", help="copy it; may be repeated")
    add("--interval", type=float, metavar="P", help="probability (default: the run's, 0.9)")
    add("--name", help="the array in an .npz file, or the column that holds the reviews")
    add("--data-dir", metavar="DIR", help="where IMDB's word index is kept")
    add_posterior_options(add)
    return parser


def add_posterior_options(add: Callable[..., object]) -> None:
    """Adds the options for reading a table, and for building a stored run's network."""
    add("--sheet", metavar="NAME", help="the sheet of a workbook")
    add("--decimal", choices=DECIMAL_MARKS, default="auto", help="the decimal mark of a table")
    add("--header", choices=HEADER_CHOICES, default="auto", help="whether it has column names")
    add("--encoding", default="auto", metavar="NAME", help="of a text file, such as cp1251")
    add_network_options(add)


def add_network_options(add: Callable[..., object]) -> None:
    add("--device", default="cpu", help="auto, cpu (default), cuda, cuda:N or mps")
    add("--weights", metavar="FILE", help="model.weights, if that file has moved")
    add("--trust-code", action="store_true", help="import a run's own model and likelihood")
