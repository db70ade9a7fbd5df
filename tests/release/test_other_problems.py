"""A stopped run of an earlier release that posed its problem wrongly is made again."""

import json
from pathlib import Path

import numpy as np
import pytest

from bdlrun.methods import MCLMC
from bdlrun.runs.result import Result

CODE = """
import torch

class Bag(torch.nn.Embedding):
    def forward(self, ids):
        return super().forward(ids.long()).sum(1)

def bag():
    return Bag(5, 1, padding_idx=0)

def angles(outputs):
    return torch.distributions.VonMises(outputs[..., 0], 4.0)
"""
KEYS = "dataset=arrays dataset.path=rows.npz method=mclmc method.budget=200 prior.variance=1"
KEYS += " reference=none report.enabled=false checkpoint_seconds=0 run_dir=run"


@pytest.mark.parametrize(
    ("keys", "is_made_again"),
    [
        ("model=custom model.factory=own.py:bag likelihood.noise_std=0.3", True),
        ("model.hidden=[] likelihood=custom likelihood.function=own.py:angles", True),
        ("model.hidden=[] likelihood.noise_std=0.3", False),
    ],
)
def test_only_a_checkpoint_for_another_problem_is_set_aside(
    bdlrun, monkeypatch, keys, is_made_again
):
    rng = np.random.default_rng(0)
    ids = rng.integers(5, size=(40, 3))
    np.savez("rows.npz", x=ids, y=ids.sum(1) / 4 + rng.normal(0, 0.1, 40))
    Path("own.py").write_text(CODE)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(MCLMC, "step", interrupt)
        assert bdlrun(*KEYS.split(), *keys.split()).status != 0
    record = Path("run/run.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 3}))
    Path("run/preparation.json").unlink()

    outcome = bdlrun("resume", "run", "--trust-code")
    assert outcome.status == 0, outcome.err
    assert Path("run-again").exists() == is_made_again
    assert Result.load("run-again" if is_made_again else "run").metrics["rmse"] < 0.6
