"""The examples of docs/python.md, run one after another as they are written."""

import re

import numpy as np
import pytest
import torch

import bdlrun
from tests.test_tutorial import DOCS, follow

pytestmark = pytest.mark.filterwarnings("ignore::bdlrun.errors.InferenceWarning")
PAGE = (DOCS / "python.md").read_text()


def test_each_example_does_what_the_page_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    own = {}
    with torch.random.fork_rng(devices=[]):
        for code in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
            exec(code, own)

    assert bdlrun.metrics.rmse(own["predictive"].mean, own["y"]) < 0.12
    assert 0.8 < own["covered"] < 0.98
    inputs, targets = own["more"]
    assert bdlrun.metrics.rmse(own["updated"].predictive(inputs).mean, targets) < 0.15
    torch.testing.assert_close(own["program"].module()(inputs[:7]), own["updated"](inputs[:7]))

    (low, high), truth = own["intervals"][..., 0].T, own["targets"][340:]
    assert 0.8 < np.mean((low <= truth) & (truth <= high)) < 0.98
    assert bdlrun.metrics.rmse(own["mean"], truth) < 0.85 * truth.std()

    assert own["objective"](own["tried"]).max() > 0.97 > own["objective"](own["tried"][:3]).max()

    images, labels = own["images"][1300:], own["labels"][1300:]
    before, after = (
        bdlrun.metrics.accuracy(own[name].predictive(images).probs, labels)
        for name in ("before", "after")
    )
    assert after > before + 0.03


def test_the_page_on_loaders_runs(bdlrun):
    library, command = (DOCS / "loaders.md").read_text().split("## From the command")
    names = {}
    exec(re.search(r"```python\n(.*?)```", library, re.DOTALL)[1], names)
    assert names["predictive"].mean.tolist() == pytest.approx([0, 0.5, 1], abs=0.1)
    (printed,) = follow(bdlrun, command)
    assert float(re.search(r"accuracy +([\d.]+)", printed)[1]) > 0.85
