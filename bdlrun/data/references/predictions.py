"""Predictions from outside: a user's own reference, or the output of another tool."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bdlrun.data.dataset import Dataset
from bdlrun.data.own.table.cells import Column, counts_up
from bdlrun.data.own.table.matrix import as_matrix, open_matrix
from bdlrun.data.own.table.options import FileOptions
from bdlrun.data.published import PUBLISHED, top_class_accuracy
from bdlrun.data.reading import array_names, decoding, existing_file, read_user_arrays
from bdlrun.data.references.prediction_checks import checked_predictions
from bdlrun.errors import UsageError

_NOT_SAMPLE_NAMES = {
    *("prediction", "mean", "median", "std", "variance", "lower", "upper"),
    *("y", "y_true", "target", "targets", "label", "truth"),
}
_ROW_NUMBER_NAMES = {"", "id", "index", "row", "unnamed: 0"}
# A gain in accuracy from reordering that chance cannot give on thousands of rows.
_REORDERING_GAIN = 0.1


def read_predictions(path: Path, dataset: Dataset) -> np.ndarray:
    """Checked predictions in the layout of `Reference.values`, from text, .npy or .npz."""
    path = existing_file(path)
    if dataset.target_names:
        return _read_several(path, dataset)
    published = PUBLISHED.get(dataset.name)
    row_counts = [len(dataset.test)]
    if published and published.covered_rows and published.covered_rows < len(dataset.test):
        row_counts.append(published.covered_rows)
    values = checked_predictions(_read(path, dataset, row_counts), dataset, row_counts, path)
    _refuse_published_order(values, dataset, path)
    return values


def _read_several(path: Path, dataset: Dataset) -> np.ndarray:
    shape = len(dataset.test), dataset.preprocessor.target_count
    values = _read_npz(path, dataset) if path.suffix.lower() == ".npz" else np.empty(0)
    if values.ndim != 3 or values.shape[:2] != shape:
        raise UsageError(
            f"With several targets, {path} must be an .npz file like a run's predictions.npz, "
            f"whose `probs` or `samples` begins with the dimensions {list(shape)}."
        )
    columns = (
        checked_predictions(each, dataset, shape[:1], path)
        for each in (values[:, t] for t in range(shape[1]))
    )
    return np.stack(list(columns), 1)


def _read(path: Path, dataset: Dataset, row_counts: Sequence[int]) -> np.ndarray:
    suffix = path.suffix.lower()
    if suffix == ".npz":
        # The layout of the named arrays is defined, so that a square one is not in doubt.
        return _rows_first(_read_npz(path, dataset), row_counts)
    if suffix == ".npy":
        with decoding(path, "Write numbers with numpy.save."), path.open("rb") as stream:
            values = np.lib.format.read_array(stream, allow_pickle=False)
    else:
        values = _read_table(path, dataset, row_counts)
    if dataset.task == "regression" and values.ndim == 2 and set(values.shape) <= set(row_counts):
        raise UsageError(
            f"{path} is square, so its test rows could run down or across. Save it as an .npz "
            "file whose `samples` has a row for each test row."
        )
    return _rows_first(values, row_counts)


def _rows_first(values: np.ndarray, row_counts: Sequence[int]) -> np.ndarray:
    is_transposed = (
        values.ndim == 2 and len(values) not in row_counts and values.shape[1] in row_counts
    )
    return values.T if is_transposed else values


def _read_npz(path: Path, dataset: Dataset) -> np.ndarray:
    key = "probs" if dataset.task == "classification" else "samples"
    arrays = read_user_arrays(path, (key, "targets"))
    if key not in arrays:
        raise UsageError(
            f"{path} must hold `{key}` for {dataset.task}, but it has {array_names(path)}. "
            "Save the predictions under that name."
        )
    if "targets" in arrays and dataset.test.targets is not None:
        _check_targets(arrays["targets"].ravel(), dataset.test.targets.ravel(), dataset, path)
    return arrays[key]


def _check_targets(given: np.ndarray, own: np.ndarray, dataset: Dataset, path: Path) -> None:
    own = own[: len(given)]
    if len(given) == len(own):
        if given.dtype.kind in "biuf" and np.allclose(given, own, rtol=1e-5, atol=1e-5 * own.std()):
            return
        if dataset.class_names and (given.astype(str) == np.array(dataset.class_names)[own]).all():
            return
    raise UsageError(
        f"The `targets` in {path} are not the test targets of {dataset.name}, so its predictions "
        "are for other rows, another order or other units. Use the same dataset settings for both."
    )


def _read_table(path: Path, dataset: Dataset, row_counts: Sequence[int]) -> np.ndarray:
    table, columns = open_matrix(path, FileOptions(), row_counts)
    columns = _without_row_numbers(columns)
    # numpy.savetxt writes its header behind a hash.
    header = [] if table.is_numbered else [column.name.lstrip("# ") for column in columns]
    if dataset.task == "classification":
        columns = [columns[i] for i in _class_columns(header, dataset.class_names)] or columns
    elif others := _NOT_SAMPLE_NAMES.intersection(name.lower() for name in header):
        raise UsageError(
            f"{path} has columns that are not predictive samples: "
            f"{', '.join(sorted(others))}. Give samples only, or a run's predictions.npz."
        )
    return as_matrix(table, columns)


def _without_row_numbers(columns: list[Column]) -> list[Column]:
    if counts_up(columns[0].cells) and len(columns) > 1:
        return columns[1:]
    if columns[0].name.lstrip("# ").lower() in _ROW_NUMBER_NAMES:
        raise UsageError(
            f"The first column of {columns[0].source} names the rows, but does not count up from "
            "0 or 1. Put the rows in the order of the test set, and leave that column out."
        )
    return columns


def _class_columns(header: Sequence[str], class_names: Sequence[str]) -> list[int]:
    """Where each class is, if the header names them all after one prefix, as in `prob_cat`."""
    for fold in (str, str.casefold):
        names, classes = [*map(fold, header)], [*map(fold, class_names)]
        prefixes = [name.removesuffix(classes[0]) for name in names if name.endswith(classes[0])]
        for prefix in prefixes:
            if all(prefix + label in names for label in classes):
                return [names.index(prefix + label) for label in classes]
    return []


def _refuse_published_order(values: np.ndarray, dataset: Dataset, path: Path) -> None:
    """Tools built on the competition's code write their rows in the order of its references."""
    published, labels = PUBLISHED.get(dataset.name), dataset.test.targets
    if published is None or published.row_order is None or labels is None:
        return
    if len(values) != len(published.row_order()):
        return
    as_given = top_class_accuracy(values, labels)
    reordered = top_class_accuracy(published.in_dataset_order(values), labels)
    if reordered > as_given + _REORDERING_GAIN:
        raise UsageError(
            f"The rows of {path} are in the order of the published reference, not of the dataset "
            f"(accuracy {reordered:.3f} against {as_given:.3f}). Use reference=published, or "
            f"reorder them with bdlrun.data.published.PUBLISHED['{dataset.name}'].in_dataset_order."
        )
