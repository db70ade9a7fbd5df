"""The `dataset` config group."""

from dataclasses import dataclass

from bdlrun.settings import checks

UCI_SETS = ("boston", "concrete", "energy", "kin8nm", "naval", "power", "wine", "yacht")


@dataclass(kw_only=True)
class DatasetSettings:
    """Keys that every dataset takes."""

    kind: str = "digits"
    seed: int = 0
    train_size: int | None = None
    validation: float = 0.0
    augment: str = "none"

    def __post_init__(self) -> None:
        checks.at_least("dataset.seed", self.seed, 0)
        checks.at_least("dataset.train_size", self.train_size, 2)
        checks.share("dataset.validation", self.validation)
        checks.one_of("dataset.augment", self.augment, ("none", "rotation", "blur", "inversion"))


@dataclass(kw_only=True)
class UciSettings(DatasetSettings):
    kind: str = "uci"
    name: str = "energy"
    split: str = "gap"
    fold: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.one_of("dataset.name", self.name, UCI_SETS)
        checks.one_of("dataset.split", self.split, ("gap", "standard"))
        checks.at_least("dataset.fold", self.fold, 0)


@dataclass(kw_only=True)
class ArraysSettings(DatasetSettings):
    kind: str = "arrays"
    path: str | None = None
    test_path: str | None = None
    test_share: float = 0.25
    task: str = "auto"
    standardize: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.require(bool(self.path), "dataset.path", "null", "the path of your data file")
        checks.proper_share("dataset.test_share", self.test_share)
        checks.one_of("dataset.task", self.task, ("auto", "classification", "regression"))
