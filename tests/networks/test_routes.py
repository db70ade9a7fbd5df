"""Whatever is done to a module, every route that accepts it computes the module's own function."""

import random
import types

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from bdlrun.backends.autograd import Autograd
from bdlrun.core.network.adoption import own_copy
from bdlrun.core.network.weights import assign, inferred
from bdlrun.methods import Gibbs
from bdlrun.methods.mcmc.gibbs.choice import Trial
from tests.networks.given import LABELS, Applying, X, fit, mlp, seeded
from tests.problems import make_problem, random_dataset

WIDTH = 6


class Doubling(nn.Linear):
    def forward(self, inputs):
        return 2 * super().forward(inputs)


class Skipping(nn.Sequential):
    def __iter__(self):
        return (layer for layer in self._modules.values() if type(layer) is not nn.Tanh)


class Shifting(nn.Sequential):
    def __call__(self, inputs):
        return super().__call__(inputs + 1)


class Aliased(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.eye(WIDTH))
        self.weights = [self.weight]

    def forward(self, inputs):
        return inputs @ self.weights[0]


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(2, 2, 4, batch_first=True)

    def forward(self, inputs):
        return self.layer(inputs.unflatten(1, (-1, 2))).flatten(1)


class Recurring(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(2, WIDTH, 2, batch_first=True, dropout=0.5)

    def forward(self, inputs):
        return self.rnn(inputs.unflatten(1, (-1, 2)))[0][:, -1]


def patch_by_closure(m):
    earlier = m[2].forward
    m[2].forward = lambda inputs: inputs + earlier(inputs)


def widen(m):
    m[4].weight, m[4].bias = nn.Parameter(torch.randn(9, WIDTH)), nn.Parameter(torch.zeros(9))
    m[6].weight = nn.Parameter(torch.randn(3, 9))


def reorder(m):
    weight = m[0].weight
    del m[0].weight
    m[0].weight = weight


ALTERATIONS = {
    "hook": lambda m: m[1].register_forward_hook(lambda _, __, out: out * 0.5),
    "rare hook": lambda m: m[0].register_forward_hook(lambda _, __, out: out.clamp(max=15)),
    "pre-hook": lambda m: m.register_forward_pre_hook(lambda _, given: given[0].abs()),
    "patched": lambda m: setattr(
        m[2], "forward", types.MethodType(lambda s, x: x + nn.Linear.forward(s, x), m[2])
    ),
    "closure": patch_by_closure,
    "subclass": lambda m: setattr(m[0], "__class__", Doubling),
    "iterates otherwise": lambda m: setattr(m, "__class__", Skipping),
    "is called otherwise": lambda m: setattr(m, "__class__", Shifting),
    "tied": lambda m: setattr(m[2], "bias", m[0].bias),
    "used twice": lambda m: m.__setitem__(3, nn.Sequential(m[2], nn.Tanh())),
    "pruned": lambda m: prune.random_unstructured(m[6], "bias", 1),
    "reparametrised": lambda m: parametrizations.weight_norm(m[4]),
    "widened": widen,
    "reordered": reorder,
    "frozen body": lambda m: m[0].requires_grad_(False),
    "frozen bias": lambda m: m[4].bias.requires_grad_(False),
    "other slope": lambda m: m.__setitem__(5, nn.LeakyReLU(0.2)),
    "in place": lambda m: m.__setitem__(3, Applying(lambda x: x.mul_(2))),
    "stops the gradient": lambda m: m.__setitem__(3, Applying(lambda x: (x + x.detach()) / 2)),
    "branches on values": lambda m: m.__setitem__(
        1, Applying(lambda x: x if x.isnan().any() else -x)
    ),
    "alias": lambda m: m.__setitem__(3, Aliased()),
    "attention": lambda m: m.__setitem__(3, Attending()),
    "recurrent": lambda m: m.__setitem__(3, Recurring()),
    "batch norm": lambda m: m.__setitem__(1, nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Dropout())),
}


def altered(names):
    layers = [nn.Linear(5, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)]
    module = nn.Sequential(
        *(m for layer in layers for m in (layer, nn.Tanh())), nn.Linear(WIDTH, 3)
    )
    for name in sorted(names, key=lambda name: name != "widened"):
        ALTERATIONS[name](module)
    return module.eval()


def own_pass(module, theta, dataset):
    """By the user's own object, and nothing of bdlrun's."""
    parameters = list(inferred(module).values())
    assign(parameters, theta)
    outputs = module(torch.from_numpy(dataset.train.inputs))
    total = -nn.functional.cross_entropy(
        outputs, torch.from_numpy(dataset.train.targets), reduction="sum"
    )
    pieces = torch.autograd.grad(total, parameters, materialize_grads=True)
    return outputs.detach(), total.detach().double(), torch.cat([p.flatten() for p in pieces])


def combinations(count):
    rng = random.Random(0)
    return [rng.sample(sorted(ALTERATIONS), rng.randint(2, 3)) for _ in range(count)]


@pytest.mark.parametrize(
    "names", [[], *([n] for n in ALTERATIONS), *combinations(30)], ids="+".join
)
def test_every_route_agrees_with_the_modules_own_pass(names):
    module, dataset = seeded(lambda: altered(names)), random_dataset(rows=30)
    problem = make_problem(dataset, own_copy(module))
    theta = torch.randn(3, problem.size, generator=torch.Generator().manual_seed(0))
    theta[2] *= 6 if names == ["rare hook"] else 0.5
    found = [own_pass(module, each, dataset) for each in theta]
    outputs, totals, gradients = map(torch.stack, zip(*found, strict=True))
    close = {"rtol": 2e-3, "atol": 2e-3}

    torch.testing.assert_close(problem.network.outputs(theta, problem.inputs), outputs, **close)
    rows = torch.arange(30).expand(3, -1)
    for route in (problem.gradients(30).route, Autograd(problem, 3), Autograd(problem, 1)):
        for result in (
            route.on_all_rows(theta),
            route.on_batch(theta, rows, problem.targets[rows]),
        ):
            torch.testing.assert_close(result, (totals, gradients), **close)
    for engine in ("auto", "torch"):
        gibbs = Gibbs(blocking="layers", engine=engine).bind(problem, 0)
        sweep = gibbs.sweeper.sweep(*Trial.draw(gibbs.rule))
        expected = torch.stack([own_pass(module, each, dataset)[1] for each in sweep.theta])
        torch.testing.assert_close(sweep.log_likelihood, expected, **close)


@pytest.mark.parametrize("names", [[], ["widened"], ["frozen body"]], ids="+".join)
def test_what_is_still_an_mlp_keeps_its_kernel(names):
    problem = make_problem(random_dataset(), seeded(lambda: altered(names)))
    assert problem.gradients(30).route.description == "compiled MLP kernel"
    assert problem.network.declined == {}


@pytest.mark.parametrize("method", ["map", "gibbs"])
def test_a_patch_of_torch_itself_is_noticed_and_the_record_says_why(monkeypatch, method):
    monkeypatch.setattr(nn.Tanh, "forward", lambda _, inputs: inputs.sin())
    result = fit(mlp(), X, LABELS, f"method={method}", *["method.sweeps=4"] * (method == "gibbs"))
    assert "compiled" not in result.record["attempts"][0]["execution"]
    reason = "The compiled kernel is not used, because its outputs differ from the module's own."
    assert reason in result.record["notes"]
