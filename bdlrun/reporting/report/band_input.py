"""Which input the regression bands are drawn along."""

import numpy as np

from bdlrun.core.wording import listed
from bdlrun.data.dataset import Dataset
from bdlrun.errors import UsageError

_ROWS_TO_CHOOSE_BY = 2000
_VALUES_OF_A_QUANTITY = 5
_NAMES_LISTED = 12


def has_bands(dataset: Dataset) -> bool:
    is_vector = len(dataset.input_shape) == 1 and dataset.preprocessor.are_inputs_scalable
    are_held = all(isinstance(each.inputs, np.ndarray) for each in (dataset.train, dataset.test))
    return dataset.task == "regression" and is_vector and are_held


def input_name(dataset: Dataset, index: int) -> str:
    return dataset.feature_names[index] if dataset.feature_names else f"input {index}"


def band_input(along: str | None, dataset: Dataset) -> int:
    """The index of the input with this name or number, or of a sensible one."""
    if along is not None:
        return _index_of(str(along), dataset)
    return dataset.gap[0] if dataset.gap else _most_correlated(dataset)


def some_training_rows(dataset: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Inputs and targets of enough rows to make a choice by."""
    rows = dataset.train.take(slice(None, None, -(-len(dataset.train) // _ROWS_TO_CHOOSE_BY)))
    assert rows.targets is not None
    return rows.inputs[:].astype(float), rows.targets


def _index_of(along: str, dataset: Dataset) -> int:
    if not has_bands(dataset):
        raise UsageError(
            f"report.along={along} chooses the input for regression bands, but {dataset.name} is "
            "not a regression on columns of inputs. Leave report.along out."
        )
    names, count = dataset.feature_names, dataset.input_shape[0]
    if along in names:
        return names.index(along)
    alike = [index for index, name in enumerate(names) if _folded(name) == _folded(along)]
    if len(alike) == 1:
        return alike[0]
    if along.isdecimal() and int(along) < count:
        return int(along)
    raise UsageError(
        f"report.along={along} is not an input of {dataset.name}. Give a number from 0 to "
        f"{count - 1}"
        + (f", or one of the names {listed(map(repr, names), _NAMES_LISTED)}." if names else ".")
    )


def _folded(name: str) -> str:
    return " ".join(name.casefold().split())


def _most_correlated(dataset: Dataset) -> int:
    """Inputs with few values, such as encoded categories, come last: little lies between those."""
    inputs, targets = some_training_rows(dataset)
    distinct = 1 + np.count_nonzero(np.diff(np.sort(inputs, axis=0), axis=0), axis=0)
    covariance = (targets - targets.mean()) @ (inputs - inputs.mean(0))
    strength = np.abs(covariance) / np.where(distinct > 1, inputs.std(0), 1)
    return int(np.lexsort((strength, np.minimum(distinct, _VALUES_OF_A_QUANTITY)))[-1])
