"""The HMC references that come with the package, for the suite and for two built-in problems.

`scripts/benchmark suite --remake` and `scripts/benchmark shipped` make them again.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bdlrun.data.dataset import Dataset
from bdlrun.data.references.reference import Reference

SUITE_FOLDER = Path(__file__).with_name("suite")
# Each file here is named after a dataset, and serves one problem on it.
BUILT_IN_FOLDER = Path(__file__).with_name("built_in")
# A regression's reference gets this many samples a row, as a run's predictions have.
_SAMPLES = 1000


def shipped_reference(problem: Mapping[str, Any], dataset: Dataset) -> Reference | None:
    """Returns the reference that was made for exactly the problem with this identity, if any."""
    if not (path := _path_for(problem)).exists():
        return None
    with np.load(path) as file:
        about = json.loads(str(file["about"]))
        if about["problem"] != problem:
            return None
        arrays = dict(file)
    if "cdfs" in arrays:
        from bdlrun.metrics.mixtures import quantiles

        # The tables are in the unit that the network sees, and the samples in the target's own.
        samples = quantiles(arrays["cdfs"], (np.arange(_SAMPLES) + 0.5) / _SAMPLES)
        arrays["values"] = dataset.preprocessor.target_scaling.undo(samples)
    is_of_suite = path.parent == SUITE_FOLDER
    return Reference.of_arrays(
        arrays,
        label="the suite's HMC" if is_of_suite else "our shipped HMC",
        identity=f"{'suite' if is_of_suite else 'shipped'}:{about['made_by']}",
        quality=about["quality"],
    )


def ship(reference: Reference, problem: Mapping[str, Any]) -> None:
    """Writes a reference into the package. Samples that follow from its tables are left out."""
    arrays = reference.arrays()
    if "cdfs" in arrays:
        del arrays["values"]
    made_by = reference.identity.partition(":")[2]
    about = json.dumps({"problem": problem, "made_by": made_by, "quality": reference.quality})
    np.savez_compressed(_path_for(problem), about=about, **arrays)  # type: ignore[arg-type]


def _path_for(problem: Mapping[str, Any]) -> Path:
    if problem["dataset.kind"] == "suite":
        return SUITE_FOLDER / f"{problem['dataset.name']}.npz"
    return BUILT_IN_FOLDER / f"{problem['dataset.kind']}.npz"
