"""The settings of a whole run."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bdlrun import checks
from bdlrun.checks import Checked, at_least, positive, proper_fraction, setting
from bdlrun.errors import UsageError
from bdlrun.settings.conf_folder import default_choice, named_class
from bdlrun.settings.dataset import DatasetSettings
from bdlrun.settings.model import MlpSettings, ModelSettings

# The names of metrics begin with these words. The name of a shifted set or of a target is put in
# the same place, so it must not be one of them.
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
# A run that `bdlrun.fit` made has this as its `dataset.path`.
IN_MEMORY = "memory"
# The values of these keys are imported, so a stored run alone must never supply them.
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
    values = dict(checks.flatten(settings))
    needed = []
    for key in KEYS_THAT_NAME_CODE:
        group = key.partition(".")[0]
        if values.get(f"{group}.kind") == "custom" and not values.get(key):
            needed.append("module" if group == "model" else group)
    if values.get("dataset.path") == IN_MEMORY:
        needed += ["inputs", "targets"]
    return needed


def data_folder(data_dir: str | None = None) -> Path:
    """The folder of the datasets, the references and the learned priors."""
    return Path(data_dir or os.environ.get("BDLRUN_DATA") or "~/.cache/bdlrun").expanduser()


def _default(group: str) -> Any:
    """The object that a command has if it does not choose a method, prior or likelihood."""
    return named_class(group, default_choice(group))()


@dataclass(kw_only=True)
class EvaluationSettings(Checked):
    """How a run is scored."""

    prefix = "evaluation."
    # The number of bins of the expected calibration error.
    ece_bins: int = setting(15, positive)
    # `confident_accuracy` is on this fraction of the rows, the most confident ones.
    confident_share: float = setting(0.8, proper_fraction)
    # The level of `accuracy_lower_bound`.
    confidence_level: float = setting(0.95, proper_fraction)
    # The probability of the central interval whose `coverage` is scored.
    interval: float = setting(0.9, proper_fraction)
    # For each of these lengths, the end of the chains is also scored alone.
    chain_lengths: list[int] = field(default_factory=list)
    # Leaves out all that is computed from the test labels, for while settings are being chosen.
    hide_test_scores: bool = False
    # A regression's distances are between the predictive mixtures of at most so many draws.
    mixture_size: int = setting(1024, positive)

    def __post_init__(self) -> None:
        super().__post_init__()
        lengths = self.chain_lengths
        are_valid = all(isinstance(length, int) and length > 0 for length in lengths)
        checks.require(are_valid, "evaluation.chain_lengths", lengths, "a list of lengths above 0")


@dataclass(kw_only=True)
class PosteriorSettings(Checked):
    """How a run's posterior is stored."""

    prefix = "posterior."
    # The stored draws are thinned to fit in so many bytes. All draws still count in the metrics.
    max_bytes: int = setting(500_000_000, at_least, 0)


@dataclass(kw_only=True)
class ReportSettings:
    """The keys of a run's `report.html`."""

    enabled: bool = True
    # The name or number of the input that regression bands are drawn along.
    along: str | None = None


@dataclass(kw_only=True)
class CheckedReferenceSettings(Checked):
    """How far our own HMC reference may grow."""

    prefix = "reference_checked."
    # The error to reach, in the unit of the distance. None is half of the run's distance, but under
    # `reference=checked` 0.005 in total variation, and 0.03 in W1.
    tolerance: float | None = setting(None, positive)
    # The most passes over the training rows, for all its runs together. None is as many as take
    # about five minutes on two cores. A reference that is mended has as many again.
    budget: int | None = setting(None, positive)
    # The runs from each kind of start. None is 1.
    runs: int | None = setting(None, positive)
    # The chains of a run. None is `reference_hmc.chains`.
    chains: int | None = setting(None, at_least, 2)


@dataclass(kw_only=True)
class ProblemSettings(Checked):
    """All that the posterior depends on."""

    dataset: DatasetSettings = field(default_factory=DatasetSettings)
    model: ModelSettings = field(default_factory=MlpSettings)
    # These two are objects of `bdlrun.priors` and `bdlrun.likelihoods`.
    prior: Any = field(default_factory=lambda: _default("prior"))
    likelihood: Any = field(default_factory=lambda: _default("likelihood"))
    # The run fills this in with what it learned for an `auto` in the prior or the likelihood.
    learned: dict[str, Any] = field(default_factory=dict)


@dataclass(kw_only=True)
class Config(ProblemSettings):
    """All the settings of a run. docs/configuration.md explains the keys to users."""

    # The method and `reference_hmc` are objects of `bdlrun.methods`.
    method: Any = field(default_factory=lambda: _default("method"))
    seed: int = setting(0, at_least, 0)
    precision: str = setting("auto", checks.one_of, ("auto", "float32", "tf32", "bfloat16"))

    reference: str = "auto"
    reference_hmc: Any = field(default_factory=lambda: named_class("method", "hmc")())
    reference_checked: CheckedReferenceSettings = field(default_factory=CheckedReferenceSettings)
    # The temperature of our own HMC reference. None is the one that the method aims at.
    reference_temperature: float | None = setting(None, positive)
    # Out-of-distribution inputs: the name of a built-in image dataset, or an .npz file.
    ood: str | None = None
    # Further labelled test sets: a path for each name.
    shifts: dict[str, str] = field(default_factory=dict)
    evaluation: EvaluationSettings = field(default_factory=EvaluationSettings)
    posterior: PosteriorSettings = field(default_factory=PosteriorSettings)
    report: ReportSettings = field(default_factory=ReportSettings)

    # The rest says where and how the run is made.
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
        # A stored run cannot hold the user's own method, so `Custom` stands in for the object.
        custom = named_class("method", "custom")
        if self.method.kind == "custom" and not isinstance(self.method, custom):
            self.method = custom.of(self.method)
        for name in self.shifts:
            is_free = re.fullmatch(r"[^\W_]\w*", name) and name.split("_")[0] not in TAKEN_NAMES
            expected = f"under a name of letters and digits, but not {', '.join(TAKEN_NAMES)}"
            checks.require(bool(is_free), f"shifts.{name}", self.shifts[name], expected)
        self.reference_hmc = self.reference_hmc.with_open_length()
        temperature = self.reference_hmc.temperature
        expected = "set by reference_temperature"
        checks.require(temperature == 1, "reference_hmc.temperature", temperature, expected)
        if self.precision not in ("auto", "float32") and self.method.needs_float32:
            raise UsageError(
                f"precision={self.precision} is for methods that only follow gradients, and "
                f"method={self.method.kind} may accept or reject by exact densities. Leave "
                "precision out, or use method=sghmc."
            )

    @property
    def temperature_of_reference(self) -> float:
        return self.reference_temperature or self.method.aimed_temperature
