"""What the settings of methods share, and finding a method by its name."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from bdlrun.settings.checks import Checked, at_least, one_of, positive, setting, share
from bdlrun.settings.conf_folder import class_paths, named_class

# A key that may be left out. Once the settings are built, it holds a number.
if TYPE_CHECKING:
    Length = int
else:
    Length = int | None


def method_paths() -> dict[str, str]:
    return class_paths("method")


def method_class(kind: str) -> Any:
    """A subclass of `bdlrun.methods.base.Method`."""
    return named_class("method", kind)


@dataclass(kw_only=True)
class MethodSettings(Checked):
    prefix = "method."
    # The name of the method's YAML file.
    kind: str


@dataclass(kw_only=True)
class ArrivalSettings(MethodSettings):
    """For the methods that first climb to the posterior's bulk."""

    # Whether that takes `extra` passes, or must fit `within` the run's length, or there is `none`.
    # `auto` is `within` a length that was given, and else `extra`.
    arrival: str = setting("auto", one_of, ("auto", "extra", "within", "none"))

    def settle_length(self, **usual: int) -> None:
        """Those of the named keys that were left out take these values."""
        left_out = [key for key in usual if getattr(self, key) is None]
        if self.arrival == "auto":
            self.arrival = "extra" if len(left_out) == len(usual) else "within"
        for key in left_out:
            setattr(self, key, usual[key])


@dataclass(kw_only=True)
class AdamSettings:
    """Adam, with a cosine schedule from `lr` to `final_lr`."""

    lr: float = setting(1e-2, positive)
    final_lr: float = setting(1e-5, at_least, 0)
    beta1: float = setting(0.9, share)
    beta2: float = setting(0.999, share)


@dataclass(kw_only=True)
class MinibatchSettings(ArrivalSettings):
    """For the methods that follow gradients on minibatches."""

    # The most rows in a batch. None is all of them.
    batch_size: int | None = setting(64, positive)
    # Of a training that starts from an initialisation.
    optimizer: AdamSettings = field(default_factory=AdamSettings)
    # Members computed at once, and whether with torch.compile. None chooses by the device.
    group_size: int | None = setting(None, positive)
    compile: bool | None = None
