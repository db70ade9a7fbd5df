"""A user's distributions that are built from others, and what tells two of them apart."""

import json
import threading
import time
from dataclasses import asdict

import numpy as np
import pytest
import torch
from scipy import stats
from torch import distributions as td

from bdlrun import likelihoods, load, methods, priors, sample
from bdlrun.errors import UsageError
from bdlrun.likelihoods.custom import CustomValues, likelihood_values_digest
from bdlrun.priors import Custom
from bdlrun.priors.density import Weights


def likelihood(family):
    return CustomValues(lambda outputs: family(outputs[..., 0]), 1)


def prior(distribution):
    own = Custom.of(distribution).loaded()
    return Weights(own, torch.full((3,), own.centre))


def prior_values_digest(density):
    return density.family.values_digest()


class Wrapping(td.Distribution):
    """It builds its normal only when asked, with whatever scale the file has then."""

    support, mean, variance = td.constraints.real, 0.0, 1.0

    def __init__(self, file):
        self.file = file
        super().__init__(validate_args=False)

    def log_prob(self, value):
        return td.Normal(0.0, float(self.file.read_text())).log_prob(value)

    def sample(self, shape=()):
        return torch.randn(shape)


@pytest.mark.parametrize(
    ("family", "exact"),
    [
        (lambda at: td.LogNormal(at, 0.5), stats.lognorm(0.5)),
        (lambda at: td.Gamma(4.0, 4 / at.exp()), stats.gamma(4, scale=0.25)),
        (lambda at: td.Gumbel(at, 0.5), stats.gumbel_r(scale=0.5)),
        (lambda at: td.Weibull(at.exp(), 2.0), stats.weibull_min(2)),
        (lambda at: td.Pareto(at.exp(), 3.0), stats.pareto(3)),
    ],
)
def test_a_likelihood_is_right_inside_its_support_and_beyond(family, exact):
    own, targets = likelihood(family), torch.tensor([-1.0, 0.5, 2.0])
    np.testing.assert_allclose(
        own.log_prob(torch.zeros(3, 1), targets), exact.logpdf(targets), 1e-5
    )
    assert own.allows(targets).tolist() == (exact.pdf(targets) > 0).tolist()
    assert not own.log_prob(torch.full((3, 1), torch.nan), targets).isfinite().any()
    upper = own.mixture_quantile(np.zeros((1, 1, 2)), 0.9)
    assert upper == pytest.approx(exact.ppf(0.9), rel=0.03)


def test_a_prior_gives_no_error_for_a_proposal_that_overflowed(tmp_path):
    (file := tmp_path / "scale").write_text("1")
    parts = td.Normal(torch.zeros(2), torch.tensor([0.1, 1.0]), validate_args=True)
    theta = torch.tensor([0.3, torch.nan, torch.inf])
    for given in (td.MixtureSameFamily(td.Categorical(torch.ones(2)), parts), Wrapping(file)):
        log_probs = prior(given).log_prob(theta)
        assert log_probs[0].item() == pytest.approx(given.log_prob(theta[0]).item(), 1e-5)
        assert not log_probs[1:].isfinite().any()
    with pytest.raises(ValueError, match="support"):  # the user's own object still checks
        parts.log_prob(theta[1])


def test_digests_follow_what_is_computed(tmp_path):
    def digests(scale):
        (file := tmp_path / "scale").write_text(scale)
        own = likelihood(lambda at: td.Normal(at, float(file.read_text())))
        return likelihood_values_digest(own), prior_values_digest(prior(Wrapping(file)))

    assert digests("0.3") == digests("0.30")
    assert set(digests("0.3")).isdisjoint(digests("0.301"))


def test_a_distribution_that_lacks_a_part_is_refused_at_once(tmp_path, monkeypatch):
    monkeypatch.delattr(Wrapping, "sample")
    with pytest.raises(UsageError, match="Wrapping that lacks its support, sample or log_prob"):
        prior(Wrapping(tmp_path))


def test_a_likelihood_that_reads_a_file_through_a_neighbour_makes_a_new_run(bdlrun, tmp_path):
    (code := tmp_path / "code").mkdir()
    (code / "noise_level.py").write_text("def read():\n    return float(open('noise').read())\n")
    (code / "own.py").write_text(
        "import torch\n"
        "def gumbel(outputs):\n"
        "    import noise_level\n"
        "    return torch.distributions.Gumbel(outputs[..., 0], noise_level.read())\n"
    )
    np.savez("rows", x=np.arange(20.0)[:, None], y=np.arange(20.0) / 3)
    keys = ["dataset=arrays", "dataset.path=rows.npz", "method=map", "method.epochs=2"]
    keys += ["likelihood=custom", "likelihood.function=code/own.py:gumbel", "prior.variance=1"]
    folders = []
    for level in ("0.3", "0.3", "3"):
        (tmp_path / "noise").write_text(level)
        folders.append(bdlrun(*keys, "reference=none", "report.enabled=false").folder)
    assert folders[0] == folders[1] != folders[2]
    assert bdlrun("predict", folders[2], "rows.npz", "--trust-code").status == 0
    assert "not the one" in bdlrun("predict", folders[0], "rows.npz", "--trust-code").err


@pytest.mark.parametrize(
    "variances",
    [np.array([1.0, 2, 4]), torch.tensor([1.0, 2, 4]), (np.float32(1), np.int64(2), 4)],
    ids=["array", "tensor", "scalars"],
)
def test_settings_that_are_given_as_arrays_become_plain_values(variances):
    layers = {"0": {"weight": variances, "bias": np.float32(0.5)}}
    student = priors.StudentT(variance=np.float32(2), df=torch.tensor(3), layers=layers)
    made = [
        student,
        priors.Custom(options={"scale": np.float32(0.5)}),
        likelihoods.StudentT(noise_std=np.float32(0.5), df=np.int64(3)),
        likelihoods.Custom(outputs=np.int64(2), options={"scale": np.float32(0.5)}),
    ]
    assert student.layers == {"0": {"weight": [1, 2, 4], "bias": 0.5}}
    for settings in map(asdict, made):
        assert json.loads(json.dumps(settings)) == settings


@pytest.mark.filterwarnings("ignore::bdlrun.errors.InferenceWarning")
def test_a_posterior_is_saved_under_a_prior_with_an_array_of_variances(tmp_path):
    inputs, module = torch.linspace(-1, 1, 30).view(10, 3), torch.nn.Linear(3, 1)
    given = priors.Gaussian(layers={"weight": np.array([1.0, 2.0, 4.0])})
    posterior = sample(module, (inputs, inputs.sum(1)), methods.MAP(epochs=2), given)
    posterior.save(tmp_path / "posterior.safetensors")
    assert load(tmp_path / "posterior.safetensors", module=module).origin.prior == given


def test_threads_that_share_a_likelihood_leave_torchs_validation_as_it_was():
    """The first thread leaves the user's function while the second would still be inside it."""
    first_is_inside, first_has_left = threading.Event(), threading.Event()

    def family(mean):
        if threading.current_thread() is first:
            first_is_inside.set()
            time.sleep(0.05)
        elif first_is_inside.is_set():
            first_has_left.wait(1)
        return td.Normal(mean, 1.0)

    def compute_first():
        shared.distribution(torch.zeros(3, 1))
        first_has_left.set()

    first = threading.Thread(target=compute_first)
    shared = likelihood(family)
    first.start()
    first_is_inside.wait()
    shared.distribution(torch.full((3, 1), torch.nan))  # validation would refuse this mean
    first.join()
    with pytest.raises(ValueError, match="scale"):
        td.Normal(0.0, -1.0)
