"""Predicting from a stored posterior. It needs neither the training data nor the run's device."""

import logging
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from bdlrun import checks
from bdlrun.core.atomic_files import writing_to
from bdlrun.core.devices import exact_arithmetic, precise, resolve_device
from bdlrun.core.network.derived_state import state_dict_with_state
from bdlrun.core.network.drawn import DrawnNetworks
from bdlrun.core.network.flat import FlatNetwork
from bdlrun.core.network.named_inputs import like_parts
from bdlrun.core.network.streamed_inputs import Inputs
from bdlrun.core.network.weights import assign, inferred
from bdlrun.core.rows import as_array
from bdlrun.core.user_code import blamed_on
from bdlrun.core.wording import NOT_VALID, has_arrived, is_valid_sampler
from bdlrun.data import load_dataset
from bdlrun.data.new_rows.batch import ReadOptions
from bdlrun.data.new_rows.labelled import labelled_rows
from bdlrun.data.new_rows.sources import value_batches
from bdlrun.errors import NonFiniteError, UsageError
from bdlrun.likelihoods import Likelihood
from bdlrun.methods.base import Draws
from bdlrun.metrics.predictions import Predictions
from bdlrun.metrics.predictive import RunningPredictive, predict
from bdlrun.metrics.scorer import Scorer
from bdlrun.posterior import Posterior, Units
from bdlrun.preprocessing.scaling import Scaling
from bdlrun.runs.assessment import rng_for_test_rows
from bdlrun.runs.files import read_json
from bdlrun.runs.finished import FinishedRun
from bdlrun.runs.rebuilding import another_network, rebuilt, stored_scorer
from bdlrun.runs.store import stored_preprocessor
from bdlrun.runs.stored_draws import StoredDraws
from bdlrun.settings import EvaluationSettings, data_folder
from bdlrun.settings.dataset import DECIMAL_MARKS

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)

_OUTPUTS_AT_ONCE = 2_000_000
_ROWS_TO_CHECK = 200
_PARTS = ("networks", "units", "chains", "origin", "diagnostics", "warnings", "notes")
# Up to this size the draws stay in memory between batches. Larger ones are read again for each.
_CACHED_BYTES = 512_000_000


