"""For a module of random layers and wrappers, bdlrun stops, or all its results are the module's."""

import os
from dataclasses import dataclass

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import bdlrun
from bdlrun import likelihoods, priors
from bdlrun.core.network.copying import copied
from bdlrun.errors import UsageError
from bdlrun.methods import MarkovChain
from tests.networks.given import Applying, seeded

# Set BDLRUN_EXAMPLES for a longer search.
EXAMPLES = int(os.environ.get("BDLRUN_EXAMPLES", 25))
WIDTH = 4
IDS = seeded(
    lambda: torch.randint(1, WIDTH, (12, 3)) * (torch.arange(3) <= torch.arange(12)[:, None] % 3)
)
TARGETS = seeded(lambda: torch.randn(12))


class Recurrent(nn.Module):
    def __init__(self, kind, batch_first=True):
        super().__init__()
        self.layer = kind(WIDTH, WIDTH // 2, batch_first=batch_first, bidirectional=True)

    def forward(self, values):
        return self.layer(values)[0]


class OverChannels(nn.Sequential):
    def forward(self, values):
        return super().forward(values.mT).mT


class Wrapped(nn.Module):
    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, values):
        return self.call(self.layer, values)


def linear():
    return nn.Linear(WIDTH, WIDTH)


EMBEDDINGS = {
    "plain": {},
    "padded": {"padding_idx": 0},
    "sparse": {"padding_idx": 0, "sparse": True},
    "! limited": {"max_norm": 1.0},
    "! scaled by frequency": {"scale_grad_by_freq": True},
}
# A module may be refused only if it has a part whose name starts with an exclamation mark.
LAYERS = {
    "linear": lambda: nn.Sequential(linear(), nn.Tanh()),
    "relu": lambda: nn.Sequential(linear(), nn.ReLU(inplace=True), nn.Dropout()),
    "prelu": nn.PReLU,
    "lstm": lambda: Recurrent(nn.LSTM),
    "gru": lambda: Recurrent(nn.GRU),
    "attention": lambda: Wrapped(
        nn.MultiheadAttention(WIDTH, 2, batch_first=True), lambda layer, x: layer(x, x, x)[0]
    ),
    "encoder": lambda: nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, batch_first=True),
    "convolution": lambda: OverChannels(
        nn.Conv1d(WIDTH, WIDTH, 3, padding=1), nn.MaxPool1d(3, 1, 1)
    ),
    "layer norm": lambda: nn.LayerNorm(WIDTH),
    "rms norm": lambda: nn.RMSNorm(WIDTH, eps=1e-3),
    "batch norm": lambda: OverChannels(nn.BatchNorm1d(WIDTH)),
    "group norm": lambda: OverChannels(nn.GroupNorm(2, WIDTH)),
    "! rows first": lambda: Recurrent(nn.RNN, batch_first=False),
    "! straight through": lambda: Applying(lambda x: x + (x.round() - x).detach()),
}


def on_a_matrix(change):
    """Makes a wrapper of a change to the first plain matrix named `weight`, if there is one."""

    def wrap(layer):
        parts = (p for p in layer.modules() if getattr(p._parameters.get("weight"), "ndim", 0) > 1)
        if (part := next(parts, None)) is not None:
            change(part)
        return layer

    return wrap


def hooked(layer):
    layer.register_forward_hook(lambda _, __, outputs: outputs / 2)
    return layer


def marked_for_a_gradient(layer):
    layer.register_forward_hook(lambda _, __, outputs: outputs.requires_grad_())
    return layer


def mask_in_place(layer, _):
    layer.weight.data[-1] = 0


def clamp_in_place(layer, _):
    layer.weight.data.clamp_(min=0)


WRAPPERS = {
    "none": lambda layer: layer,
    "frozen": lambda layer: layer.requires_grad_(False),
    "hooked": hooked,
    "frozen and marked": lambda layer: marked_for_a_gradient(layer.requires_grad_(False)),
    "checkpointed": lambda layer: Wrapped(
        layer, lambda f, x: checkpoint(f, x, use_reentrant=False)
    ),
    "without gradient": lambda layer: Wrapped(layer, torch.no_grad()(lambda f, x: f(x))),
    "pruned": on_a_matrix(lambda part: prune.random_unstructured(part, "weight", 0.3)),
    "weight norm": on_a_matrix(parametrizations.weight_norm),
    "spectral norm": on_a_matrix(parametrizations.spectral_norm),
    "orthogonal": on_a_matrix(parametrizations.orthogonal),
    "masked": on_a_matrix(lambda part: part.register_forward_pre_hook(mask_in_place)),
    "! clamped": on_a_matrix(lambda part: part.register_forward_pre_hook(clamp_in_place)),
}
EMBEDDING_WRAPPERS = ["none", "frozen", "frozen and marked", "checkpointed", "pruned", "masked"]


