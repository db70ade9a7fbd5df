import json
import shutil
from pathlib import Path

import pytest

FIXTURES = Path(__file__).parents[1] / "fixtures" / "release-0.1.0"


class Released(dict):
    """What the release computed, by run. A run's folder is copied when it is first asked for."""

    def __getitem__(self, name):
        run = super().__getitem__(name)
        folder = Path("outputs", run["folder"])
        if not folder.exists():
            shutil.copytree(FIXTURES / folder, folder)
        return run | {"folder": folder}


@pytest.fixture
def released(bdlrun, tmp_path):
    """Puts the inputs of the release's runs into the current folder."""
    ignore = shutil.ignore_patterns("outputs", "data")
    shutil.copytree(FIXTURES, tmp_path, ignore=ignore, dirs_exist_ok=True)
    runs = json.loads((FIXTURES / "expected.json").read_text())["runs"]
    return Released(runs, pool={"folder": "pool"})