class RunPosterior(StoredDraws, Posterior):
    """A run's stored draws, with its network and its preparation of inputs.

    It is a `Posterior`, which takes rows as the run's data had them. The methods below also read
    files and data frames.
    """

    def __init__(
        self,
        run_folder: str | Path,
        device: str | torch.device = "cpu",
        *,
        trust_code: bool = False,
        module: nn.Module | None = None,
        weights: str | Path | None = None,
        likelihood: Any = None,
    ) -> None:
        """The arguments are those of `bdlrun.load`."""
        nn.Module.__init__(self)
        StoredDraws.__init__(self, run_folder)
        about = self.description
        if weights is not None:
            expected = "left out, since this run's model has no file of weights"
            checks.require("weights" in about["model"], "weights", weights, expected)
            about["model"]["weights"] = str(weights)
        self.device = resolve_device(device)
        # In a dict, or it would count as a part of this module.
        self._given = {"module": module, "likelihood": likelihood}
        self._trust_code = trust_code
        self.preprocessor = stored_preprocessor(about)
        self.input_parts = self.preprocessor.input_parts
        self.class_names = tuple(about["class_names"])
        self.input_shape = tuple(about["input_shape"])
        self.input_scaling, self.target_scaling = (
            Scaling(np.array(about[name]["mean"]), np.array(about[name]["std"]))
            for name in ("input_scaling", "target_scaling")
        )
        if module is not None or trust_code:
            _ = self.network  # so that another network is refused at once

    @cached_property
    def scorer(self) -> Scorer:
        run = self._folder.parent
        return stored_scorer(run, self.description, self._given["likelihood"], self._trust_code)

    @property
    def likelihood(self) -> Likelihood:  # type: ignore[override]
        return self.scorer.likelihood

    def __getattr__(self, name: str) -> Any:
        """A `Posterior`'s parts are made when one is first used, since they need the network."""
        if name in _PARTS and "networks" not in self._modules:
            self.make_module()
            return getattr(self, name)
        return super().__getattr__(name)

    @exact_arithmetic()
    def make_module(self) -> None:
        self._require_draws()
        network, draws = self.network, self.in_one_tensor()
        run, are_tokens = FinishedRun.load(self._folder.parent), self.preprocessor.vocabulary_size
        values = {
            "input_mean": self.input_scaling.mean,
            "input_std": np.zeros(0) if are_tokens else self.input_scaling.std,
            "target_mean": self.target_scaling.mean,
            "target_std": self.target_scaling.std,
        }
        self._modules["networks"] = DrawnNetworks(network, draws.theta, draws.centres)
        units = Units(
            self.input_shape,
            **{name: precise(torch.tensor(each).to(self.device)) for name, each in values.items()},
        )
        self._modules["units"], self.chains, self.origin = units, draws.chains, None
        self.diagnostics, self.warnings, self.notes = (
            run.metrics,
            run.remarks("warning"),
            run.remarks("note"),
        )
        self.eval()

    def save(self, path: str | Path) -> None:
        """Copy the run, less its checkpoints, to a new folder that `bdlrun.load` opens.

        Args:
            path: The new folder.
        """
        if (target := Path(path).expanduser()).exists():
            raise UsageError(f"{target} exists. A run's posterior is saved as a new folder.")
        with writing_to(target):
            shutil.copytree(
                self._folder.parent, target, ignore=shutil.ignore_patterns("checkpoint*")
            )

    @property
    def caveats(self) -> list[str]:
        """What anyone who uses these predictions should know."""
        metrics_path, made = self._folder.parent / "metrics.json", self.description["draws_made"]
        metrics = read_json(metrics_path) if metrics_path.exists() else {}
        caveats = []
        if not (is_valid_sampler(self.description) and is_valid_sampler(metrics)):
            caveats.append(
                f"These draws are from method.keep_rejected=true, which is {NOT_VALID}: "
                "they do not follow the posterior."
            )
        if not has_arrived(metrics):
            caveats.append(
                "The run did not arrive at the posterior within its budget, so these draws are "
                "not from it. Run it again with a larger budget."
            )
        if len(self) < made:
            caveats.append(
                f"The run stored {len(self):,} of its {made:,} draws, so these predictions differ "
                "from its own. A higher posterior.max_bytes stores more."
            )
        return caveats

    @cached_property
    @exact_arithmetic()
    def network(self) -> FlatNetwork:
        about, (module, rows) = self.description, self._rebuilt()
        network = FlatNetwork(module, rows.to(self.device), noises=self.likelihood.shared_noises)
        if about["model"]["kind"] == "custom" and not about.get("probe"):
            self._check_without_a_probe(network)
        return network

    def _rebuilt(self) -> tuple[nn.Module, Tensor]:
        run, outputs = self._folder.parent, self.likelihood.model_outputs
        return rebuilt(run, self.description, outputs, self._given["module"], self._trust_code)

    def _check_without_a_probe(self, network: FlatNetwork) -> None:
        """Format 1 stored none. But the run's predictions serve, if its data is at hand."""
        run, dataset = self._folder.parent, None
        with suppress(UsageError):
            result = FinishedRun.load(run)
            if len(self) == self.description["draws_made"]:
                dataset = load_dataset(result.config.dataset, data_folder(result.config.data_dir))
        if dataset is None or dataset.fingerprint != result.record["identity"]["data"]:
            log.warning(
                "%s stored no probe of its network, and its test predictions cannot be made again. "
                "Only the names and shapes of the parameters were checked, so make sure that the "
                "code and the frozen weights are as they were.",
                run,
            )
            return
        rows = network.features(
            dataset.test.inputs[:_ROWS_TO_CHECK], dataset.preprocessor.scale_inputs
        )
        outputs = (network.outputs(each.theta.to(self.device), rows) for each in self._by_chain())
        found = self.scorer.arrays(predict(self.scorer, outputs, len(rows), len(self)))
        for name, stored in result.predictions().items():
            if name in ("probs", "mean", "std") and not np.allclose(
                found[name], stored[: len(rows)], 1e-3, 1e-4 * np.abs(stored).max()
            ):
                raise another_network(run, "it does not give the run's own test predictions")
        log.info("%s stored no probe, so its network was checked by its test predictions.", run)

    @exact_arithmetic()
    def predict(self, inputs: Any) -> Predictions:
        """The predictive distribution of each row.

        Args:
            inputs: Raw rows like the dataset's own, as an array or a tensor, as a tuple or a dict
                of those, or as a list of texts.

        Returns:
            `probs` for classes, or `mean` and `samples` for values, and the two parts of the
                uncertainty. Values are standardised until you call its `in_target_units()`.
        """
        if self.input_parts and not (self.preprocessor.tokenizer and _are_texts(inputs)):
            named = like_parts(inputs, self.input_parts, self.networks.theta)
            with torch.no_grad():
                count = len(next(iter(named.values())))
                return predict(self.scorer, self.networks.in_groups(named), count, len(self))
        rows = self.network_rows([inputs] if isinstance(inputs, str) else inputs)
        return predict(self.scorer, self._outputs(rows), len(rows), len(self))

    @exact_arithmetic()
    def score(self, path: str | Path, **options: Any) -> dict[str, float]:
        """Every metric of the test rows, for other labelled rows.

        Args:
            path: A table, an `.npz` with `x` and `y`, or a folder with a subfolder for each class.
            **options: How to read a table: `sheet`, `decimal`, `header` and `encoding`.

        Returns:
            The metrics by name.
        """
        run, scorer = FinishedRun.load(self._folder.parent), self.scorer
        split = labelled_rows(path, self.preprocessor, self.likelihood, ReadOptions(**options))
        rows, raw = self.network_rows(split.inputs), np.asarray(split.targets)
        seen = (
            raw if self.class_names else (raw - self.target_scaling.mean) / self.target_scaling.std
        )
        # Numbered afresh along each chain, so that any thinning leaves no gaps.
        lengths, counts = Counter(c for draws in self.draws() for c in draws.chains), Counter[int]()
        with TemporaryDirectory() as folder:
            predictive = RunningPredictive.empty(
                scorer,
                len(rows),
                True,
                max(lengths) + 1,
                max(lengths.values()),
                [0],
                Path(folder, "kept"),
            )
            for draws, outputs in self.draws_and_outputs(rows):
                indices = []
                for chain in draws.chains:
                    indices.append(counts[chain])
                    counts[chain] += 1
                predictive.add(scorer, outputs, torch.from_numpy(seen), draws.chains, indices)
            found = predictive.predictions(
                scorer, rng_for_test_rows(run.seeds[0]), folder=Path(folder)
            )
            return scorer.against_targets(found, raw, run.config.evaluation) | scorer.uncertainties(
                found
            )

    @exact_arithmetic()
    def state_dict_of(self, theta: Tensor) -> dict[str, Tensor]:
        """One draw, for the `load_state_dict` of your own module.

        Args:
            theta: A row of the `theta` that `draws()` gives.

        Returns:
            The draw's weights, those that are frozen, and the state that follows from them, such
                as the vectors of spectral norm.
        """
        module, rows = self._rebuilt()
        parameters = list(inferred(module).values())
        assign(parameters, theta[: self.network.size - self.likelihood.shared_noises])
        return state_dict_with_state(module, rows[:1])

    def predict_frame(
        self, inputs: Any, interval: float | None = None, **options: Any
    ) -> "pd.DataFrame":
        """What `bdlrun predict` writes.

        Args:
            inputs: A data frame, an array, a tensor, or the path of a file or folder.
            interval: The probability between `lower` and `upper`. None is the run's.
            **options: Those of `bdlrun predict`: `keep`, `sheet`, `decimal`, `header`, `encoding`,
                `name` and `data_dir`.

        Returns:
            A row for each input, with the index of a data frame. Its `attrs["units"]` names the
                unit of each column.
        """
        import pandas as pd

        batches = self.predict_batches(inputs, interval, ReadOptions(**options))
        frame = pd.concat(map(pd.DataFrame, batches), ignore_index=True)
        frame.attrs["units"] = {
            name: self.scorer.unit_of(name) for name in frame if self.scorer.unit_of(name)
        }
        if isinstance(inputs, pd.DataFrame | pd.Series) and len(inputs) == len(frame):
            return frame.drop(columns="row", errors="ignore").set_axis(inputs.index)
        return frame

    def predict_batches(
        self, inputs: Any, interval: float | None, options: ReadOptions
    ) -> Iterator[dict[str, Any]]:
        """The columns of `predict_frame`, a bounded number of rows at a time."""
        if interval is None:
            interval = self.description.get("interval", EvaluationSettings.interval)
        checks.proper_share("interval", interval)
        checks.one_of("decimal", options.decimal, DECIMAL_MARKS)
        self._require_draws()
        _ = self.network  # so that an untrusted model is refused before a long read
        for caveat in self.caveats:
            log.warning("%s", caveat)
        columns = None
        for batch in value_batches(inputs, self.preprocessor, options):
            with exact_arithmetic():
                rows = self.network_rows(batch.inputs)
                columns = self.scorer.columns(rows, self._outputs, len(self), interval)
            yield columns | {
                f"input_{k}" if k in columns else k: v for k, v in batch.labels.items()
            }
        if columns is None:
            raise UsageError("The input is empty. Give at least one row.")
        if "lower" in columns:
            log.info("lower and upper bound the central %g%% interval.", 100 * interval)

    def _require_draws(self) -> None:
        if not len(self):
            raise UsageError(
                f"{self._folder} holds no draws. Run again with a higher posterior.max_bytes."
            )

    def network_rows(self, inputs: Any) -> Any:
        self._require_draws()
        if self.preprocessor.tokenizer and _are_texts(inputs):
            inputs = self.preprocessor.tokenizer()(list(inputs))
        names = self.description.get("feature_names")
        if names and list(map(str, getattr(inputs, "columns", names))) != names:
            raise UsageError("predict takes columns in order. Use predict_frame to match by name.")
        rows = as_array(inputs, "the input")
        if rows.shape[1:] != self.input_shape or not len(rows):
            raise UsageError(
                f"The input has shape {list(rows.shape)}, but the posterior was fitted to rows of "
                f"shape {list(self.input_shape)}. Give one or more such rows."
            )
        rows = self.preprocessor.checked(rows, "The input")
        are_tokens = self.preprocessor.vocabulary_size is not None
        with np.errstate(over="ignore"), self._blaming_the_model():  # overflow shows in the outputs
            return self.network.features(rows, np.array if are_tokens else self.input_scaling.apply)

    def _blaming_the_model(self) -> AbstractContextManager[None]:
        """A module that reads its inputs' own values may refuse some, such as an unknown index."""
        if self.description["model"].get("unscaled_columns"):
            return blamed_on("Running the model on these inputs")
        return nullcontext()

    def _outputs(self, rows: Inputs) -> Iterator[Tensor]:
        return (outputs for _, outputs in self.draws_and_outputs(rows))

    def draws_and_outputs(self, rows: Inputs) -> Iterator[tuple[Draws, Tensor]]:
        """`[draws, rows, outputs]`, some draws at a time."""
        at_once = max(1, _OUTPUTS_AT_ONCE // (len(rows) * self.likelihood.outputs))
        is_small = 4 * len(self) * self.network.size <= _CACHED_BYTES
        for shard in self._cached_draws if is_small else self._by_chain():
            for draws in (each.to(self.device) for each in shard.split(at_once)):
                with self._blaming_the_model():
                    outputs = self.network.outputs(draws.theta, rows, draws.centres)
                if not outputs.isfinite().all():
                    raise NonFiniteError(
                        "The network overflows on an input, so its prediction would mean nothing. "
                        "Look for values far outside the range of the training rows."
                    )
                yield draws, outputs

    def _by_chain(self) -> Iterator[Draws]:
        # Chain by chain, or thinning could fall in step with the chains and skip some.
        return (
            draws.take(np.argsort(draws.chains, kind="stable").tolist()) for draws in self.draws()
        )

    @cached_property
    def _cached_draws(self) -> list[Draws]:
        return list(self._by_chain())


def _are_texts(inputs: Any) -> bool:
    return not isinstance(inputs, Mapping) and all(isinstance(each, str) for each in inputs)
