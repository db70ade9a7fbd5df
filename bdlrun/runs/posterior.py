"""Opening a stored posterior. It needs neither the training data nor the run's device."""

import hashlib
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from bdlrun.bayes.likelihoods import Categorical, Gaussian, Likelihood
from bdlrun.bayes.network import FlatNetwork
from bdlrun.data.dataset import Scaling
from bdlrun.devices import exact_arithmetic, resolve_device
from bdlrun.errors import UsageError
from bdlrun.evaluation.predictions import Predictions
from bdlrun.evaluation.predictive import RunningPredictive
from bdlrun.methods.base import Draws
from bdlrun.models import build_model
from bdlrun.randomness import derive
from bdlrun.runs.files import read_versioned
from bdlrun.settings.schemas import group_from

_OUTPUTS_AT_ONCE = 2_000_000


class Posterior:
    def __init__(self, run_folder: str | Path, device: str = "cpu") -> None:
        self._folder = Path(run_folder, "posterior")
        if not (self._folder / "posterior.json").exists():
            raise UsageError(
                f"{run_folder} holds no stored posterior. Name a finished run's folder."
            )
        self.description = about = read_versioned(self._folder / "posterior.json")
        self.device = resolve_device(device)
        self.class_names = tuple(about["class_names"])
        self.input_shape = tuple(about["input_shape"])
        self.input_scaling, self.target_scaling = (
            Scaling(np.array(about[name]["mean"]), np.array(about[name]["std"]))
            for name in ("input_scaling", "target_scaling")
        )
        self.likelihood: Likelihood = (
            Gaussian(about["likelihood"]["noise_std"])
            if about["task"] == "regression"
            else Categorical(len(self.class_names))
        )

    def __len__(self) -> int:
        return sum(shard["draws"] for shard in self.description["shards"])

    @cached_property
    def network(self) -> FlatNetwork:
        vocabulary = self.description["vocabulary_size"]
        settings = group_from("model", self.description["model"])
        module = build_model(settings, self.input_shape, self.likelihood.outputs, vocabulary)
        dtype = torch.float32 if vocabulary is None else torch.int64
        network = FlatNetwork(
            module, torch.zeros(2, *self.input_shape, dtype=dtype, device=self.device)
        )
        if [list(s.shape) for s in network.slots] != [
            p["shape"] for p in self.description["parameters"]
        ]:
            raise UsageError(
                f"The model built for {self._folder} has other parameters than the stored draws. "
                "Restore the model as it was when the run was made."
            )
        return network

    def draws(self) -> Iterator[Draws]:
        """The stored draws, a file's worth at a time, on the CPU."""
        for shard in self.description["shards"]:
            path = self._folder / Path(shard["file"]).name
            content = path.read_bytes() if path.exists() else b""
            if hashlib.sha256(content).hexdigest() != shard["sha256"]:
                raise UsageError(f"{path} is missing or damaged. Restore it from a backup.")
            tensors = safetensors.torch.load(content)
            yield Draws(tensors["theta"], tensors["chain"].tolist(), tensors["index"].tolist())

    @exact_arithmetic()
    def predict(self, inputs: np.ndarray) -> Predictions:
        """For raw rows like the dataset's own. Regression is in the units of `target_scaling`."""
        if not len(self):
            raise UsageError(
                f"{self._folder} holds no draws. Run again with a higher posterior.max_bytes."
            )
        if inputs.shape[1:] != self.input_shape:
            raise UsageError(
                f"The rows have shape {list(inputs.shape[1:])}, but the posterior was fitted to "
                f"{list(self.input_shape)}. Reshape them."
            )
        is_text = self.description["vocabulary_size"] is not None
        rows = torch.from_numpy(
            inputs.astype(np.int64) if is_text else self.input_scaling.apply(inputs)
        )
        rows, likelihood, seen = rows.to(self.device), self.likelihood, 0
        predictive = RunningPredictive.empty(likelihood, len(rows), False, 1, len(self), [0])
        at_once = max(1, _OUTPUTS_AT_ONCE // (len(rows) * likelihood.outputs))
        for draws in self.draws():
            # Chain by chain, or thinning could fall in step with the chains and skip some.
            for theta in draws.theta[np.argsort(draws.chains, kind="stable")].split(at_once):
                outputs = self.network.outputs(theta.to(self.device), rows)
                numbers = list(range(seen, seen + len(theta)))
                predictive.add(likelihood, outputs, None, [0] * len(theta), numbers)
                seen += len(theta)
        return predictive.predictions(derive(0, "predict"))
