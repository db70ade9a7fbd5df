"""What the settings of all methods have in common, and those of a user's own."""

from dataclasses import dataclass, field
from typing import Any

from bdlrun.settings import checks


@dataclass(kw_only=True)
class MethodSettings:
    kind: str


@dataclass(kw_only=True)
class CustomMethodSettings(MethodSettings):
    kind: str = "custom"
    # `package.module` or `file.py`, with the functions `init` and `step`.
    module: str | None = None
    steps: int = 1000
    burn_in: int = 0
    chains: int = 1
    is_mcmc: bool = True
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        expected = "the file or module that defines your init and step"
        checks.require(bool(self.module), "method.module", "null", expected)
        checks.at_least("method.burn_in", self.burn_in, 0)
        checks.at_least("method.steps", self.steps, self.burn_in + 1)
        checks.positive("method.chains", self.chains)
