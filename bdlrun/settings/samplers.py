"""Settings of the Markov chain methods."""

from dataclasses import dataclass, field
from typing import Any

from bdlrun.errors import UsageError
from bdlrun.settings import checks
from bdlrun.settings.ensembles import AdamSettings
from bdlrun.settings.method import MethodSettings


def _check_length(key: str, length: int, skip_key: str, skipped: int | None, thin: int = 1) -> None:
    checks.positive(key, length)
    checks.at_least(skip_key, skipped, 0)
    if length - (skipped or 0) < thin:
        thinning = f" and method.thin={thin}" if thin > 1 else ""
        raise UsageError(
            f"{key}={length} leaves no draw after {skip_key}={skipped}{thinning}. "
            f"Raise {key} or lower {skip_key}{' or method.thin' * (thin > 1)}."
        )


@dataclass(kw_only=True)
class GibbsSettings(MethodSettings):
    kind: str = "gibbs"
    sweeps: int = 4000
    burn_in: int | None = None
    thin: int = 1
    chains: int = 2
    batch_size: int | None = None
    stratify: bool = True
    scale_likelihood: bool = False
    blocking: str = "finer_nodes"
    block_size: int = 10
    # A number, a list with one per layer or per block, or the path of an acceptance table.
    proposal_variance: Any = None
    adapt: bool = True
    adapt_per: str = "layer"
    target_acceptance: float = 0.3
    start: str = "prior"
    map_epochs: int = 20
    keep_rejected: bool = False
    engine: str = "auto"

    def __post_init__(self) -> None:
        checks.positive("method.thin", self.thin)
        if self.burn_in is None:
            self.burn_in = max(self.sweeps, 0) // 4
        _check_length("method.sweeps", self.sweeps, "method.burn_in", self.burn_in, self.thin)
        checks.positive("method.chains", self.chains)
        checks.positive("method.batch_size", self.batch_size)
        checks.one_of("method.blocking", self.blocking, ("finer_nodes", "nodes", "layers", "all"))
        checks.positive("method.block_size", self.block_size)
        checks.one_of("method.adapt_per", self.adapt_per, ("layer", "block"))
        checks.proper_share("method.target_acceptance", self.target_acceptance)
        checks.one_of("method.start", self.start, ("prior", "init", "map"))
        checks.positive("method.map_epochs", self.map_epochs)
        checks.one_of("method.engine", self.engine, ("auto", "compiled", "torch"))
        self._check_proposal_variance()

    def _check_proposal_variance(self) -> None:
        key, given = "method.proposal_variance", self.proposal_variance
        if given is None or isinstance(given, str):
            return
        for variance in given if isinstance(given, list | tuple) else [given]:
            checks.require(checks.is_number(variance), key, given, "a number or a list of numbers")
            checks.positive(key, variance)


@dataclass(kw_only=True)
class HmcSettings(MethodSettings):
    kind: str = "hmc"
    iterations: int = 500
    warmup: int | None = None
    chains: int = 4
    leapfrog_steps: int = 60
    jitter: float = 0.5
    step_size: float = 1e-3
    target_acceptance: float = 0.75
    adapt_mass: bool = True

    def __post_init__(self) -> None:
        if self.warmup is None:
            self.warmup = max(self.iterations, 0) // 4
        # The same class holds `reference_hmc`, so the messages name the keys without a group.
        _check_length("iterations", self.iterations, "warmup", self.warmup)
        checks.positive("chains", self.chains)
        checks.positive("leapfrog_steps", self.leapfrog_steps)
        checks.share("jitter", self.jitter)
        checks.positive("step_size", self.step_size)
        checks.proper_share("target_acceptance", self.target_acceptance)


@dataclass(kw_only=True)
class SghmcSettings(MethodSettings):
    kind: str = "sghmc"
    budget: int = 1000
    chains: int = 2
    map_epochs: int = 10
    burn_in: int = 10
    cycle_epochs: int = 5
    batch_size: int | None = 64
    lr: float = 1e-3
    friction: float = 0.05
    damping: float = 10.0
    temperature: float = 1.0
    optimizer: AdamSettings = field(default_factory=AdamSettings)
    group_size: int | None = None
    compile: bool | None = None

    def __post_init__(self) -> None:
        checks.positive("method.chains", self.chains)
        checks.at_least("method.map_epochs", self.map_epochs, 0)
        checks.positive("method.burn_in", self.burn_in)
        checks.at_least("method.cycle_epochs", self.cycle_epochs, 0)
        checks.positive("method.batch_size", self.batch_size)
        checks.positive("method.lr", self.lr)
        checks.proper_share("method.friction", self.friction)
        checks.positive("method.damping", self.damping)
        checks.at_least("method.temperature", self.temperature, 0)
        checks.positive("method.group_size", self.group_size)
        self.optimizer.check("method.optimizer")
        needed = self.chains * (self.map_epochs + self.burn_in + 1)
        if self.budget < needed:
            raise UsageError(
                f"method.budget={self.budget} is too small for a draw from each of {self.chains} "
                f"chains. Raise it to {needed}, or lower method.chains, method.map_epochs or "
                "method.burn_in."
            )
