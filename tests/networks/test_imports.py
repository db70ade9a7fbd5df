"""What a user's code imports: its neighbours, and libraries from anywhere."""

import sys
from pathlib import Path

import numpy as np
import pytest

import bdlrun as api
from bdlrun.core.network.definition import definition_digest
from bdlrun.core.user_code import is_users, load_module
from tests.networks.given import MAP, QUIET, VALUES, X

OWN = """
import torch

def likelihood(outputs):
    from constants import VALUE
    return torch.distributions.Normal(outputs[..., 0], VALUE)

def prior():
    from constants import VALUE
    return torch.distributions.Normal(0.0, VALUE)

class Model(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 2)

    def forward(self, rows):
        from constants import VALUE
        return VALUE * super().forward(rows)

def init(problem, chains):
    return 0

def step(problem, state):
    from constants import VALUE
    return state, torch.full((1, problem.size), VALUE)
"""
KEYS = {
    "likelihood": "likelihood=custom likelihood.function=code/own.py:likelihood",
    "prior": "prior=custom prior.factory=code/own.py:prior",
    "model": "model=custom model.factory=code/own.py:Model",
    "method": "method=custom method.module=code/own.py method.steps=1",
}


@pytest.fixture(autouse=True)
def modules_as_they_were():
    yield
    sys.modules.pop("constants", None)


@pytest.mark.parametrize("group", KEYS)
def test_a_function_imports_its_neighbour_whenever_it_is_called(group):
    np.savez("rows.npz", x=X, y=VALUES)
    Path("code").mkdir()
    Path("code/own.py").write_text(OWN)
    method = () if group == "method" else MAP
    keys = ("dataset=arrays", "dataset.path=rows.npz", *QUIET, *method, *KEYS[group].split())
    keys += ("prior.variance=1",)
    results = []
    for value in (0.1, 0.9):
        Path("code/constants.py").write_text(f"VALUE = {value}")
        results.append(api.run(*keys))
    assert results[0].metrics["nll"] != results[1].metrics["nll"]


def test_each_file_finds_its_own_neighbour_and_others_find_none():
    for folder, value in (("first", 1.0), ("second", 2.0)):
        Path(folder).mkdir()
        Path(folder, "own.py").write_text(OWN)
        Path(folder, "constants.py").write_text(f"VALUE = {value}")
        own = load_module(f"{folder}/own.py")
        with pytest.raises(ModuleNotFoundError):
            import constants  # noqa: F401
        assert own.prior().scale == value


LIBRARY = """
from typing import Protocol
from torch import nn

class Sized(Protocol):
    size: int

class Layer(nn.Linear):
    def forward(self, rows, kind=Sized):
        return super().forward(rows)
"""


def test_a_library_is_known_by_its_installers_record():
    Path("target/elsewhere-1.0.dist-info").mkdir(parents=True)
    Path("target/elsewhere-1.0.dist-info/RECORD").write_text("elsewhere.py,,\n")
    for name in ("elsewhere", "mine"):
        Path(f"target/{name}.py").write_text(LIBRARY)
    assert [is_users(str(Path(f"target/{n}.py").absolute())) for n in ("elsewhere", "mine")] == [
        False,
        True,
    ]


def test_a_model_may_name_a_protocol():
    Path("mine.py").write_text(LIBRARY)
    first = definition_digest(load_module("mine.py").Layer(2, 2))
    Path("mine.py").write_text(LIBRARY.replace("(rows)", "(2 * rows)"))
    assert definition_digest(load_module("mine.py").Layer(2, 2)) != first
