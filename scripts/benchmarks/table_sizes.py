"""The CPU time and peak memory of reading a table, as its rows or its columns grow tenfold.

Each table is read in a process of its own: first for training, and then as `predict` reads it.
"""

import argparse
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from harness import show, show_hardware

from bdlrun.data import load_dataset
from bdlrun.data.new_rows import tables
from bdlrun.data.new_rows.batch import ReadOptions
from bdlrun.settings import TableSettings

_SHAPES = ("50000x20", "500000x20", "500x2000", "500x20000")
# Rows are written in blocks of about this many cells.
_CELLS_IN_A_BLOCK = 1_000_000


def write(path: Path, rows: int, columns: int) -> None:
    """Writes a class, a category, and inputs that are by turns measurements and counts."""
    random = np.random.default_rng(0)
    measurements = np.char.mod("%.5f", random.normal(size=100_000))
    counts = np.char.mod("%d", random.negative_binomial(2, 0.01, size=100_000))
    cells = np.stack([measurements, counts]).astype(object)
    block_rows = max(1, _CELLS_IN_A_BLOCK // columns)
    with path.open("w") as file:
        print("y", "site", *(f"g{index}" for index in range(columns)), sep=",", file=file)
        for start in range(0, rows, block_rows):
            picks = random.integers(cells.shape[1], size=(min(block_rows, rows - start), columns))
            for row in cells[np.arange(columns) % 2, picks].tolist():
                label, site = ("well", "ill")[random.integers(2)], "abc"[random.integers(3)]
                file.write(f"{label},{site},{','.join(row)}\n")


def peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def measure(path: Path) -> dict[str, float]:
    """The memory is counted from the peak that the imports left."""
    imported, started = peak_megabytes(), time.process_time()
    dataset = load_dataset(TableSettings(path=str(path), target="y"), path.parent)
    trained, peak = time.process_time(), peak_megabytes()
    for _ in tables.batches(path, dataset.preprocessor, ReadOptions()):
        pass
    return {
        "file MB": path.stat().st_size / 1e6,
        "training s": trained - started,
        "peak MB": peak - imported,
        "predict s": time.process_time() - trained,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=_SHAPES, metavar="ROWSxCOLUMNS")
    shapes = parser.parse_args().shapes
    show_hardware()
    records = []
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        for shape in shapes:
            write(path := Path(folder, "table.csv"), *map(int, shape.split("x")))
            records.append({"rows x columns": shape} | pool.submit(measure, path).result())
    show("Reading a CSV file", records)


if __name__ == "__main__":
    main()
