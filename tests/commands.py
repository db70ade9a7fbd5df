"""Running the command line inside the test's own process."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest

from bdlrun.cli.main import main

# A few hundredths of a second of SAE.
QUICK = ("dataset.train_size=60", "method.budget=6", "method.epochs=2", "report.enabled=false")
SHORT_HMC = ("reference_hmc.iterations=16", "reference_hmc.leapfrog_steps=3")


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def folder(self):
        assert self.status == 0, self.err
        return Path(self.out.rpartition("Run folder: ")[2].splitlines()[0]).absolute()

    @property
    def metrics(self):
        return json.loads((self.folder / "metrics.json").read_text())


@pytest.fixture
def bdlrun(tmp_path, monkeypatch, capsys):
    """The command, in an empty folder and with an empty data folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BDLRUN_DATA", str(tmp_path / "data"))

    def command(*arguments):
        return Outcome(main([str(argument) for argument in arguments]), *capsys.readouterr())

    return command
