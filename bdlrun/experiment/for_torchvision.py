"""What a torchvision network asks of the data: plain pixels, cut as its weights expect."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import nn

from bdlrun import checks
from bdlrun.core.remarks import Remark
from bdlrun.data import Dataset
from bdlrun.data.deep_pictures import white_level
from bdlrun.errors import UsageError
from bdlrun.models.torchvision import preprocessing_of
from bdlrun.preprocessing.scaling import Scaling
from bdlrun.settings import (
    DatasetSettings,
    ImagesSettings,
    OwnDataSettings,
    ProblemSettings,
    TorchvisionSettings,
)


def dataset_settings(config: ProblemSettings) -> DatasetSettings:
    """The network does its own preprocessing, but a folder's pictures are cut as they are read."""
    model, settings = config.model, config.dataset
    if not isinstance(model, TorchvisionSettings) or not isinstance(settings, OwnDataSettings):
        return settings
    if settings.standardize in (True, "inputs"):
        raise UsageError(
            "model=torchvision normalises pictures as its weights expect. Leave "
            "dataset.standardize out."
        )
    if isinstance(settings, ImagesSettings):
        size, resize, interpolation = preprocessing_of(model).framing
        checks.require(
            settings.size in (None, size), "dataset.size", settings.size, "left out: set model.size"
        )
        interpolation = settings.interpolation.replace("auto", interpolation)
        resize = settings.resize or resize
        settings = replace(settings, size=size, resize=resize, interpolation=interpolation)
    return replace(settings, standardize="targets") if settings.standardize == "auto" else settings


def with_plain_pixels(dataset: Dataset) -> Dataset:
    """Scales the pixels to run from 0 to 1, from where the network normalises them itself."""
    low, high = float(dataset.train.inputs.min()), float(dataset.train.inputs.max())
    if low < 0 or high > 65535:
        raise UsageError(
            f"model=torchvision takes plain pixels, and those of {dataset.name} run from {low:.3g} "
            f"to {high:.3g}. Give them from 0 to 1, 255 or 65535, before any normalisation."
        )
    white = 1.0 if high <= 1 else white_level(high)
    white = 16.0 if dataset.name == "digits" else white
    return dataset.with_preprocessor(input_scaling=Scaling(std=np.array(white)))


def note(model: TorchvisionSettings, module: nn.Module) -> Remark:
    source = f"the weights {Path(model.weights).name}" if model.weights else "no trained weights"
    head = f", and its layer {module.fresh_layer} is new" if hasattr(module, "fresh_layer") else ""
    return Remark("torchvision", f"The network is torchvision's {model.name} with {source}{head}.")
