"""Typed, self-checking settings. They import nothing heavy, so that mistakes show at once."""

from typing import Any

from bdlrun.settings.belief import (
    CustomLikelihoodSettings,
    CustomPriorSettings,
    LikelihoodSettings,
    PriorSettings,
    StudentTLikelihoodSettings,
    StudentTPriorSettings,
)
from bdlrun.settings.config import (
    Config,
    EvaluationSettings,
    PosteriorSettings,
    ProblemSettings,
    ReportSettings,
    data_folder,
)
from bdlrun.settings.dataset import (
    ArraysSettings,
    DatasetSettings,
    ImagesSettings,
    OwnDataSettings,
    TableSettings,
    UciSettings,
)
from bdlrun.settings.method import AdamSettings, MethodSettings, method_class, method_paths
from bdlrun.settings.model import (
    CustomModelSettings,
    GivenModelSettings,
    MlpSettings,
    ModelSettings,
    TorchvisionSettings,
)

__all__ = [
    "AdamSettings",
    "ArraysSettings",
    "Config",
    "CustomLikelihoodSettings",
    "CustomModelSettings",
    "CustomPriorSettings",
    "DatasetSettings",
    "EvaluationSettings",
    "GivenModelSettings",
    "ImagesSettings",
    "LikelihoodSettings",
    "MethodSettings",
    "MlpSettings",
    "ModelSettings",
    "OwnDataSettings",
    "PosteriorSettings",
    "PriorSettings",
    "ProblemSettings",
    "ReportSettings",
    "StudentTLikelihoodSettings",
    "StudentTPriorSettings",
    "TableSettings",
    "TorchvisionSettings",
    "UciSettings",
    "data_folder",
]


def __getattr__(name: str) -> Any:
    """A method's settings stand in its own file, and can be imported from here too."""
    for kind in method_paths() if name.endswith("Settings") else ():
        if (schema := method_class(kind).Settings).__name__ == name:
            return schema
    raise AttributeError(f"module 'bdlrun.settings' has no attribute {name!r}")
