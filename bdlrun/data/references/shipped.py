"""The suite's references, which come with the package. `scripts/benchmark suite` remakes them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bdlrun.data.references.reference import Reference

FOLDER = Path(__file__).with_name("suite")
# A regression's reference gets this many samples a row, as a run's predictions have.
_SAMPLES = 1000


def shipped_reference(name: str, problem: Mapping[str, Any]) -> Reference | None:
    """Returns the reference of this name, if it was made for the problem with this identity."""
    with np.load(FOLDER / f"{name}.npz") as file:
        arrays = dict(file)
    about = json.loads(str(arrays["about"]))
    if any(problem.get(key) != value for key, value in about["problem"].items()):
        return None
    if "cdfs" in arrays:
        from bdlrun.metrics.mixtures import quantiles

        arrays["values"] = quantiles(arrays["cdfs"], (np.arange(_SAMPLES) + 0.5) / _SAMPLES)
    identity, quality = f"suite:{about['made_by']}", about["quality"]
    return Reference.of_arrays(arrays, label="the suite's HMC", identity=identity, quality=quality)


def ship(reference: Reference, name: str, problem: Mapping[str, Any]) -> None:
    """Writes a reference into the package. Samples that follow from its tables are left out."""
    arrays = reference.arrays()
    if "cdfs" in arrays:
        del arrays["values"]
    made_by = reference.identity.partition(":")[2]
    about = json.dumps({"problem": problem, "made_by": made_by, "quality": reference.quality})
    np.savez_compressed(FOLDER / f"{name}.npz", about=about, **arrays)  # type: ignore[arg-type]
