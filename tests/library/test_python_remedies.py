"""A caller of `sample` has no config keys, so its messages name arguments."""

import re
import warnings

import pytest
import torch
from torch import nn

import bdlrun
from bdlrun import likelihoods, methods, priors
from bdlrun.core.remarks import Remark
from bdlrun.errors import InferenceWarning, UsageError
from bdlrun.python_remedies import PythonRemedies

INPUTS = torch.linspace(-1, 1, 40)[:, None]
MODEL = {"prior": priors.Gaussian(variance=1.0), "likelihood": likelihoods.Gaussian(noise_std=0.1)}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Use method.budget=400.", "Use methods.AE(budget=400)."),
        ("Lower method.optimizer.lr.", "Lower methods.AE(optimizer=methods.Adam(lr=...))."),
        ("method.arrival=extra, or", 'methods.AE(arrival="extra"), or'),
        ("method.perturb_targets=false", "methods.AE(perturb_targets=False)"),
        ("Use method=swag.", "Use method=methods.SWAG()."),
        ("likelihood=student_t", "likelihood=likelihoods.StudentT()"),
        ("Raise prior.variance", "Raise priors.Laplace(variance=...)"),
        ("likelihood.noise_std=null", "likelihoods.Auto(noise_std=None)"),
        ("model.start=fresh", 'start="fresh"'),
        ("dataset.standardize=inputs.", 'bdlrun.fit(..., "dataset.standardize=inputs").'),
    ],
)
def test_a_key_becomes_the_argument_of_the_object_in_use(text, expected):
    remedies = PythonRemedies(methods.AE(), priors.Laplace())
    assert remedies.reworded([Remark("code", text)]) == [Remark("code", expected)]


def test_what_only_looks_like_a_key_stays():
    remark = Remark("code", "The prior. A method, model.fc1, net.prior.variance or prior.weight.")
    assert PythonRemedies(methods.AE()).reworded([remark]) == [remark]


def test_the_warning_of_a_short_chain_names_an_argument_that_exists():
    method = methods.HMC(iterations=6, chains=2)
    with pytest.warns(InferenceWarning) as caught:
        posterior = bdlrun.sample(nn.Linear(1, 1), (INPUTS, 2 * INPUTS[:, 0]), method, **MODEL)
    texts = [str(warning.message) for warning in caught if warning.category is InferenceWarning]
    assert texts == [warning.text for warning in posterior.warnings]
    assert "methods.HMC(iterations=...)" in dict(posterior.warnings)["no_rhat"]
    assert not re.search(r"\bmethod\.\w", " ".join(texts))


def test_a_refusal_names_arguments_and_no_config_key():
    with pytest.raises(UsageError, match=r"^methods\.SMC\(budget=5\)") as refusal:
        bdlrun.sample(nn.Linear(1, 1), (INPUTS, 2 * INPUTS[:, 0]), methods.SMC(budget=5), **MODEL)
    assert not re.search(r"\bmethod\.\w|method=[a-z]+\b(?!\.)", str(refusal.value))


def test_a_users_own_text_stays_and_a_text_is_reworded_only_once():
    remedies = PythonRemedies(methods.AE())
    text = "The model's column 'method.budget' isn't there. Raise method.budget or dataset.seed."
    (once,) = remedies.reworded([Remark("code", text)])
    assert once.text == (
        "The model's column 'method.budget' isn't there. Raise methods.AE(budget=...) or "
        'bdlrun.fit(..., "dataset.seed=...").'
    )
    assert remedies.reworded([once]) == [once]


def test_auto_notes_chains_that_differ_and_its_notes_name_no_config_key():
    network = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))
    targets = (3 * INPUTS[:, 0]).sin().clamp(min=0)
    with warnings.catch_warnings(action="ignore"):
        posterior = bdlrun.sample(network, (INPUTS, targets), methods.Auto(budget=400))
    notes = dict(posterior.notes)
    assert "not an exact sample" in notes["unmixed_chains"]
    assert not re.search(r"(?<!\")\b(method|dataset)\.\w", " ".join(notes.values()))
