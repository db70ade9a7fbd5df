"""The published HMC predictions (Izmailov et al. 2021; Wilson et al. 2022)."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from bdlrun.data import imdb
from bdlrun.data.dataset import Dataset
from bdlrun.data.downloads import RemoteFile
from bdlrun.data.provenance import identify, provenance_notes
from bdlrun.data.reading import DOWNLOAD_AGAIN
from bdlrun.data.references.prediction_checks import checked_predictions
from bdlrun.data.references.reference import UNKNOWN_ERROR, Reference
from bdlrun.errors import UsageError
from bdlrun.settings import MlpSettings, ModelSettings, ProblemSettings

_REPOSITORY = (
    "https://raw.githubusercontent.com/izmailovpavel/neurips_bdl_starter_kit/"
    "af4286911f3072a8c337ac52c44b0546bfe5876d/"
)
# This lets 0.0333 stand for 1/30.
_VARIANCE_TOLERANCE = 2e-3
# The accuracy is exact when the rows line up. This leaves room for a file with rounded values.
_ACCURACY_TOLERANCE = 0.002
# Every published reference has this prior, with a variance of its own.
_PUBLISHED_PRIOR = {"kind": "gaussian", "scaling": "none", "layers": {}, "mean": "zero"}


@dataclass(frozen=True, kw_only=True)
class PublishedReference:
    """A file of predictions, and the one problem that it is the answer to."""

    file: RemoteFile
    model: ModelSettings
    # Each of these has several values if the publication leaves open which was used.
    prior_variances: tuple[float, ...]
    train_rows: tuple[int, ...]
    # This is set where the file covers only the first test rows.
    covered_rows: int | None = None
    # This gives, for each row of the file, the test row that it is about.
    row_order: Callable[[], np.ndarray] | None = None
    # This is set where the true labels are public.
    accuracy: float | None = None
    # Regression files hold a column of samples for each test row.
    is_regression: bool = False
    notes: tuple[str, ...] = ()

    def mismatches(self, config: ProblemSettings) -> list[str]:
        """Returns a phrase for each way in which the configured problem is not this reference's."""
        found = self._model_mismatches(config.model)
        variance, dataset = config.prior.variance, config.dataset
        variances = self.prior_variances
        if variance == "auto":
            found.append("prior.variance=auto instead of a fixed one")
        elif not any(math.isclose(variance, v, rel_tol=_VARIANCE_TOLERANCE) for v in variances):
            expected = " or ".join(f"{v:.4g}" for v in variances)
            found.append(f"prior.variance={variance:g} instead of {expected}")
        if self.is_regression and config.likelihood.noise_std is not None:
            found.append(f"likelihood.noise_std={config.likelihood.noise_std} instead of null")
        prior = asdict(config.prior)
        found += [
            f"prior.{key}={prior[key]} instead of {value}"
            for key, value in _PUBLISHED_PRIOR.items()
            if prior[key] != value
        ]
        likelihood = "gaussian" if self.is_regression else "categorical"
        if config.likelihood.kind not in ("auto", likelihood):
            found.append(f"likelihood={config.likelihood.kind} instead of {likelihood}")
        if dataset.train_size not in (None, *self.train_rows):
            found.append(f"dataset.train_size={dataset.train_size} instead of all rows")
        if dataset.validation:
            found.append(f"dataset.validation={dataset.validation:g} instead of 0")
        if dataset.augment != "none":
            found.append(f"dataset.augment={dataset.augment} instead of none")
        if dataset.labels != "given":
            found.append(f"dataset.labels={dataset.labels} instead of given")
        return found

    def load(self, dataset: Dataset, data_dir: Path) -> Reference:
        path = self.file.path(data_dir)
        values = self._read(path, dataset)
        source = identify(self.file.name, path)
        notes = (*self.notes, *provenance_notes([source]), UNKNOWN_ERROR)
        if len(values) < len(dataset.test):
            notes += (f"The reference covers the first {len(values):,} test rows only.",)
        return Reference(
            label="published HMC",
            identity=f"published:{source.sha256}",
            values=values,
            quality=self._check_alignment(values, dataset, path),
            notes=notes,
        )

    def in_dataset_order(self, values: np.ndarray) -> np.ndarray:
        return values if self.row_order is None else values[np.argsort(self.row_order())]

    def _model_mismatches(self, model: ModelSettings) -> list[str]:
        if model.kind != self.model.kind:
            return [f"model={model.kind} instead of {self.model.kind}"]
        return [
            f"model.{option}={getattr(model, option)} instead of {expected}"
            for option, expected in vars(self.model).items()
            if not np.array_equal(getattr(model, option, expected), expected)
        ]

    def _read(self, path: Path, dataset: Dataset) -> np.ndarray:
        from bdlrun.data.own.table.values import as_matrix, open_matrix  # It imports pandas.

        rows = self.covered_rows or len(dataset.test)
        try:
            values = as_matrix(*open_matrix(path, [rows]))
            values = values.T if self.is_regression else values
            values = checked_predictions(values, dataset, [rows], path)
        except UsageError as error:
            raise UsageError(
                f"The published reference is unusable: {error}\n{DOWNLOAD_AGAIN}"
            ) from error
        known_rows = rows if self.row_order is None else len(self.row_order())
        if rows != known_rows or rows > len(dataset.test):
            raise self._misaligned(path, f"the dataset has {len(dataset.test)} test rows")
        return self.in_dataset_order(values)

    def _check_alignment(
        self, values: np.ndarray, dataset: Dataset, path: Path
    ) -> dict[str, float]:
        if self.accuracy is None or dataset.test.targets is None:
            return {}
        found = top_class_accuracy(values, dataset.test.targets)
        if found < self.accuracy - _ACCURACY_TOLERANCE:
            raise self._misaligned(path, f"its accuracy is {found:.4f}, not {self.accuracy:.4f}")
        return {"reference_accuracy": found}

    def _misaligned(self, path: Path, evidence: str) -> UsageError:
        return UsageError(
            f"The rows of {path} do not line up with the test set: {evidence}. Delete it and the "
            "dataset's files to have the originals downloaded, or set reference=none."
        )


