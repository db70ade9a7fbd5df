"""A small result for each method's `version`, so that none changes its results unnoticed.

When this fails after a change that was meant, raise the method's version and pin the new result.
"""

import numpy as np
import pytest

from bdlrun.methods.approximate import ivon
from bdlrun.settings import MlpSettings
from bdlrun.settings.conf_folder import method_class
from tests.problems import BRIEF, all_draws, make_problem, random_dataset

_CLIMB = {"arrival": "extra", "batch_size": 16}
_FITTED = _CLIMB | {"budget": 24, "chains": 1, "draws": 4}
_SAMPLED = _CLIMB | {"budget": 24, "chains": 1, "map_epochs": 2, "burn_in": 5}
# Long enough to pass through every phase, and too short for rounding to grow.
KEYS = {
    "auto": {"budget": 60},
    "map": _CLIMB | {"epochs": 4},
    **dict.fromkeys(("deep_ensemble", "ae"), _CLIMB | {"budget": 6, "epochs": 3}),
    "sae": _CLIMB | {"budget": 9, "epochs": 3, "chains": 1},
    **dict.fromkeys(("laplace", "swag", "ivon", "vi"), _FITTED),
    **dict.fromkeys(("sgld", "sghmc"), _SAMPLED),
    "gibbs": {"arrival": "extra", "sweeps": 8, "chains": 1},
    "hmc": {"arrival": "extra", "iterations": 8, "chains": 1, "leapfrog_steps": 3},
    "mclmc": {"arrival": "extra", "budget": 46, "warmup": 0.8},
    "smc": {"chains": 1, "particles": 4, "ess_share": 0.5, "leapfrog_steps": 2},
}
PINNED = {
    ("ae", 3): (0.4052, 0.1342),
    ("auto", 5): (-0.1251, 0.1202),
    ("deep_ensemble", 3): (-0.0331, 0.0240),
    ("gibbs", 3): (0.0292, -0.1526),
    ("hmc", 2): (0.0453, -0.2719),
    ("ivon", 3): (0.3280, 0.4477),
    ("laplace", 3): (0.3947, 0.4929),
    ("map", 3): (-0.0501, 0.0114),
    ("mclmc", 2): (-0.1691, 0.1989),
    ("sae", 3): (-0.2731, 0.6034),
    ("sghmc", 4): (0.0335, -0.0300),
    ("sgld", 4): (-0.5575, 0.2119),
    ("smc", 2): (0.0102, 0.1790),
    ("swag", 3): (0.0466, 0.0997),
    ("vi", 3): (0.1389, 0.2192),
}


def result(kind):
    """Two weighted sums over all the draws."""
    problem = make_problem(random_dataset(), MlpSettings(hidden=[6], activation="tanh"), 0.1)
    draws = all_draws(method_class(kind)(**KEYS[kind]).bind(problem, 0))[0]
    weights = np.random.default_rng(0).normal(size=(2, draws.size))
    return weights @ draws.ravel() / draws.size**0.5


@pytest.mark.parametrize("kind", BRIEF)
def test_a_method_gives_the_result_of_its_version(kind):
    assert result(kind) == pytest.approx(PINNED[kind, method_class(kind).version], abs=5e-4)


def test_a_changed_constant_is_noticed(monkeypatch):
    monkeypatch.setattr(ivon, "_LONGEST_STEP", 0.02)
    assert result("ivon") != pytest.approx(PINNED["ivon", ivon.IVON.version], abs=5e-4)
