"""The `dataset` config group."""

from dataclasses import dataclass, field
from typing import Any

from bdlrun import checks
from bdlrun.checks import (
    Checked,
    at_least,
    given,
    one_of,
    positive,
    setting,
    share,
)
from bdlrun.settings.conf_folder import default_choice

# With their numbers of features. There is one gap split for each.
UCI_SETS = {
    "boston": 13,
    "concrete": 8,
    "energy": 8,
    "kin8nm": 8,
    "naval": 16,
    "power": 4,
    "protein": 9,
    "wine": 11,
    "yacht": 6,
}
SUITE_PROBLEMS = (
    *("logistic", "moons", "spirals", "digits", "convolution"),
    *("linear", "gap", "few_rows", "outliers", "uneven_noise"),
)
OWN_KINDS = ("table", "arrays", "images", "custom")
DECIMAL_MARKS = ("auto", "point", "comma")
DATE_CHOICES = ("auto", "day_first", "month_first", "year_first", "ignore")
HEADER_CHOICES = ("auto", "true", "false")


def fold_count(name: str, split: str) -> int:
    if split == "gap":
        return UCI_SETS[name]
    return 5 if name == "protein" else 20


@dataclass(kw_only=True)
class DatasetSettings(Checked):
    """Keys that every dataset takes."""

    prefix = "dataset."
    kind: str = default_choice("dataset")
    seed: int = setting(0, at_least, 0)
    train_size: int | None = setting(None, at_least, 2)
    validation: float = setting(0.0, share)
    augment: str = setting("none", one_of, ("none", "rotation", "blur", "inversion"))
    # A `teacher` is a network that is drawn from the prior, by `seed`.
    labels: str = setting("given", one_of, ("given", "teacher"))


@dataclass(kw_only=True)
class UciSettings(DatasetSettings):
    kind: str = "uci"
    name: str = setting("energy", one_of, UCI_SETS)
    split: str = setting("gap", one_of, ("gap", "standard"))
    fold: int = setting(0, at_least, 0)
    # The rows whose means and deviations scale the inputs and the target.
    standardize_on: str = setting("train", one_of, ("train", "all"))


@dataclass(kw_only=True)
class SuiteSettings(DatasetSettings):
    kind: str = "suite"
    name: str = setting("gap", one_of, SUITE_PROBLEMS)


@dataclass(kw_only=True)
class OwnDataSettings(DatasetSettings):
    """Keys for a user's own files."""

    path: str | None = setting(None, given, "the path of your data")
    test_path: str | None = None
    # With 0, all rows are fitted and none is scored.
    test_share: float = setting(0.25, share)
    # True, False, `inputs` or `targets`. `auto` is all that no kept weights expect unscaled.
    standardize: Any = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        is_known = self.standardize in (True, False, "auto", "inputs", "targets")
        expected = "auto, true, false, inputs or targets"
        checks.require(is_known, "dataset.standardize", self.standardize, expected)


@dataclass(kw_only=True)
class ArraysSettings(OwnDataSettings):
    kind: str = "arrays"
    # With `labels`, each column of the targets is a label of its own, with two classes.
    task: str = setting("auto", one_of, ("auto", "classification", "regression", "labels"))
    # Rows of several dimensions become `images` with channels first, or stay as `given`.
    # `auto` leaves them as given for a module that takes them so.
    layout: str = setting("auto", one_of, ("auto", "images", "given"))
    # Targets are standardised by mean and `deviation`, or by median and a `robust` spread.
    # `auto` is robust under a heavy-tailed likelihood.
    target_scale: str = setting("auto", one_of, ("auto", "deviation", "robust"))


@dataclass(kw_only=True)
class CustomDataSettings(ArraysSettings):
    kind: str = "custom"
    # `package.module.function` or `file.py:function`. It gets the `options`, and whichever of
    # `path`, `test_path` and `data_dir` it has arguments for.
    factory: str | None = setting(None, given, "the function that returns your Datasets")
    options: dict[str, Any] = field(default_factory=dict)
    path: str | None = None


