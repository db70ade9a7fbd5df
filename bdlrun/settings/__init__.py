"""The settings of a run. This imports no torch, so that a mistyped key shows at once."""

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
    CustomDataSettings,
    DatasetSettings,
    ImagesSettings,
    OwnDataSettings,
    SuiteSettings,
    TableSettings,
    UciSettings,
)
from bdlrun.settings.model import (
    CustomModelSettings,
    GivenModelSettings,
    MlpSettings,
    ModelSettings,
    TorchvisionSettings,
    TransformersSettings,
)

__all__ = [
    "ArraysSettings",
    "Config",
    "CustomDataSettings",
    "CustomModelSettings",
    "DatasetSettings",
    "EvaluationSettings",
    "GivenModelSettings",
    "ImagesSettings",
    "MlpSettings",
    "ModelSettings",
    "OwnDataSettings",
    "PosteriorSettings",
    "ProblemSettings",
    "ReportSettings",
    "SuiteSettings",
    "TableSettings",
    "TorchvisionSettings",
    "TransformersSettings",
    "UciSettings",
    "data_folder",
]
