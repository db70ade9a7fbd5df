import json
import shutil
from pathlib import Path

import numpy as np
import pytest

FIXTURES = Path(__file__).parents[1] / "fixtures" / "release-0.1.0"
# The fixtures may be from a machine with other vector instructions, which rounds otherwise.
ROUNDING = {"rel": 2e-3, "abs": 2e-4}


def assert_as_released(result, expected):
    predictions = result.predictions()
    means = predictions.get("probs", predictions.get("mean"))
    assert means == pytest.approx(np.array(expected["means"]), **ROUNDING)
    # Statistics of ranks jump when rounding swaps two draws.
    names = [n for n in expected["metrics"] if not ("rhat" in n or "ess_" in n or n == "seconds")]
    for name in without_the_references_floor(names):
        # Two chains have one halving, but its samples now have other noise.
        tolerance = {"rel": 0.05} if name in ("floor_w1", "floor_w2") else ROUNDING
        assert result.metrics[name] == pytest.approx(expected["metrics"][name], **tolerance), name


def without_the_references_floor(names):
    """It was corrected, from one halving of four chains to the mean over all three."""
    return [name for name in names if not name.startswith("reference_floor_")]


@pytest.fixture
def released(bdlrun, tmp_path):
    """Puts what the release stored into the current folder. Gives what it computed, by run."""
    shutil.copytree(FIXTURES, tmp_path, dirs_exist_ok=True)
    expected = json.loads((FIXTURES / "expected.json").read_text())
    for run in expected["runs"].values():
        run["folder"] = Path("outputs", run["folder"])
    return expected["runs"] | {"pool": {"folder": Path("outputs/pool")}}
