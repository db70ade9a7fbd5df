"""Further rows with their targets, prepared as a run's own test rows were.

All that this needs is in the description of the stored posterior, so the training data is not read.
"""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bdlrun.core.rows import require_finite
from bdlrun.core.wording import counted, listed
from bdlrun.data import Dataset, Split
from bdlrun.data.new_rows import arrays, images, tables
from bdlrun.data.new_rows.batch import Batch, ReadOptions
from bdlrun.data.own.arrays import read_test_rows
from bdlrun.data.own.images import files_by_class
from bdlrun.data.own.table import limits, totals
from bdlrun.data.own.table.files import open_like
from bdlrun.data.own.table.fitting import texts_of
from bdlrun.data.own.table.values import is_missing, value_reader
from bdlrun.data.own.targets import one_per_row
from bdlrun.data.reading import existing_file
from bdlrun.errors import UsageError
from bdlrun.likelihoods import Likelihood
from bdlrun.preprocessing.columns import CategoryInput, Kind
from bdlrun.preprocessing.preprocessor import Preprocessor
from bdlrun.settings.dataset import OWN_KINDS

log = logging.getLogger(__name__)


def with_shifts(
    dataset: Dataset, paths: Mapping[str, str], preprocessor: Preprocessor, likelihood: Likelihood
) -> Dataset:
    for name in paths.keys() & {*dataset.target_names, *dataset.test_groups}:
        raise UsageError(f"shifts.{name} has the name of a target or a group of rows. Rename it.")
    found = {name: labelled_rows(path, preprocessor, likelihood) for name, path in paths.items()}
    return replace(dataset, shifts=found) if found else dataset


def labelled_rows(
    source: str | Path,
    preprocessor: Preprocessor,
    likelihood: Likelihood,
    options: ReadOptions | None = None,
) -> Split:
    path = Path(source).expanduser()
    if preprocessor.input_parts and not preprocessor.tokenizer:
        raise UsageError(f"This run takes several inputs, which {path} cannot hold. Leave it out.")
    if path.is_dir():
        rows = _from_folders(path, preprocessor)
    elif existing_file(path).suffix.lower() == ".npz":
        rows = _from_arrays(path, preprocessor)
    elif preprocessor.encoding:
        rows = _from_table(path, preprocessor, options or ReadOptions())
    else:
        forms = (
            ", or a folder with a subfolder of pictures for each class"
            if preprocessor.are_images
            else ""
        )
        raise UsageError(
            f"This run was not fitted to a table. Give {path} as an .npz with x and y{forms}."
        )
    if not preprocessor.class_names and not likelihood.is_unbounded:
        allowed = likelihood.allows(torch.tensor(rows.targets)).numpy()
        for target in np.asarray(rows.targets)[~allowed]:
            raise UsageError(
                f"The run's likelihood cannot give the target {target:g} of {path}. Correct it."
            )
    return rows


def _joined(batches: Iterable[Batch]) -> np.ndarray:
    return np.concatenate([batch.inputs for batch in batches])


def _from_folders(folder: Path, preprocessor: Preprocessor) -> Split:
    if not (preprocessor.are_images and preprocessor.class_names):
        raise UsageError(
            f"{folder} is a folder, and this run does not classify pictures. Name a file."
        )
    listing = files_by_class(folder)
    labels = _class_indices(
        [n for n, own in listing.items() for _ in own], preprocessor.class_names, folder
    )
    files = [file for own in listing.values() for file in own]
    return Split(_joined(images.image_batches(files, folder, preprocessor)), labels)


