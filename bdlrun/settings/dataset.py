"""The `dataset` config group."""

from dataclasses import dataclass, field
from typing import Any

from bdlrun.settings import checks

UCI_SETS = ("boston", "concrete", "energy", "kin8nm", "naval", "power", "wine", "yacht")
DECIMAL_MARKS = ("auto", "point", "comma")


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


@dataclass(kw_only=True)
class TableSettings(ArraysSettings):
    kind: str = "table"
    target: str | None = None
    # These four take one name or a list of names.
    ignore: Any = field(default_factory=list)
    categories: Any = field(default_factory=list)
    numbers: Any = field(default_factory=list)
    missing: Any = field(default_factory=list)
    split: str = "random"
    gap_column: str | None = None
    sheet: str | None = None
    test_sheet: str | None = None
    decimal: str = "auto"
    max_categories: int = 100

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.require(bool(self.target), "dataset.target", "null", "the column to predict")
        for key in ("ignore", "categories", "numbers", "missing"):
            given = getattr(self, key)
            names = given if isinstance(given, list | tuple) else [] if given is None else [given]
            are_plain = all(isinstance(name, str | int | float) for name in names)
            checks.require(are_plain, f"dataset.{key}", given, "a name or a list such as [a,b]")
            setattr(self, key, [str(name) for name in names])
        checks.one_of("dataset.split", self.split, ("random", "stratified", "gap"))
        checks.one_of("dataset.decimal", self.decimal, DECIMAL_MARKS)
        checks.at_least("dataset.max_categories", self.max_categories, 2)
        if not self.test_path:
            expected = "null unless dataset.test_path is given"
            checks.require(not self.test_sheet, "dataset.test_sheet", self.test_sheet, expected)
        if self.split == "gap":
            expected = "the column whose middle values are the test rows"
            checks.require(bool(self.gap_column), "dataset.gap_column", "null", expected)
            expected = "null with dataset.split=gap"
            checks.require(not self.test_path, "dataset.test_path", self.test_path, expected)
        else:
            # Two names for one split, which is stratified wherever there are classes.
            self.split, expected = "random", "null unless dataset.split=gap"
            checks.require(not self.gap_column, "dataset.gap_column", self.gap_column, expected)
