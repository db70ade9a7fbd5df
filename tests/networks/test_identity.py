"""A changed network is another run, and an unchanged one the same."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import bdlrun as api
from bdlrun.core.network.probe import Probe, describe_rows
from bdlrun.errors import UsageError
from tests.networks.given import LABELS, MAP, QUIET, Applying, X, fit, mlp

# Each of these limits is too far out for any probe to reach.
SOURCE = """
import functools, types
import numpy as np, torch
from torch import nn

GLOBAL = 1e9
OPTIONS = types.SimpleNamespace(limits={"top": np.array([2e9])}, names={"a", "b"})

class Made:
    def __init__(self):
        self.limit = 12e9

@functools.cache
def cached():
    return 13e9

def helper(x, default=3e9):
    x = x.clamp(max=min(Made().limit, cached(), marked.limit))
    return x.clamp(max=min(default, GLOBAL, float(OPTIONS.limits["top"][0])))

def marked():
    pass
marked.limit = 14e9

class Base(nn.Module):
    LIMIT = 4e9
    @property
    def limit(self):
        return 5e9

class Net(Base):
    def __init__(self, held=6e9):
        super().__init__()
        self.layer, self.attribute = nn.Linear(4, 3), 7e9
        self.register_buffer("buffer", torch.tensor(8e9), persistent=False)
        self.frozen = nn.Parameter(torch.tensor(9e9), requires_grad=False)
        self.cut = functools.partial(torch.clamp, max=10e9)
        self.layer.register_forward_hook(lambda _, __, out: out.clamp(max=held))

    @torch.enable_grad()
    def forward(self, x):
        limit = min(self.LIMIT, self.limit, self.attribute, 11e9)  # a comment
        x = self.cut(helper(self.layer(x)))
        return x.clamp(max=limit).minimum(self.buffer).minimum(self.frozen)
"""


def digest_of(module):
    return Probe.of(module, describe_rows(X.numpy())).digest(torch.zeros(1))


def built(source):
    exec(compile(source, "<cell>", "exec"), names := {"__name__": "__notebook__"})
    return names["Net"]()


@pytest.mark.parametrize("limit", range(1, 15))
def test_an_edit_that_no_probe_can_see_changes_the_identity(limit):
    assert digest_of(built(re.sub(rf"\b{limit}e9", "20e9", SOURCE))) != digest_of(built(SOURCE))


def test_comments_and_weights_that_are_thrown_away_do_not():
    assert digest_of(built("\n" + SOURCE.replace("a comment", "another"))) == digest_of(
        built(SOURCE)
    )
    modules = [mlp(seed=seed) for seed in (0, 1)]
    for module in modules:
        prune.custom_from_mask(module[0], "weight", torch.eye(8, 4))
    assert fit(modules[0]).folder == fit(modules[1]).folder


def test_another_process_finds_the_same_identity():
    script = "from tests.networks.test_identity import *; print(digest_of(built(SOURCE)))"
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "PYTHONHASHSEED": "7"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert done.stdout.decode().strip() == digest_of(built(SOURCE))


@pytest.mark.parametrize("key", ["model.start=weights", "model.infer=last_layer"])
def test_weights_that_are_kept_count_and_so_does_the_reference(key):
    hmc = (
        "reference=hmc",
        "reference_hmc.iterations=4",
        "reference_hmc.leapfrog_steps=1",
        "data_dir=.",
    )
    results = [fit(mlp(seed=seed), X, LABELS, key, *hmc) for seed in (0, 0, 1)]
    assert results[0].folder == results[1].folder != results[2].folder
    assert len(list(Path("references").iterdir())) == 2


NET = """
from torch import nn
import parts.layers

def net(outputs):
    from late import EXTRA
    width = parts.WIDTH + parts.layers.WIDTH + EXTRA
    return nn.Sequential(nn.Flatten(), nn.Linear(64, width), nn.Tanh(), nn.Linear(width, outputs))
"""
OWN = ("model=custom", "model.factory=net.py:net", "dataset.train_size=30", *QUIET)


def write_project():
    Path("parts").mkdir()
    for name, text in {
        "parts/__init__": "WIDTH = 1",
        "parts/layers": "WIDTH = 1",
        "late": "EXTRA = 1",
        "net": NET,
    }.items():
        Path(f"{name}.py").write_text(text)


@pytest.mark.parametrize("file", ["parts/__init__.py", "parts/layers.py", "late.py"])
def test_an_edited_helper_takes_effect_in_the_same_process(file):
    write_project()
    before = api.run(*OWN, *MAP)
    assert api.run(*OWN, *MAP).folder == before.folder
    Path(file).write_text(Path(file).read_text().replace("1", "2"))
    assert api.run(*OWN, *MAP).record["parameters"] == before.record["parameters"] + 75


def test_a_method_counts_the_packages_that_it_imports():
    write_project()
    Path("own.py").write_text(
        "import torch, parts.layers\ndef init(p, c): return 0\n"
        "def step(p, s): return s, torch.ones(1, p.size) * parts.WIDTH\n"
    )
    command = ("method=custom", "method.module=own.py", "method.steps=1", *OWN[2:])
    before = api.run(*command)
    Path("parts/__init__.py").write_text("WIDTH = 2")
    (draws,) = api.load(after := api.run(*command)).draws()
    assert (after.folder != before.folder, draws.theta.max()) == (True, 2)


def test_every_command_refuses_a_stored_run_with_another_network(bdlrun):
    write_project()
    folder = api.run(*OWN, "method=ae", "method.budget=1", "method.epochs=1").folder
    np.save("rows.npy", np.zeros((2, 8, 8), np.uint8))
    commands = (
        ["predict", folder, "rows.npy", "--trust-code"],
        ["score", folder, OWN[1], "reference=none"],
        [f"continue_from={folder}", OWN[1], "method.budget=2", "report.enabled=false"],
    )
    Path("net.py").write_text(NET + "# a comment")
    assert [bdlrun(*command).status for command in commands] == [0, 0, 0]
    Path("net.py").write_text(NET.replace("Tanh", "ReLU"))
    assert [bdlrun(*command).status for command in commands] == [2, 2, 2]


def frozen(seed):
    (module := mlp(seed=seed))[0].requires_grad_(False)
    return module


def with_floor(floor):
    return mlp().append(Applying(lambda outputs: outputs.clamp(min=floor)))


@pytest.mark.parametrize(
    ("own", "other"),
    [(mlp(), mlp(activation=nn.ReLU)), (frozen(0), frozen(1)), (with_floor(-20), with_floor(-9))],
)
def test_a_posterior_refuses_another_module(own, other):
    result = fit(own)
    np.testing.assert_allclose(
        api.load(result, module=own).predict(X).probs, result.predictions()["probs"], atol=1e-6
    )
    with pytest.raises(UsageError, match="not the one that"):
        api.load(result, module=other)


def test_a_probe_has_the_flags_and_codes_of_the_data():
    class Coded(nn.Module):
        def __init__(self, flag):
            super().__init__()
            self.codes, self.layer, self.flag = nn.Embedding(3, 3), nn.Linear(3, 3), flag

        def forward(self, x):
            return self.layer(x[:, 1:].float()) + self.codes(x[:, 0].long()) * (
                x[:, :1] == self.flag
            )

    inputs = torch.cat([LABELS[:, None], 50 * X[:, 1:]], 1)
    result = fit(Coded(1), inputs, LABELS, "dataset.standardize=false")
    assert len(api.load(result, module=Coded(1)).predict(inputs).probs) == len(X)
    with pytest.raises(UsageError, match="not the one that"):
        api.load(result, module=Coded(2))
