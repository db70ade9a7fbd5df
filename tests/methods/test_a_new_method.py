"""A method is one file and one YAML. A copy of the package gets both, and no other edit."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

from bdlrun.runs.files import read_csv

ROOT = Path(__file__).parents[2]
YAML = "defaults:\n  - /schema/method@_here_: bdlrun.methods.climb.Climb\n"
METHOD = '''
"""Gradient ascent: theta <- theta + lr * gradient."""

import os
from dataclasses import dataclass

from bdlrun.text.remarks import Remark
from bdlrun.methods.base import Draws, Method, Plan, Report, Step
from bdlrun.methods import Method
from bdlrun.checks import positive, setting
from bdlrun.compute.randomness import derive


@dataclass(kw_only=True)
class ClimbSettings(Method):
    kind: str = "climb"
    lr: float = setting(0.01, positive)


class Climb(Method):
    Settings = ClimbSettings
    title = "Hill climbing"

    def __init__(self, problem, settings, seed):
        super().__init__(problem, settings, seed)
        self.gradients = problem.gradients(problem.rows)
        self.plan = Plan(chains=1, draws_per_chain=1, work=6, unit="step")

    def init(self):
        return {"steps": 0, "theta": self.problem.network.initial(derive(self.seed, "start"))[None]}

    def step(self, state):
        if state["steps"] == 3 and os.environ.pop("STOP", None):
            raise KeyboardInterrupt
        state["theta"] += self.settings.lr * self.gradients(state["theta"])[1]
        state["steps"] += 1
        return state, Step(work=1, draws=self.snapshot(state) if state["steps"] == 6 else None)

    def snapshot(self, state):
        return Draws.one_per_chain(state["theta"], 0)

    def report(self, state):
        return Report(tables={"climb": [{"steps": 6}]}, notes=[Remark("mode", "It is a mode.")])
'''
USE = """
import json, os
from bdlrun.cli.main import main
given = "method=climb dataset=noisy_xor dataset.train_size=60 reference=none checkpoint_seconds=0"
# Too wide for the MLP kernel, which would be compiled anew for this copy.
given, quiet = [*given.split(), "model.hidden=[500,500]"], "report.enabled=false"
os.environ["STOP"] = "1"
statuses = [main([*given, "run_dir=stopped"]) for _ in range(2)]
statuses += [main([*given, quiet, "run_dir=unbroken"])]
statuses += [main(["-m", *given, quiet, "method.lr=0.01,0.02", "output_dir=sweep"])]
statuses += [main(["table", "sweep", "--out", "table"]), main([*given, "method.lr=-1"])]
json.dump(statuses, open("statuses.json", "w"))
"""


def test_it_runs_resumes_sweeps_and_reports(tmp_path):
    for name in ("bdlrun", "conf"):
        shutil.copytree(ROOT / name, tmp_path / name)
    (tmp_path / "bdlrun/methods/climb.py").write_text(METHOD)
    (tmp_path / "conf/method/climb.yaml").write_text(YAML)
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", USE], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert json.loads((tmp_path / "statuses.json").read_text()) == [130, 0, 0, 0, 0, 2], done.stderr

    assert "Resuming at step 3 of 6" in done.stderr
    stopped, unbroken = (np.load(tmp_path / n / "predictions.npz") for n in ("stopped", "unbroken"))
    np.testing.assert_array_equal(stopped["probs"], unbroken["probs"])
    curve = read_csv(tmp_path / "stopped/curve.csv")
    assert [float(point["passes"]) for point in curve] == [1, 2, 4, 6]
    page = (tmp_path / "stopped/report.html").read_text()
    assert "Hill climbing on noisy_xor" in page
    assert "It is a mode." in page
    rows = read_csv(tmp_path / "table/table.csv")
    assert sorted(row["method.lr"] for row in rows) == ["0.01", "0.02"]
