"""A dataset: rows as they are stored, and how to standardise them."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from bdlrun.core.rows import Rows
from bdlrun.core.streams import Stream, for_digest

if TYPE_CHECKING:
    from bdlrun.core.network.named_inputs import Parts
    from bdlrun.data.pictures import Framing
    from bdlrun.preprocessing.columns import TableEncoding

Task = Literal["classification", "regression"]


@dataclass(frozen=True)
class Split:
    """Rows of one part of a dataset.

    Inputs are vectors `[rows, features]`, images `[rows, channels, height, width]` (bytes where
    the source has bytes) or token ids `[rows, length]`. Targets are int64 class indices, or
    float64 values in their own units, and None where the true ones are not known. Several
    targets are `[rows, targets]`.
    """

    inputs: np.ndarray | Stream
    targets: np.ndarray | None
    # Where the rows stand in the user's own file or array, for messages.
    places: np.ndarray | None = None
    # Rows of one group are never parted, and the latest times are the first to be set aside.
    groups: np.ndarray | None = None
    times: np.ndarray | None = None
    # Each row's factor in the log-likelihood. No score is weighted.
    weights: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def are_related(self) -> bool:
        """Whether a choice of single rows at random would leak."""
        return self.groups is not None or self.times is not None

    def take(self, rows: np.ndarray | slice) -> "Split":
        others = self.targets, self.places, self.groups, self.times, self.weights
        return Split(self.inputs[rows], *(None if each is None else each[rows] for each in others))


@dataclass(frozen=True)
class Scaling:
    """The map x -> (x - mean) / std. Both broadcast against one row."""

    mean: np.ndarray = field(default_factory=lambda: np.zeros(()))
    std: np.ndarray = field(default_factory=lambda: np.ones(()))

    def apply(self, values: np.ndarray) -> np.ndarray:
        # A large offset is removed in float64, before rounding could erase the differences.
        working = np.float32 if values.dtype == np.uint8 else np.float64
        scaled = np.subtract(values, self.mean, dtype=working)
        scaled /= np.asarray(self.std, working)
        return scaled.astype(np.float32, copy=False)

    def of_column(self, index: int) -> "Scaling":
        return Scaling(*(np.asarray(v[index] if v.ndim else v) for v in (self.mean, self.std)))

    def undo(self, values: np.ndarray) -> np.ndarray:
        return values * self.std + self.mean


@dataclass(frozen=True)
class SourceFile:
    """A file that was read. `upstream` is None where there is no checksum to compare with."""

    name: str
    sha256: str
    upstream: bool | None


@dataclass(frozen=True, kw_only=True)
class Dataset:
    name: str
    task: Task
    train: Split
    test: Split
    validation: Split | None = None
    # Further labelled test sets. They are no part of the problem, or of its fingerprint.
    shifts: dict[str, Split] = field(default_factory=dict)
    class_names: tuple[str, ...] = ()
    # One for each column of vector inputs, after any encoding. Empty where they have no names.
    feature_names: tuple[str, ...] = ()
    target_name: str | None = None
    # Set where there are several targets: quantities, or labels that are 0 or 1.
    target_names: tuple[str, ...] = ()
    # For each of several labels: what the user calls its 0 and its 1.
    target_classes: tuple[tuple[str, ...], ...] = ()
    # For a gap split: the feature's index, and the lowest and highest test value in raw units.
    gap: tuple[int, float, float] | None = None
    # For a table: how its columns became the features.
    encoding: "TableEncoding | None" = None
    # For a table: the part of each row in use, by its number from 0 below the header.
    row_parts: dict[int, str] = field(default_factory=dict)
    # Whether rows of several dimensions are as the user gave them, and so are not known as images.
    as_given: bool = False
    # For a folder of pictures: how each was scaled and cut.
    framing: "Framing | None" = None
    input_scaling: Scaling = field(default_factory=Scaling)
    target_scaling: Scaling = field(default_factory=Scaling)
    # Whether a heavy-tailed likelihood is to replace that scaling by a robust one.
    may_rescale_targets: bool = False
    # Set where the inputs are token ids, which are never scaled.
    vocabulary_size: int | None = None
    # Set where each row's inputs are several, packed into one vector. They are never scaled.
    input_parts: "Parts" = ()
    # Of the tokenizer that made those from text.
    tokenizer_digest: str | None = None
    # Without test rows, `test` holds a few training rows, on which the chains are compared.
    has_test_rows: bool = True
    # Named stretches of the test rows that are also scored on their own.
    test_groups: dict[str, slice] = field(default_factory=dict)
    files: tuple[SourceFile, ...] = ()
    # For arrays in memory, which have no file's checksum: a digest of them before any split.
    source_digest: str | None = None
    # Sentences that belong under any table made from this data.
    notes: tuple[str, ...] = ()

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.train.inputs.shape[1:]

    @property
    def target_count(self) -> int:
        return len(self.target_names) or 1

    def of_target(self, index: int) -> "Dataset":
        """As if only this one of several targets had been named."""
        splits: dict[str, Any] = {
            name: replace(split, targets=split.targets[:, index])
            for name in ("train", "test", "validation")
            if (split := getattr(self, name)) is not None and split.targets is not None
        }
        return replace(
            self,
            **splits,
            class_names=self.target_classes[index] if self.target_classes else self.class_names,
            target_scaling=self.target_scaling.of_column(index),
            target_name=self.target_names[index],
            target_names=(),
            target_classes=(),
        )

    def training_rows(self) -> Rows:
        train, targets = self.train, self.network_targets(self.train)
        assert targets is not None
        are_bytes = train.inputs.dtype == np.uint8
        return Rows(
            train.inputs,
            targets,
            self.network_inputs,
            (self.input_scaling.mean, self.input_scaling.std) if are_bytes else None,
            train.groups,
            train.times,
            train.weights,
            self.input_parts,
        )

    @property
    def are_inputs_scalable(self) -> bool:
        return self.vocabulary_size is None and not self.input_parts

    @property
    def are_images(self) -> bool:
        return len(self.input_shape) == 3 and not self.as_given

    def network_inputs(self, inputs: np.ndarray) -> np.ndarray:
        if self.vocabulary_size is not None:
            return inputs.astype(np.int64)
        return self.input_scaling.apply(inputs)

    def network_targets(self, split: Split) -> np.ndarray | None:
        """Class indices, or standardised values in float64."""
        if split.targets is None:
            return None
        if self.class_names:
            return split.targets.astype(np.int64)
        return (split.targets.astype(float) - self.target_scaling.mean) / self.target_scaling.std

    @cached_property
    def fingerprint(self) -> str:
        """A digest of all the values that a result can depend on."""
        digest = hashlib.sha256(repr((self.task, self.class_names)).encode())
        if self.feature_names:
            # A stored posterior finds its inputs by these.
            digest.update(repr((self.feature_names, self.target_name, self.encoding)).encode())
        if self.target_names:
            digest.update(repr(self.target_names).encode())
        if self.input_parts:
            digest.update(repr(self.input_parts).encode())
        arrays: list[np.ndarray | Stream | None] = []
        for split in (self.train, self.test, self.validation):
            arrays += [split.inputs, split.targets] if split is not None else []
        arrays += [self.train.groups, self.train.times, self.train.weights]
        for scaling in (self.input_scaling, self.target_scaling):
            # Rounded, because the last bits of a float64 sum differ between machines.
            arrays += [np.asarray(scaling.mean, np.float32), np.asarray(scaling.std, np.float32)]
        for array in arrays:
            if array is not None:
                digest.update(repr((array.dtype.str, array.shape)).encode())
                digest.update(np.ascontiguousarray(for_digest(array)).data)
        return digest.hexdigest()


@dataclass(frozen=True)
class RawDataset:
    """A dataset as read, before the steps that all datasets share."""

    dataset: Dataset
    # Whether the scalings are still to be fitted, on whichever training rows remain.
    standardize: bool | str = False
    # Makes the inputs, where that takes fitting to whichever training rows remain.
    encode: Callable[[Dataset], Dataset] | None = None
