"""The settings of a whole run."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from bdlrun.settings import checks
from bdlrun.settings.dataset import DatasetSettings
from bdlrun.settings.ensembles import SaeSettings
from bdlrun.settings.method import MethodSettings
from bdlrun.settings.model import MlpSettings, ModelSettings
from bdlrun.settings.samplers import HmcSettings


def data_folder(data_dir: str | None = None) -> Path:
    return Path(data_dir or os.environ.get("BDLRUN_DATA") or "~/.cache/bdlrun").expanduser()


@dataclass(kw_only=True)
class PriorSettings:
    variance: float = 1.0

    def __post_init__(self) -> None:
        checks.positive("prior.variance", self.variance)


@dataclass(kw_only=True)
class LikelihoodSettings:
    noise_std: float | None = None

    def __post_init__(self) -> None:
        checks.positive("likelihood.noise_std", self.noise_std)


@dataclass(kw_only=True)
class EvaluationSettings:
    ece_bins: int = 15
    confident_share: float = 0.8
    confidence_level: float = 0.95
    interval: float = 0.9
    chain_lengths: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        checks.positive("evaluation.ece_bins", self.ece_bins)
        checks.proper_share("evaluation.confident_share", self.confident_share)
        checks.proper_share("evaluation.confidence_level", self.confidence_level)
        checks.proper_share("evaluation.interval", self.interval)
        lengths = self.chain_lengths
        lengths_fit = all(isinstance(length, int) and length > 0 for length in lengths)
        checks.require(
            lengths_fit, "evaluation.chain_lengths", lengths, "a list of lengths above 0"
        )


@dataclass(kw_only=True)
class PosteriorSettings:
    max_bytes: int = 500_000_000

    def __post_init__(self) -> None:
        checks.at_least("posterior.max_bytes", self.max_bytes, 0)


@dataclass(kw_only=True)
class ReportSettings:
    enabled: bool = True
    # The name or number of the input that regression bands are drawn along.
    along: str | None = None


@dataclass(kw_only=True)
class Config:
    dataset: DatasetSettings = field(default_factory=DatasetSettings)
    model: ModelSettings = field(default_factory=MlpSettings)
    method: MethodSettings = field(default_factory=SaeSettings)
    prior: PriorSettings = field(default_factory=PriorSettings)
    likelihood: LikelihoodSettings = field(default_factory=LikelihoodSettings)
    seed: int = 0

    reference: str = "auto"
    reference_hmc: HmcSettings = field(default_factory=HmcSettings)
    ood: str | None = None
    evaluation: EvaluationSettings = field(default_factory=EvaluationSettings)
    posterior: PosteriorSettings = field(default_factory=PosteriorSettings)
    report: ReportSettings = field(default_factory=ReportSettings)

    device: str = "auto"
    spread_gpus: bool = False
    threads: int | None = None
    checkpoint_seconds: float = 60.0
    data_dir: str | None = None
    output_dir: str = "outputs"
    run_dir: str | None = None
    restart: bool = False
    continue_from: str | None = None

    def __post_init__(self) -> None:
        checks.at_least("seed", self.seed, 0)
        checks.positive("threads", self.threads)
        checks.at_least("checkpoint_seconds", self.checkpoint_seconds, 0)
        is_device = re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", self.device) is not None
        checks.require(is_device, "device", self.device, "auto, cpu, cuda, cuda:N or mps")