def built(embedding, embedding_wrapper, layers, is_tied):
    words, last = nn.Embedding(WIDTH, WIDTH, **EMBEDDINGS[embedding]), linear()
    if is_tied:
        last.weight = words.weight
    return nn.Sequential(
        WRAPPERS[embedding_wrapper](words),
        *(WRAPPERS[wrapper](LAYERS[layer]()) for layer, wrapper in layers),
        last,
        nn.Flatten(),
        nn.Linear(IDS.shape[1] * WIDTH, 1),
    )


@dataclass(kw_only=True)
class Recording(MarkovChain):
    """Jumps at random, and keeps the log-likelihood and its gradient as a sampler gets them."""

    seen = None

    def first_state(self):
        return self.problem.initial(self.seed, range(self.chains))

    def transition(self, theta):
        theta = theta + 0.2 * torch.randn_like(theta)
        value, gradient = self.problem.value_and_gradient(theta)
        Recording.seen = value + theta.double().square().sum(1) / 2, gradient + theta
        return theta, theta


def log_likelihood(outputs):
    return torch.distributions.Normal(outputs[..., 0], 1.0).log_prob(TARGETS).sum(-1)


def check_agreement(posterior, module):
    values, gradients = Recording.seen
    close = {"atol": 1e-3, "rtol": 1e-3}
    outputs = posterior(IDS).detach()
    torch.testing.assert_close(log_likelihood(outputs), values.float(), **close)

    draw, theta = posterior.draw(-1), posterior.theta[-1]
    torch.testing.assert_close(draw(IDS), outputs[-1], **close)
    module.eval().load_state_dict(draw.state_dict())
    torch.testing.assert_close(module(IDS), outputs[-1], **close)
    parameters = [module.get_parameter(slot.name) for slot in posterior.network.slots]
    torch.testing.assert_close(nn.utils.parameters_to_vector(parameters), theta, atol=0, rtol=0)

    # The gradient is the slope of that same function. Held values are the same in every draw.
    step = 1e-6 * torch.arange(len(theta)).cos().double() * (posterior.theta[0] != theta)
    draw = copied(draw, torch.float64)
    moving = [tensor for tensor in draw.parameters() if tensor.requires_grad]
    ends = []
    for weights in (theta + step, theta - step):
        nn.utils.vector_to_parameters(weights, moving)
        ends.append(log_likelihood(draw(IDS)).item())
    terms = gradients[-1] * step
    slope, typical = terms.sum().item(), terms.norm().item()
    assert (ends[0] - ends[1]) / 2 == pytest.approx(slope, abs=0.01 * typical)


@pytest.mark.filterwarnings("ignore::bdlrun.errors.InferenceWarning")
def test_bdlrun_stops_or_agrees_with_the_users_module():
    accepted = []

    @settings(
        derandomize=True,
        deadline=None,
        database=None,
        max_examples=EXAMPLES,
        suppress_health_check=list(HealthCheck),
    )
    @given(
        st.sampled_from(list(EMBEDDINGS)),
        st.sampled_from(EMBEDDING_WRAPPERS),
        st.lists(
            st.tuples(st.sampled_from(list(LAYERS)), st.sampled_from(list(WRAPPERS))), max_size=3
        ),
        st.booleans(),
    )
    def check(embedding, embedding_wrapper, layers, is_tied):
        parts = embedding, embedding_wrapper, layers, is_tied
        module = seeded(lambda: built(*parts))
        method = Recording(steps=1, burn_in=0, chains=2, compile=False)
        belief = priors.Gaussian(variance=1.0), likelihoods.Gaussian(noise_std=1.0)
        try:
            posterior = bdlrun.sample(module, (IDS, TARGETS), method, *belief)
        except UsageError as error:
            reasons = ("not the slope", "changes its own weights", "alone than in a batch")
            # A tied weight gets only part of its gradient if a layer in between passes on none.
            is_faulty = "'!" in repr(parts) or (is_tied and "without gradient" in repr(layers))
            if is_faulty and any(reason in str(error) for reason in reasons):
                return
            raise
        check_agreement(posterior, module)
        accepted.append(parts)

    check()
    assert len(accepted) > EXAMPLES / 4
