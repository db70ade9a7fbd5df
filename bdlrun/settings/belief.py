"""The `prior` and `likelihood` config groups."""

from dataclasses import dataclass, field
from typing import Any

from bdlrun.settings import checks
from bdlrun.settings.checks import Checked, one_of, positive, setting


def _has_a_variance(key: str, df: float) -> None:
    checks.require(
        2 < df < 1e6, key, df, "above 2, where the variance is finite, and below a million"
    )


@dataclass(kw_only=True)
class PriorSettings(Checked):
    prefix = "prior."
    kind: str = "gaussian"
    # The true variance, in every family.
    variance: float = setting(1.0, positive)
    # `fan_in` divides the variance of a layer's weights by the number of inputs of each unit.
    scaling: str = setting("none", one_of, ("none", "fan_in"))
    # A variance for each named layer or parameter, which is not scaled.
    layers: dict[str, Any] = field(default_factory=dict)
    mean: str = setting("zero", one_of, ("zero", "weights"))

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, variance in checks.flatten(self.layers):
            checks.require(
                checks.is_number(variance), f"prior.layers.{name}", variance, "a variance"
            )
            positive(f"prior.layers.{name}", variance)


@dataclass(kw_only=True)
class StudentTPriorSettings(PriorSettings):
    kind: str = "student_t"
    df: float = setting(4.0, _has_a_variance)


@dataclass(kw_only=True)
class CustomPriorSettings(PriorSettings):
    kind: str = "custom"
    # `file.py:function`, which returns one weight's distribution. None for one given in Python.
    factory: str | None = None
    options: dict[str, Any] = field(default_factory=dict)


def _noise(key: str, value: Any) -> None:
    if value not in (None, "shared"):
        checks.require(checks.is_number(value), key, value, "a number, shared or null")
        positive(key, value)


@dataclass(kw_only=True)
class LikelihoodSettings(Checked):
    prefix = "likelihood."
    # `auto` is categorical for classes, Bernoulli for one logit, and Gaussian for quantities.
    kind: str = "auto"
    # The true deviation, for the targets as the network sees them. None lets the network predict
    # it for each row, and `shared` infers one value for all rows.
    noise_std: Any = setting(None, _noise)


@dataclass(kw_only=True)
class StudentTLikelihoodSettings(LikelihoodSettings):
    kind: str = "student_t"
    df: float = setting(4.0, _has_a_variance)


@dataclass(kw_only=True)
class CustomLikelihoodSettings(LikelihoodSettings):
    kind: str = "custom"
    # `file.py:function`, from the outputs to the target's distribution. None if given in Python.
    function: str | None = None
    # How many outputs the network has for each target.
    outputs: int = setting(1, positive)
    options: dict[str, Any] = field(default_factory=dict)
