"""The input columns whose own values a given network reads, and which are not standardised."""

from collections.abc import Sequence

import numpy as np

from bdlrun.core.remarks import Remark
from bdlrun.core.wording import listed
from bdlrun.data import Dataset
from bdlrun.errors import UsageError
from bdlrun.experiment.given_scale import as_given, is_open
from bdlrun.models.input_use import InputUse
from bdlrun.preprocessing.scaling import Scaling
from bdlrun.settings import DatasetSettings, GivenModelSettings, OwnDataSettings


def has_scalable_inputs(dataset: Dataset, settings: DatasetSettings) -> bool:
    is_own = isinstance(settings, OwnDataSettings) and settings.standardize not in (
        False,
        "targets",
    )
    return is_own and dataset.preprocessor.are_inputs_scalable


def unscaled_columns(
    model: GivenModelSettings, settings: DatasetSettings, dataset: Dataset, use: InputUse | None
) -> list[int]:
    """Indices stay whole even where the user asks for standardised inputs."""
    if model.unscaled_columns != "auto":
        return model.unscaled_columns
    if use is None:
        return []
    return _columns_in(use.discrete | use.rescaled if is_open(settings) else use.discrete, dataset)


def _columns_in(mask: np.ndarray, dataset: Dataset) -> list[int]:
    """From a mask over one row to the features or channels, which have a scale each."""
    if not (axes := dataset.preprocessor.input_scaling.mean.ndim):
        return []
    return np.unique(np.nonzero(mask)[mask.ndim - axes]).tolist()


def with_unscaled(dataset: Dataset, columns: Sequence[int]) -> Dataset:
    if not (columns and dataset.preprocessor.input_scaling.mean.ndim):
        return dataset
    mean, std = (
        dataset.preprocessor.input_scaling.mean.copy(),
        dataset.preprocessor.input_scaling.std.copy(),
    )
    if max(columns) >= len(mean):
        raise UsageError(
            f"model.unscaled_columns has {max(columns)}, and the inputs have {len(mean)} columns. "
            f"Count them from 0 to {len(mean) - 1}."
        )
    mean[columns], std[columns] = 0, as_given(dataset).preprocessor.input_scaling.std
    return dataset.with_preprocessor(input_scaling=Scaling(mean, std))


def columns_note(columns: list[int], dataset: Dataset) -> Remark:
    names = [repr(dataset.feature_names[i]) if dataset.feature_names else str(i) for i in columns]
    text = (
        f"These input columns are not standardised, because the model reads their own values: "
        f"{listed(names)}. model.unscaled_columns names others."
    )
    return Remark("unscaled_columns", text)
