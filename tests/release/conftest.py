import json
import shutil
from pathlib import Path

import pytest

FIXTURES = Path(__file__).parents[1] / "fixtures" / "release-0.1.0"


@pytest.fixture
def released(bdlrun, tmp_path):
    """Puts what the release stored into the current folder. Gives what it computed, by run."""
    shutil.copytree(FIXTURES, tmp_path, dirs_exist_ok=True)
    expected = json.loads((FIXTURES / "expected.json").read_text())
    for run in expected["runs"].values():
        run["folder"] = Path("outputs", run["folder"])
    return expected["runs"] | {"pool": {"folder": Path("outputs/pool")}}
