"""Writing the stored posterior: an evenly thinned part of the draws, and what they mean."""

import hashlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import safetensors.torch

from bdlrun.core.atomic_files import write_atomically
from bdlrun.data import Dataset
from bdlrun.errors import UsageError
from bdlrun.methods.base import Draws
from bdlrun.methods.kept_draws import Thinning
from bdlrun.models.transformers import Tokenizer
from bdlrun.posterior_file import describe_function, tensors_of
from bdlrun.preprocessing.preprocessor import Preprocessor
from bdlrun.problem import Problem
from bdlrun.runs.files import write_json
from bdlrun.runs.formats import FORMAT_VERSION
from bdlrun.selection.choices import Choices
from bdlrun.settings import ProblemSettings, TransformersSettings
from bdlrun.settings.schemas import group_from

# A shard is written once this much is waiting, so that no more than this is held in memory.
_SHARD_BYTES = 32_000_000


@dataclass
class StoreState(Thinning):
    """The thinning, and the shards that have been written. It is part of a checkpoint."""

    shards: list[dict[str, Any]] = field(default_factory=list)

    @property
    def draws(self) -> int:
        return sum(shard["draws"] for shard in self.shards)


class PosteriorWriter:
    """Thins a run's draws, and writes them as shards."""

    def __init__(self, run_folder: Path, state: StoreState) -> None:
        self._folder = run_folder / "posterior"
        self._state = state
        self._waiting: list[Draws] = []

    def add(self, draws: Draws) -> None:
        if kept := self._state.kept(draws):
            self._waiting.append(kept.to("cpu"))
        if sum(waiting.theta.nbytes for waiting in self._waiting) >= _SHARD_BYTES:
            self.flush()

    def flush(self) -> None:
        if not self._waiting:
            return
        tensors = tensors_of(self._waiting)
        content = safetensors.torch.save(tensors)
        sha256 = hashlib.sha256(content).hexdigest()
        # The name has the digest, so that a resumed run never overwrites what a checkpoint lists.
        name = f"draws-{len(self._state.shards):05d}-{sha256[:8]}.safetensors"
        write_atomically(self._folder / name, content)
        self._state.shards.append({"file": name, "draws": len(tensors["chain"]), "sha256": sha256})
        self._waiting = []


def describe_posterior(
    problem: Problem, dataset: Dataset, settings: ProblemSettings, choices: Choices
) -> dict[str, Any]:
    """Gives all that predicting needs besides the draws."""
    is_noise_chosen = settings.likelihood.noise_std == "auto"
    noise = {"noise_std": problem.likelihood.of_one_target.noise_std} if is_noise_chosen else {}
    hidden = {} if choices.hidden is None else {"hidden": choices.hidden}
    return {
        **dataset.preprocessor.to_dict(),
        **describe_function(problem.network, problem.likelihood),
        "task": dataset.task,
        "outputs": problem.likelihood.outputs,
        "model": asdict(settings.model) | hidden,
        "input_warps": choices.input_warps,
        "prior": asdict(settings.prior),
        "likelihood": choices.likelihood or asdict(settings.likelihood) | noise,
    }


def stored_preprocessor(description: Mapping[str, Any]) -> Preprocessor:
    """Gives the preprocessor of a `posterior.json`. It loads its tokenizer when that is needed."""
    preprocessor = Preprocessor.from_dict(description)
    if preprocessor.tokenizer_digest is None:
        return preprocessor
    settings = group_from("model", description["model"])
    return replace(preprocessor, tokenizer=_StoredTokenizer(settings, description["tokenizer"]))


@dataclass
class _StoredTokenizer:
    settings: TransformersSettings
    digest: str
    loaded: Tokenizer | None = None

    def __call__(self) -> Tokenizer:
        if self.loaded is None:
            tokenizer = Tokenizer(self.settings)
            if tokenizer.digest != self.digest:
                raise UsageError(
                    f"The tokenizer of {self.settings.name} is not the one that the run was made "
                    "with. Restore it, or make a new run."
                )
            self.loaded = tokenizer
        return self.loaded


def finish_posterior(
    run_folder: Path, state: StoreState, description: dict[str, Any], draws_made: int
) -> None:
    """Writes `posterior.json`, and removes the shards that it does not list."""
    folder = run_folder / "posterior"
    about_draws = {
        "format_version": FORMAT_VERSION,
        "draws_made": draws_made,
        "shards": state.shards,
    }
    write_json(folder / "posterior.json", description | about_draws)
    listed = {shard["file"] for shard in state.shards}
    for path in folder.glob("draws-*"):
        if path.name not in listed:  # written after the checkpoint that a run resumed from
            path.unlink()
