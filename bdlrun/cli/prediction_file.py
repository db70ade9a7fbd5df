"""Writing predictions as CSV, a batch at a time."""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from bdlrun.core.atomic_files import atomic_file
from bdlrun.core.escaping import for_csv
from bdlrun.errors import UsageError
from bdlrun.runs.files import read_json

# A file of predictions starts so, and may therefore be replaced inside a run's folder.
_OUTPUT_START = b"prediction"
# A name with one of these endings promises something else than CSV text.
_OTHER_FORMATS = (
    *(".xlsx", ".xls", ".npy", ".npz", ".parquet", ".dta"),
    *(".gz", ".bz2", ".xz", ".zip"),
)


def write_rows(batches: Iterable[Mapping[str, Sequence[Any] | np.ndarray]], stream: TextIO) -> int:
    """Writes the header and the rows, and returns the number of rows."""
    writer, count = csv.writer(stream, lineterminator="\n"), 0
    for columns in batches:
        if not count:
            writer.writerow(map(for_csv, columns))
        values = [np.asarray(column, object).tolist() for column in columns.values()]
        writer.writerows(map(for_csv, row) for row in zip(*values, strict=True))
        count += len(values[0])
    return count


@contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    """Yields a stream that takes the file's place only if the block succeeds."""
    with atomic_file(path.resolve()) as file:
        stream = io.TextIOWrapper(file, "utf-8", errors="backslashreplace", newline="")
        yield stream
        stream.detach()  # flushes, and leaves the file open


def check_destination(out: Path, source: Path, run: Path) -> None:
    """Refuses to replace the input, the data that the run was fitted to, or a file of the run."""
    if out.suffix.lower() in _OTHER_FORMATS:
        raise UsageError(f"--out {out} would hold CSV text. Give a name that ends in .csv.")
    if not out.exists():
        return
    if not out.is_file():
        raise UsageError(f"--out {out} is not a plain file. Give a name such as predictions.csv.")
    is_inside = any(out.resolve().is_relative_to(folder.resolve()) for folder in (source, run))
    is_data = any(path.exists() and out.samefile(path) for path in (source, *_training_files(run)))
    if is_data or (is_inside and not _holds_predictions(out)):
        raise UsageError(
            f"--out {out} would replace the input or a file of the run. Choose another name."
        )


def _training_files(run: Path) -> list[Path]:
    record = read_json(run / "run.json") if (run / "run.json").exists() else {}
    return [Path(file["name"]) for file in record.get("data_files", ())]


def _holds_predictions(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as stream:
        return stream.read(len(_OUTPUT_START) + 1) in (_OUTPUT_START + b",", _OUTPUT_START + b"_")
    return False
