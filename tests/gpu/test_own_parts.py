"""Users' own modules, priors and likelihoods on a GPU, with every method and reference."""

import pytest
import torch
from torch import distributions, nn

import bdlrun
from bdlrun import likelihoods, priors
from bdlrun.backends import replay
from bdlrun.experiment import run
from bdlrun.methods import HMC
from bdlrun.settings.conf_folder import method_class
from tests.gpu import comparisons
from tests.networks.given import Applying
from tests.problems import BRIEF

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::bdlrun.errors.InferenceWarning")]


class Recurrent(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.head = layer(4, 6, batch_first=True), nn.Linear(6, 3)

    def forward(self, rows):
        return self.head(self.layer(rows)[0][:, -1])


def attention():
    layer = nn.TransformerEncoderLayer(8, 1, 8, batch_first=True)
    return nn.Sequential(nn.Linear(4, 8), layer, nn.Flatten(), nn.Linear(40, 3))


def convolution():
    layers = nn.Conv1d(5, 4, 2), nn.GroupNorm(2, 4), nn.ReLU(), nn.MaxPool1d(2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(4, 3))


def dense(outputs=3, function=torch.sin):
    return nn.Sequential(nn.Flatten(), nn.Linear(20, 4), Applying(function), nn.Linear(4, outputs))


MODULES = {
    "lstm": lambda: Recurrent(nn.LSTM),
    "gru": lambda: Recurrent(nn.GRU),
    "attention": attention,
    "convolution": convolution,
}
PRIORS = {
    "laplace": priors.Laplace(),
    "student_t": priors.StudentT(),
    "learned": priors.Gaussian(variance="auto"),
    "mixture": distributions.MixtureSameFamily(
        distributions.Categorical(torch.ones(2)),
        distributions.Normal(torch.zeros(2), torch.tensor([1.0, 0.1])),
    ),
    "transformed": distributions.Gumbel(torch.zeros(1), torch.ones(1)),
}
# With the network's outputs, and the number of classes or counts among the targets.
LIKELIHOODS = {
    "bernoulli": (likelihoods.Bernoulli(), 1, 2),
    "poisson": (likelihoods.Poisson(), 1, 4),
    "student_t": (likelihoods.StudentT(), 2, 0),
    "shared_noise": (likelihoods.Gaussian(noise_std="shared"), 1, 0),
    "custom": (lambda outputs: distributions.Laplace(outputs[..., 0], 0.5), 1, 0),
}


def sampled(module, method, device, classes=3, **more):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(24, 5, 4, generator=generator)
    targets = torch.arange(24) % classes if classes else torch.randn(24, generator=generator)
    method = method_class(method)(**BRIEF[method]) if isinstance(method, str) else method
    more = {"prior": priors.Gaussian()} | more
    posterior = bdlrun.sample(module, (inputs, targets), method, device=device, **more)
    with torch.no_grad():
        outputs = posterior(inputs.to(device))
        assert outputs.isfinite().all()
        torch.testing.assert_close(outputs.cpu(), posterior.cpu()(inputs), atol=2e-2, rtol=2e-2)
    return outputs, " ".join(note.text for note in posterior.notes)


@pytest.mark.parametrize("method", BRIEF)
@pytest.mark.parametrize("name", MODULES)
def test_every_method_takes_the_module_and_repeats_its_bits(cuda, name, method):
    module = MODULES[name]()
    (first, notes), (second, _) = (sampled(module, method, cuda) for _ in range(2))
    assert torch.equal(first, second)
    assert replay.NAME not in notes


@pytest.mark.parametrize("method", ["hmc", "mclmc", "sgld", "sae", "gibbs", "smc"])
@pytest.mark.parametrize("name", PRIORS)
def test_a_prior_goes_to_the_device(cuda, name, method):
    assert replay.NAME not in sampled(dense(), method, cuda, prior=PRIORS[name])[1]


@pytest.mark.parametrize("method", ["hmc", "sghmc", "ae", "gibbs", "laplace", "ivon"])
@pytest.mark.parametrize("name", LIKELIHOODS)
def test_a_likelihood_and_row_weights_go_to_the_device(cuda, name, method):
    likelihood, outputs, classes = LIKELIHOODS[name]
    more = {"likelihood": likelihood, "row_weights": torch.linspace(0.5, 2, 24)}
    notes = sampled(dense(outputs), method, cuda, classes, **more)[1]
    assert name == "custom" or replay.NAME not in notes


def test_a_module_that_reads_a_value_back_leaves_the_gpu_in_order(cuda):
    module = dense(function=lambda values: values.sin() if values.isfinite().all() else values)
    stream, method = torch.cuda.current_stream(), HMC(iterations=2, leapfrog_steps=4, warmup=0)
    assert replay.NAME in sampled(module, method, cuda)[1]
    assert torch.cuda.current_stream() == stream
    assert torch.randn(2, device=cuda).isfinite().all()
    assert replay.NAME not in sampled(dense(), method, cuda)[1]


def test_a_checked_reference_is_made_on_the_device(cuda, tmp_path):
    more = {"reference": "checked", "reference_checked": {"budget": 7100}}
    result = run(comparisons.job(tmp_path, cuda, **more))
    assert result.metrics["w1"] > 0