@dataclass(kw_only=True)
class ImagesSettings(OwnDataSettings):
    kind: str = "images"
    # A picture's shorter side is scaled to `resize`, and a square of `size` cut from its middle.
    # None is what a torchvision model expects, or else 64 for both.
    size: int | None = setting(None, positive)
    resize: int | None = setting(None, positive)
    interpolation: str = setting("auto", one_of, ("auto", "bilinear", "bicubic"))
    # Reduces 16-bit pictures to their upper 8 bits, which take a quarter of the memory.
    eight_bits: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        at_least("dataset.resize", self.resize, self.size or 1)


@dataclass(kw_only=True)
class TableSettings(ArraysSettings):
    kind: str = "table"
    # One column, or a list of several.
    target: Any = None
    # The column of row weights.
    weight: str | None = None
    # The column of text, for `model=transformers`. It is then the only input.
    text: str | None = None
    # These six take one name or a list of names.
    ignore: Any = field(default_factory=list)
    categories: Any = field(default_factory=list)
    numbers: Any = field(default_factory=list)
    exact_labels: Any = field(default_factory=list)
    missing: Any = field(default_factory=list)
    # Values that look like codes for a missing value and are not; or `all`.
    measured: Any = field(default_factory=list)
    split: str = setting("auto", one_of, ("auto", "random", "stratified", "group", "time", "gap"))
    # The column that says which rows belong together, and the one that says which are the latest.
    group: str | None = None
    time: str | None = None
    gap_column: str | None = None
    # How 01/02/24 is read, where its column does not show it. `ignore` leaves all dates out.
    dates: str = setting("auto", one_of, DATE_CHOICES)
    sheet: str | None = None
    test_sheet: str | None = None
    decimal: str = setting("auto", one_of, DECIMAL_MARKS)
    max_categories: int = setting(100, at_least, 2)
    header: Any = setting("auto", one_of, HEADER_CHOICES)
    encoding: str = "auto"
    # Leaves the lower rows of a merged cell empty, and takes subtotals for ordinary rows.
    verbatim: bool = False

    def __post_init__(self) -> None:
        self.header = str(self.header).lower()
        super().__post_init__()
        given("dataset.target", self.target not in (None, "", []), "the column to predict")
        own = self.targets
        checks.require(len(set(own)) == len(own), "dataset.target", own, "different columns")
        self.target = own if len(own) > 1 else own[0]
        for key in ("ignore", "categories", "numbers", "exact_labels", "missing", "measured"):
            value = getattr(self, key)
            names = value if isinstance(value, list | tuple) else [] if value is None else [value]
            are_plain = all(isinstance(name, str | int | float) for name in names)
            checks.require(are_plain, f"dataset.{key}", value, "a name or a list such as [a,b]")
            setattr(self, key, [str(name) for name in names])
        if not self.test_path:
            expected = "null unless dataset.test_path is given"
            checks.require(not self.test_sheet, "dataset.test_sheet", self.test_sheet, expected)
        if self.split == "gap":
            given(
                "dataset.gap_column",
                self.gap_column,
                "the column whose middle values are the test rows",
            )
            positive("dataset.test_share", self.test_share)
            expected = "null with dataset.split=gap"
            checks.require(not self.text, "dataset.text", self.text, expected)
            checks.require(not self.test_path, "dataset.test_path", self.test_path, expected)
        else:
            expected = "null unless dataset.split=gap"
            checks.require(not self.gap_column, "dataset.gap_column", self.gap_column, expected)
        if self.split == "stratified":  # as a random split is wherever there are classes
            self.split = "random"
        for key in ("group", "time"):
            name, fits = getattr(self, key), self.split in ("auto", "group", "time")
            expected = f"null with dataset.split={self.split}"
            checks.require(fits or name is None, f"dataset.{key}", name, expected)
            expected = "a column other than the target"
            checks.require(name not in own, f"dataset.{key}", name, expected)

    @property
    def targets(self) -> list[str]:
        return [*map(str, self.target if isinstance(self.target, list | tuple) else [self.target])]
