"""Writing the stored posterior: an evenly thinned part of the draws, and what they mean."""

import hashlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from bdlrun.core.atomic_files import write_atomically
from bdlrun.data import Dataset
from bdlrun.likelihoods.custom import likelihood_probe
from bdlrun.methods.base import Draws
from bdlrun.methods.kept_draws import Thinning
from bdlrun.problem import Problem
from bdlrun.runs.files import write_json
from bdlrun.runs.formats import FORMAT_VERSION
from bdlrun.settings import ProblemSettings

_SHARD_BYTES = 32_000_000


@dataclass
class StoreState(Thinning):
    shards: list[dict[str, Any]] = field(default_factory=list)

    @property
    def draws(self) -> int:
        return sum(shard["draws"] for shard in self.shards)


class PosteriorWriter:
    def __init__(self, run_folder: Path, state: StoreState) -> None:
        self._folder, self._state = run_folder / "posterior", state
        self._waiting: list[Draws] = []

    def add(self, draws: Draws) -> None:
        if kept := self._state.kept(draws):
            self._waiting.append(kept.to("cpu"))
        if sum(waiting.theta.nbytes for waiting in self._waiting) >= _SHARD_BYTES:
            self.flush()

    def flush(self) -> None:
        if not self._waiting:
            return
        tensors = {
            "theta": torch.cat([draws.theta for draws in self._waiting]),
            "chain": torch.tensor([chain for draws in self._waiting for chain in draws.chains]),
            "index": torch.tensor([index for draws in self._waiting for index in draws.indices]),
        }
        if centres := [draws.centres for draws in self._waiting if draws.centres is not None]:
            tensors["centre"] = torch.cat(centres)
        for name in self._waiting[0].statistics:
            if all(name in draws.statistics for draws in self._waiting):
                parts = [draws.statistics[name].cpu() for draws in self._waiting]
                tensors[f"statistic {name}"] = torch.cat(parts)
        content = safetensors.torch.save(tensors)
        sha256 = hashlib.sha256(content).hexdigest()
        # Named by content, so that a resumed run never overwrites a file that a checkpoint lists.
        name = f"draws-{len(self._state.shards):05d}-{sha256[:8]}.safetensors"
        write_atomically(self._folder / name, content)
        self._state.shards.append({"file": name, "draws": len(tensors["chain"]), "sha256": sha256})
        self._waiting = []


def describe_posterior(
    problem: Problem, dataset: Dataset, settings: ProblemSettings
) -> dict[str, Any]:
    """All that predicting needs besides the draws."""
    scalings = {"input_scaling": dataset.input_scaling, "target_scaling": dataset.target_scaling}
    is_open = settings.likelihood.noise_std == "auto"
    noise = {"noise_std": problem.likelihood.of_one_target.noise_std} if is_open else {}
    return {
        "dataset": settings.dataset.kind,
        "task": dataset.task,
        "class_names": list(dataset.class_names),
        "input_shape": list(dataset.input_shape),
        "as_given": dataset.as_given,
        "framing": dataset.framing,
        "outputs": problem.likelihood.outputs,
        "input_dtype": dataset.train.inputs.dtype.name,
        "input_range": [float(dataset.train.inputs.min()), float(dataset.train.inputs.max())],
        "vocabulary_size": dataset.vocabulary_size,
        "input_parts": dataset.input_parts,
        "tokenizer": dataset.tokenizer_digest,
        "feature_names": list(dataset.feature_names),
        "target_name": dataset.target_name,
        "target_names": list(dataset.target_names),
        "target_classes": [list(each) for each in dataset.target_classes],
        "likelihood_probe": likelihood_probe(problem.likelihood.unweighted),
        "table": asdict(dataset.encoding) if dataset.encoding else None,
        "model": asdict(settings.model),
        "prior": asdict(settings.prior),
        "likelihood": asdict(settings.likelihood) | noise,
        "parameters": [{"name": s.name, "shape": list(s.shape)} for s in problem.network.slots],
    } | {name: {"mean": s.mean.tolist(), "std": s.std.tolist()} for name, s in scalings.items()}


def finish_posterior(
    run_folder: Path, state: StoreState, description: dict[str, Any], draws_made: int
) -> None:
    folder = run_folder / "posterior"
    own = {"format_version": FORMAT_VERSION, "draws_made": draws_made, "shards": state.shards}
    write_json(folder / "posterior.json", description | own)
    listed = {shard["file"] for shard in state.shards}
    for path in folder.glob("draws-*"):
        if path.name not in listed:  # written after the checkpoint that a run resumed from
            path.unlink()
