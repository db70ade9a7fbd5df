"""The settings of a whole run."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bdlrun import checks
from bdlrun.checks import Checked, at_least, positive, proper_share, setting
from bdlrun.errors import UsageError
from bdlrun.settings.conf_folder import default_choice, named_class
from bdlrun.settings.dataset import DatasetSettings
from bdlrun.settings.model import MlpSettings, ModelSettings

# Metrics begin with these, as they do with the name of a shifted set or of a target.
TAKEN_NAMES = (
    "test",
    "val",
    "reference",
    "floor",
    "ood",
    "confident",
    "data",
    "model",
    "energy",
    "balanced",
)
# The dataset.path of a run that `bdlrun.fit` made.
IN_MEMORY = "memory"
KEYS_THAT_NAME_CODE = (
    "dataset.factory",
    "model.factory",
    "method.module",
    "prior.factory",
    "likelihood.function",
)


def code_named_by(settings: Mapping[str, Any]) -> dict[str, str]:
    """The user's code that these settings would import, by key."""
    values = dict(checks.flatten(settings))
    return {key: values[key] for key in KEYS_THAT_NAME_CODE if values.get(key)}


def objects_needed(settings: Mapping[str, Any]) -> list[str]:
    """The arguments of `bdlrun.run` or `fit` that a run with these settings was given."""
    values, names = dict(checks.flatten(settings)), {"model": "module"}
    needed = []
    for key in KEYS_THAT_NAME_CODE:
        group = key.partition(".")[0]
        if values.get(f"{group}.kind") == "custom" and not values.get(key):
            needed.append(names.get(group, group))
    if values.get("dataset.path") == IN_MEMORY:
        needed += ["inputs", "targets"]
    return needed


def data_folder(data_dir: str | None = None) -> Path:
    return Path(data_dir or os.environ.get("BDLRUN_DATA") or "~/.cache/bdlrun").expanduser()


def _default(group: str) -> Any:
    """The object that a command has if it does not choose a method, prior or likelihood."""
    return named_class(group, default_choice(group))()


@dataclass(kw_only=True)
class EvaluationSettings(Checked):
    prefix = "evaluation."
    ece_bins: int = setting(15, positive)
    confident_share: float = setting(0.8, proper_share)
    confidence_level: float = setting(0.95, proper_share)
    interval: float = setting(0.9, proper_share)
    chain_lengths: list[int] = field(default_factory=list)
    # Leave out all that is computed from the test labels, while settings are being chosen.
    hide_test_scores: bool = False
    # A quantity's distances are between the predictive `mixtures`, or between 1,000 `samples`.
    distances: str = setting("mixtures", checks.one_of, ("mixtures", "samples"))
    # The most draws whose distributions are kept as that mixture.
    mixture_size: int = setting(1024, positive)

    def __post_init__(self) -> None:
        super().__post_init__()
        lengths = self.chain_lengths
        are_valid = all(isinstance(length, int) and length > 0 for length in lengths)
        checks.require(are_valid, "evaluation.chain_lengths", lengths, "a list of lengths above 0")


@dataclass(kw_only=True)
class PosteriorSettings(Checked):
    prefix = "posterior."
    max_bytes: int = setting(500_000_000, at_least, 0)


@dataclass(kw_only=True)
class ReportSettings:
    enabled: bool = True
    # The name or number of the input that regression bands are drawn along.
    along: str | None = None


@dataclass(kw_only=True)
class CheckedReferenceSettings(Checked):
    prefix = "reference_checked."
    # The error to reach, in the unit of the distance. None is half of the run's distance, but under
    # `reference=checked` 0.005 in total variation, and 0.03 in W1.
    tolerance: float | None = setting(None, positive)
    # The most passes over the training rows, for all its runs together. None is as many as take
    # about five minutes on two cores.
    budget: int | None = setting(None, positive)
    # The runs from each kind of start. None is 1, but 2 under `reference=checked`: eight chains may
    # well all miss a small mode.
    runs: int | None = setting(None, positive)
    # The chains of a run. None is `reference_hmc.chains`.
    chains: int | None = setting(None, at_least, 2)


@dataclass(kw_only=True)
class ProblemSettings(Checked):
    """All that the posterior depends on."""

    dataset: DatasetSettings = field(default_factory=DatasetSettings)
    model: ModelSettings = field(default_factory=MlpSettings)
    # Objects of `bdlrun.priors` and `bdlrun.likelihoods`.
    prior: Any = field(default_factory=lambda: _default("prior"))
    likelihood: Any = field(default_factory=lambda: _default("likelihood"))
    # What `auto` in those two came to. The run fills it in.
    learned: dict[str, Any] = field(default_factory=dict)


@dataclass(kw_only=True)
class Config(ProblemSettings):
    # An object of `bdlrun.methods`, as `reference_hmc` is.
    method: Any = field(default_factory=lambda: _default("method"))
    seed: int = setting(0, at_least, 0)
    precision: str = setting("float32", checks.one_of, ("float32", "tf32", "bfloat16"))

    reference: str = "auto"
    reference_hmc: Any = field(default_factory=lambda: named_class("method", "hmc")())
    reference_checked: CheckedReferenceSettings = field(default_factory=CheckedReferenceSettings)
    # Of our own HMC reference. None is the method's.
    reference_temperature: float | None = setting(None, positive)
    ood: str | None = None
    # Further labelled test sets: a path for each name.
    shifts: dict[str, str] = field(default_factory=dict)
    evaluation: EvaluationSettings = field(default_factory=EvaluationSettings)
    posterior: PosteriorSettings = field(default_factory=PosteriorSettings)
    report: ReportSettings = field(default_factory=ReportSettings)

    device: str = setting("auto", checks.device_name)
    spread_gpus: bool = False
    threads: int | None = setting(None, positive)
    checkpoint_seconds: float = setting(60.0, at_least, 0)
    data_dir: str | None = None
    output_dir: str = "outputs"
    run_dir: str | None = None
    restart: bool = False
    continue_from: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        custom = named_class("method", "custom")
        if self.method.kind == "custom" and not isinstance(self.method, custom):
            self.method = custom.of(self.method)
        for name in self.shifts:
            is_free = re.fullmatch(r"[^\W_]\w*", name) and name.split("_")[0] not in TAKEN_NAMES
            expected = f"under a name of letters and digits, but not {', '.join(TAKEN_NAMES)}"
            checks.require(bool(is_free), f"shifts.{name}", self.shifts[name], expected)
        self.reference_hmc = self.reference_hmc.with_open_length()
        own = self.reference_hmc.temperature
        checks.require(own == 1, "reference_hmc.temperature", own, "set by reference_temperature")
        if self.precision != "float32" and self.method.needs_float32:
            raise UsageError(
                f"precision={self.precision} is for methods that only follow gradients, and "
                f"method={self.method.kind} may accept or reject by exact densities. Leave "
                "precision out, or use method=sghmc."
            )

    @property
    def reference_grows(self) -> bool:
        """Whether our own HMC would, or is one run of a given length."""
        return self.reference == "checked" or self.reference_hmc.iterations is None

    @property
    def reference_runs(self) -> int:
        return self.reference_checked.runs or (2 if self.reference == "checked" else 1)

    @property
    def temperature_of_reference(self) -> float:
        return self.reference_temperature or self.method.aimed_temperature
