"""Typed, self-checking settings. They import nothing heavy, so that mistakes show at once."""

from bdlrun.settings.config import (
    Config,
    EvaluationSettings,
    LikelihoodSettings,
    PosteriorSettings,
    PriorSettings,
    ReportSettings,
    data_folder,
)
from bdlrun.settings.dataset import ArraysSettings, DatasetSettings, TableSettings, UciSettings
from bdlrun.settings.ensembles import (
    AdamSettings,
    AeSettings,
    DeepEnsembleSettings,
    MapSettings,
    SaeSettings,
)
from bdlrun.settings.method import CustomMethodSettings, MethodSettings
from bdlrun.settings.model import CustomModelSettings, MlpSettings, ModelSettings
from bdlrun.settings.samplers import GibbsSettings, HmcSettings, SghmcSettings

__all__ = [
    "AdamSettings",
    "AeSettings",
    "ArraysSettings",
    "Config",
    "CustomMethodSettings",
    "CustomModelSettings",
    "DatasetSettings",
    "DeepEnsembleSettings",
    "EvaluationSettings",
    "GibbsSettings",
    "HmcSettings",
    "LikelihoodSettings",
    "MapSettings",
    "MethodSettings",
    "MlpSettings",
    "ModelSettings",
    "PosteriorSettings",
    "PriorSettings",
    "ReportSettings",
    "SaeSettings",
    "SghmcSettings",
    "TableSettings",
    "UciSettings",
    "data_folder",
]
