"""Every method, prior, likelihood and kind of reference on a stand-in for a GPU."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch

from bdlrun.experiment import run
from tests.gpu import comparisons, stand_in
from tests.gpu.test_own_parts import LIKELIHOODS, PRIORS, dense, sampled
from tests.problems import BRIEF

DEVICE = f"{stand_in.NAME}:0"
NO_REPORT = {"report": {"enabled": False}}


@pytest.fixture(scope="module")
def there():
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, stand_in.install) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


def outputs_on(device, method, prior=None, likelihood=None):
    torch.default_generator.manual_seed(0)
    more, outputs, classes = {"prior": PRIORS[prior]} if prior else {}, 3, 3
    if likelihood:
        more["likelihood"], outputs, classes = LIKELIHOODS[likelihood]
        more["row_weights"] = torch.linspace(0.5, 2, 24)
    return sampled(dense(outputs), method, device, classes, **more)[0].cpu().numpy()


def assert_as_on_the_cpu(there, *case):
    found, expected = (there(outputs_on, device, *case) for device in (DEVICE, "cpu"))
    np.testing.assert_allclose(found, expected, atol=0.02, rtol=0.02)


@pytest.mark.parametrize("method", BRIEF)
def test_a_method(there, method):
    assert_as_on_the_cpu(there, method)


@pytest.mark.parametrize("method", ["hmc", "sae"])
@pytest.mark.parametrize("prior", [name for name in PRIORS if name != "learned"])
def test_a_prior(there, prior, method):
    assert_as_on_the_cpu(there, method, prior)


@pytest.mark.parametrize("likelihood", LIKELIHOODS)
def test_a_likelihood(there, likelihood):
    assert_as_on_the_cpu(there, "hmc", None, likelihood)


def distance(folder, more):
    result = run(comparisons.job(folder, "cuda", **more))
    assert result.record["attempts"][0]["device"] == DEVICE
    return result.metrics["w1"]


@pytest.mark.parametrize("kind", ["hmc", "checked", "a run"])
def test_a_reference(there, tmp_path, kind):
    more = {"reference": kind, "reference_checked": {"runs": 1, "chains": 2, "budget": 2000}}
    if kind == "a run":
        other = comparisons.job(tmp_path / "other", "cpu", seed=1, reference="none", **NO_REPORT)
        more = {"reference": str(run(other).folder)}
    more |= {} if kind == "hmc" else NO_REPORT
    assert there(distance, tmp_path, more) > 0


def mixed():
    return torch.ones(2, device=DEVICE) + torch.ones(2)


def test_a_tensor_left_on_the_host_is_caught(there):
    with pytest.raises(RuntimeError, match="two devices"):
        there(mixed)
