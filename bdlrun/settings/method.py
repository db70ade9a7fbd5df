"""What the settings of methods share, and finding a method by its name."""

from dataclasses import dataclass, field
from functools import cache
from pkgutil import resolve_name
from typing import Any

import yaml

from bdlrun.errors import UsageError
from bdlrun.settings.checks import Checked, at_least, positive, setting, share
from bdlrun.settings.conf_folder import CONF, choices


@cache
def method_paths() -> dict[str, str]:
    """The class that each of conf/method/*.yaml names. Nothing else registers a method."""
    contents = {kind: (CONF / "method" / f"{kind}.yaml").read_bytes() for kind in choices("method")}
    return {
        kind: yaml.safe_load(content)["defaults"][0]["/schema/method@_here_"]
        for kind, content in contents.items()
    }


@cache
def method_class(kind: str) -> Any:
    """A subclass of `bdlrun.methods.base.Method`."""
    if kind not in method_paths():
        raise UsageError(f"There is no method {kind!r}. Choose from {', '.join(method_paths())}.")
    return resolve_name(method_paths()[kind])


@dataclass(kw_only=True)
class MethodSettings(Checked):
    prefix = "method."
    # The name of the method's YAML file.
    kind: str


@dataclass(kw_only=True)
class AdamSettings:
    """Adam, with a cosine schedule from `lr` to `final_lr`."""

    lr: float = setting(1e-2, positive)
    final_lr: float = setting(1e-5, at_least, 0)
    beta1: float = setting(0.9, share)
    beta2: float = setting(0.999, share)


@dataclass(kw_only=True)
class MinibatchSettings(MethodSettings):
    """For the methods that follow gradients on minibatches."""

    # The most rows in a batch. None is all of them.
    batch_size: int | None = setting(64, positive)
    # Of a training that starts from an initialisation.
    optimizer: AdamSettings = field(default_factory=AdamSettings)
    # Members computed at once, and whether with torch.compile. None chooses by the device.
    group_size: int | None = setting(None, positive)
    compile: bool | None = None
