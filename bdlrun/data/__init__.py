"""Datasets, their downloads and their published references. Nothing here imports torch."""

from bdlrun.data.catalogue import DATASET_KINDS, load_dataset
from bdlrun.data.dataset import Dataset, SourceFile, Split
from bdlrun.data.downloads import MissingDataError
from bdlrun.data.ood import load_ood_inputs
from bdlrun.data.own.arrays import dataset_from_arrays
from bdlrun.data.references.reference import Reference

__all__ = [
    "DATASET_KINDS",
    "Dataset",
    "MissingDataError",
    "Reference",
    "SourceFile",
    "Split",
    "dataset_from_arrays",
    "load_dataset",
    "load_ood_inputs",
]