def top_class_accuracy(probabilities: np.ndarray, labels: np.ndarray) -> float:
    return float(np.mean(probabilities.argmax(axis=1) == labels[: len(probabilities)]))


def cifar_order() -> np.ndarray:
    """The CIFAR-10 file lists the test images by the MD5 digest of `test0`, `test1` and so on."""

    def key_digest(row: int) -> bytes:
        return hashlib.md5(f"test{row}".encode(), usedforsecurity=False).digest()

    return np.array(sorted(range(10_000), key=key_digest))


def imdb_order() -> np.ndarray:
    return imdb.shuffles()[1]


def _file(name: str, address: str) -> RemoteFile:
    return RemoteFile(f"hmc/{name}", (_REPOSITORY + address,))


PUBLISHED = {
    "cifar10": PublishedReference(
        file=_file("cifar10_probs.csv", "data/cifar10/probs.csv"),
        model=ModelSettings(kind="resnet20"),
        prior_variances=(0.2,),
        train_rows=(50_000,),
        row_order=cifar_order,
        accuracy=0.9144,
    ),
    "imdb": PublishedReference(
        file=_file("imdb_probs.csv", "data/imdb/probs.csv"),
        model=ModelSettings(kind="cnn_lstm"),
        prior_variances=(1.0, 1 / 40),
        train_rows=(imdb.TRAIN_ROWS, imdb.FILE_ROWS),
        row_order=imdb_order,
        accuracy=0.8756,
        notes=("The IMDB reference's prior variance is not stated: it is either 1 or 1/40.",),
    ),
    "dermamnist": PublishedReference(
        file=_file("medmnist_probs.csv", "eval-phase/eval_data/medmnist_probs.csv"),
        model=ModelSettings(kind="lenet"),
        prior_variances=(0.01,),
        train_rows=(7007,),
        covered_rows=2000,
        accuracy=0.77,
    ),
    "cifar10_c": PublishedReference(
        file=_file("cifar_probs.csv", "eval-phase/eval_data/cifar_probs.csv"),
        model=ModelSettings(kind="alexnet"),
        prior_variances=(0.05,),
        train_rows=(50_000,),
    ),
    "uci_gap": PublishedReference(
        file=_file("uci_samples.csv", "eval-phase/eval_data/uci_samples.csv"),
        model=MlpSettings(hidden=[50], activation="relu"),
        prior_variances=(1 / 30,),
        train_rows=(512,),
        is_regression=True,
    ),
}


def published_reference(config: ProblemSettings) -> PublishedReference | None:
    """Returns the entry for the configured dataset, even if the rest of the problem differs."""
    return PUBLISHED.get(config.dataset.kind)
