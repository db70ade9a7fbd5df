"""Settings of the methods that train networks."""

import math
from dataclasses import dataclass, field
from typing import Any

from bdlrun.errors import UsageError
from bdlrun.settings import checks
from bdlrun.settings.method import MethodSettings


@dataclass(kw_only=True)
class AdamSettings:
    """Adam, with a cosine schedule from `lr` to `final_lr`."""

    lr: float = 1e-2
    final_lr: float = 1e-5
    beta1: float = 0.9
    beta2: float = 0.999

    def check(self, key: str) -> None:
        checks.positive(f"{key}.lr", self.lr)
        checks.at_least(f"{key}.final_lr", self.final_lr, 0)
        checks.share(f"{key}.beta1", self.beta1)
        checks.share(f"{key}.beta2", self.beta2)


@dataclass(kw_only=True)
class MapSettings(MethodSettings):
    kind: str = "map"
    epochs: int = 100
    batch_size: int | None = 64
    holdout: float = 0.1
    optimizer: AdamSettings = field(default_factory=AdamSettings)
    group_size: int | None = None
    compile: bool | None = None

    def __post_init__(self) -> None:
        checks.positive("method.epochs", self.epochs)
        checks.positive("method.batch_size", self.batch_size)
        checks.share("method.holdout", self.holdout)
        checks.positive("method.group_size", self.group_size)
        self.optimizer.check("method.optimizer")


@dataclass(kw_only=True)
class DeepEnsembleSettings(MapSettings):
    kind: str = "deep_ensemble"
    budget: int = 1000

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.budget < self.epochs:
            raise UsageError(
                f"method.budget={self.budget} is too small for one member of {self.epochs} "
                "epochs. Raise method.budget or lower method.epochs."
            )


@dataclass(kw_only=True)
class AeSettings(DeepEnsembleSettings):
    kind: str = "ae"
    perturb_targets: bool = False


@dataclass(kw_only=True)
class SaeSettings(AeSettings):
    kind: str = "sae"
    chains: int | None = None
    short_epochs: int = 2
    short_optimizer: AdamSettings = field(default_factory=lambda: AdamSettings(final_lr=1e-4))
    step_std: Any = "auto"  # or a number

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.positive("method.chains", self.chains)
        checks.positive("method.short_epochs", self.short_epochs)
        if self.step_std != "auto":
            is_number = checks.is_number(self.step_std)
            checks.require(is_number, "method.step_std", self.step_std, "auto or a number")
            checks.positive("method.step_std", self.step_std)
        self.short_optimizer.check("method.short_optimizer")
        if self.chains is None:
            # This gives the paper's 1, 2, 3 and 10 chains at its four budgets.
            self.chains = round(math.sqrt(self.budget / self.epochs))
        if self.budget < self.chains * self.epochs:
            raise UsageError(
                f"method.budget={self.budget} is too small to start {self.chains} chains with "
                f"{self.epochs} epochs each. Raise method.budget to {self.chains * self.epochs}, "
                "or lower method.chains or method.epochs."
            )

    @property
    def members_per_chain(self) -> int:
        return 1 + (self.budget // (self.chains or 1) - self.epochs) // self.short_epochs