def _from_arrays(path: Path, preprocessor: Preprocessor) -> Split:
    part, classes, count = (
        read_test_rows(path),
        preprocessor.class_names,
        len(preprocessor.target_names),
    )
    inputs, targets = (
        _joined(arrays.memory_batches(part.inputs, part.inputs_name, preprocessor)),
        part.targets,
    )
    if not count:
        targets = one_per_row(targets, part.targets_name)
    if targets.shape != (shape := (len(inputs), count) if count else (len(inputs),)):
        raise UsageError(
            f"{part.targets_name} has shape {list(targets.shape)}. Give {list(shape)}."
        )
    if not classes:
        if targets.dtype.kind not in "biuf":
            raise UsageError(f"{part.targets_name} holds text. Save the targets as numbers.")
        require_finite(targets, part.targets_name)
        return Split(inputs, targets.astype(float))
    if targets.dtype.kind != "U" and preprocessor.dataset_kind not in OWN_KINDS:
        classes = tuple(map(str, range(len(classes))))  # a built-in set numbers its classes
    if not count:
        return Split(inputs, _class_indices(targets.tolist(), classes, path))
    pairs = zip(targets.T.tolist(), preprocessor.target_classes or [classes] * count, strict=True)
    return Split(inputs, np.stack([_class_indices(*pair, path) for pair in pairs], 1))


def _from_table(path: Path, preprocessor: Preprocessor, options: ReadOptions) -> Split:
    encoding = preprocessor.columns
    assert encoding is not None
    kinds: Sequence[Kind] = encoding.targets
    classes = encoding.target_classes or [preprocessor.class_names]
    names = [kind.name for kind in (*kinds, *encoding.inputs)]
    layouts = encoding.layouts[:1]  # the one with the targets
    limits.check_file_size(path, limits.MOST_BYTES)
    table = open_like(
        path, layouts[0] if layouts else names, bool(layouts), tables.file_options(options)
    )
    table = table.in_order(layouts)
    columns = limits.whole_columns(table)
    totals.refuse_labelled_totals(columns)
    read, _ = value_reader(
        table, lambda: [columns], [*kinds, *encoding.inputs], encoding.missing, options.decimal
    )
    values = read(columns)
    totals.refuse_sums(values, columns)
    known = ~np.any([is_missing(values[kind.name]) for kind in kinds], 0)
    if not known.any():
        raise UsageError(f"No row of {path} has a target. Use bdlrun predict for such rows.")
    values = {name: column[known] for name, column in values.items()}
    if preprocessor.tokenizer:
        texts = texts_of(table, columns, encoding.inputs[0].name)[known]
        features, filled = preprocessor.tokenizer()(texts), dict[str, np.ndarray]()
    else:
        features, filled = encoding.encode(values)
    if not known.all():
        log.warning(
            "Skipped %s of %s without a target.", counted(int((~known).sum()), "row"), path.name
        )
    if stand_ins := [name for name, rows in filled.items() if rows.any()]:
        log.warning(
            "%s has missing or unseen values in %s, which were filled in.",
            path.name,
            listed(stand_ins),
        )
    targets = [
        _column(kind, values[kind.name], own, path)
        for kind, own in zip(kinds, classes, strict=True)
    ]
    return Split(features, np.stack(targets, 1) if len(targets) > 1 else targets[0])


def _column(kind: Kind, values: np.ndarray, classes: Sequence[str], path: Path) -> np.ndarray:
    if not classes:
        return values
    if isinstance(kind, CategoryInput):
        return _class_indices(list(map(kind.fold, values)), list(map(kind.fold, classes)), path)
    return _class_indices(values.tolist(), classes, path)


def _class_indices(labels: Sequence[Any], classes: Sequence[str], source: Path) -> np.ndarray:
    names = [
        str(int(each) if isinstance(each, float) and each.is_integer() else each) for each in labels
    ]
    places = {name: place for place, name in enumerate(classes)}
    if tuple(classes) in (("0", "1"), ("False", "True")):
        places |= {"0": 0, "False": 0, "1": 1, "True": 1}
    if unseen := sorted(set(names) - set(places)):
        raise UsageError(
            f"{source} has classes that the run lacks: {listed(unseen)}. The run's are "
            f"{listed(classes, 20)}. Correct them, or remove their rows."
        )
    return np.array([places[name] for name in names], np.int64)
