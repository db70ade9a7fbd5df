"""A module's gradient, what a call does to its weights, and which of them reach the outputs."""

import logging

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import bdlrun
from bdlrun import likelihoods, methods, priors
from bdlrun.errors import UsageError
from bdlrun.given_data import builder_for, read_rows
from bdlrun.settings.conf_folder import named_class
from tests.networks.given import QUIET, VALUES, Applying, X, codes, mlp, seeded, set_up
from tests.problems import BRIEF

pytestmark = pytest.mark.filterwarnings("ignore::bdlrun.errors.InferenceWarning")
PRIOR, NOISE = priors.Gaussian(variance=1.0), likelihoods.Gaussian(noise_std=0.3)
BELIEF = ("prior.variance=1", "likelihood.noise_std=0.3")
LAPLACE = methods.Laplace(budget=150, chains=1, draws=2000, batch_size=None, arrival="extra")
MASK = torch.tensor([1.0, 0.0, 1.0, 1.0])
IDS = seeded(
    lambda: torch.randint(1, 6, (120, 6)) * (torch.arange(6) < torch.randint(1, 7, (120, 1)))
)
COUNTS = nn.functional.one_hot(IDS, 6).sum(1).float()
SUMS = COUNTS[:, 1:] @ torch.linspace(-1, 1, 5) + 0.3 * X[:, 0]


def sample(module, inputs=X, targets=VALUES, method=None):
    method = method or methods.MAP(epochs=1)
    return bdlrun.sample(module, (inputs, targets), method, PRIOR, NOISE, start="fresh")


def notes(posterior, code):
    return " ".join(note.text for note in posterior.notes if note.code == code)


def assert_exact(theta, design, targets):
    """Compares draws with the closed form of Bayesian linear regression."""
    design = design.double()
    covariance = torch.linalg.inv(design.T @ design / 0.09 + torch.eye(design.shape[1]))
    mean, std = covariance @ design.T @ targets.double() / 0.09, covariance.diag().sqrt()
    assert ((theta.mean(0) - mean) / std).abs().max() < 0.35
    np.testing.assert_allclose(theta.std(0) / std, 1, atol=0.2)


class Bag(nn.Module):
    def __init__(self, padding_idx=0, **options):
        super().__init__()
        self.words = nn.Embedding(6, 1, padding_idx=padding_idx, **options)

    def forward(self, ids):
        return self.words(ids).sum(1)


class FunctionalBag(Bag):
    def forward(self, ids):
        return nn.functional.embedding(ids, self.words.weight, padding_idx=-6).sum(1)


def pruned_bag():
    prune.identity((module := Bag()).words, "weight")
    return module


class Masked(nn.Linear):
    def __init__(self, change):
        super().__init__(4, 1, bias=False)
        self.change = change

    def forward(self, inputs):
        self.change(self.weight)
        return super().forward(inputs)


def masked_by_a_hook():
    layer = nn.Linear(4, 1, bias=False)
    layer.weight.data *= MASK
    layer.weight.register_hook(lambda gradient: gradient * MASK)
    return layer


@pytest.mark.parametrize("build", [Bag, FunctionalBag, pruned_bag])
def test_a_padding_row_is_held_and_the_other_rows_have_the_exact_posterior(build):
    posterior = sample(build(), IDS, SUMS, LAPLACE)
    assert "Row 0 of words.weight" in notes(posterior, "held_values")
    assert not posterior.theta[:, 0].any()
    assert_exact(posterior.theta[:, 1:], COUNTS[:, 1:], SUMS)


@pytest.mark.parametrize(
    "build",
    [
        lambda: Masked(lambda weight: weight.data.mul_(MASK)),
        lambda: Masked(torch.no_grad()(lambda weight: weight.masked_fill_(MASK == 0, 0))),
        lambda: Masked(lambda weight: setattr(weight, "data", weight.data * MASK)),
        masked_by_a_hook,
    ],
)
def test_a_masked_weight_is_held_and_the_others_have_the_exact_posterior(build):
    posterior = sample(build(), method=LAPLACE)
    assert "1 weight of weight" in notes(posterior, "held_values")
    assert not posterior.theta[:, 1].any()
    assert_exact(posterior.theta[:, MASK == 1], X[:, MASK == 1], VALUES)


def test_a_kernel_does_not_compute_past_one_held_weight():
    module = mlp(1)
    module[0].bias.register_hook(lambda gradient: gradient * (torch.arange(8) > 0))
    posterior = sample(module)
    assert posterior.theta[0, 32] == module[0].bias[0]
    assert "some weights are held fixed" in notes(posterior, "slower_route")


@pytest.mark.parametrize("kind", BRIEF)
def test_every_method_holds_a_padding_row_at_its_given_value(kind, tmp_path):
    module = Bag()
    module.words.weight.data[0] = 0.25
    posterior = sample(module, IDS[:30], SUMS[:30], named_class("method", kind)(**BRIEF[kind]))
    posterior.save(tmp_path / "saved")
    for one in (posterior, bdlrun.load(tmp_path / "saved", module=module)):
        assert (one.theta[:, 0] == 0.25).all()
        expected = (one.theta @ COUNTS.T)[..., None]
        torch.testing.assert_close(one(IDS), expected, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(one.draw(-1)(IDS), expected[-1], atol=1e-4, rtol=1e-4)


def test_padding_is_held_even_if_no_training_row_has_any():
    posterior = sample(Bag(), IDS.clamp(min=1), SUMS, methods.AE(budget=3, epochs=1))
    assert not posterior(torch.zeros_like(IDS)).any()


def test_a_run_holds_the_padding_row_and_says_so():
    keys = (*QUIET, *BELIEF, "method=ae", "method.budget=3", "method.epochs=1")
    result = bdlrun.fit(Bag(), {"ids": IDS}, SUMS, *keys, test=({"ids": IDS}, SUMS))
    posterior = bdlrun.load(result, module=Bag())
    assert "held_values" in codes(result, "note")
    assert not posterior.state_dict_of(posterior.theta[0])["words.weight"][0].any()
    predicted = posterior({"ids": IDS}).mean(0)[:, 0]
    np.testing.assert_allclose(predicted, result.predictions()["mean"], atol=1e-4)


class MaskingBag(Bag):
    def forward(self, ids):
        return (self.words(ids) * (ids[..., None] > 0)).sum(1)


@pytest.mark.parametrize(("build", "matters"), [(Bag, True), (MaskingBag, False)])
def test_a_held_value_is_part_of_the_identity_only_if_it_matters(build, matters):
    modules = build(), build()
    modules[1].words.weight.data[0] = 1
    first, second = (set_up(m, {"ids": IDS}, SUMS, *BELIEF).identity for m in modules)
    assert (first["model_digest"] != second["model_digest"]) == matters


@pytest.mark.parametrize(
    ("module", "inputs"),
    [
        (Masked(lambda weight: weight.data.clamp_(min=0)), X),
        (Masked(lambda weight: weight.data.clamp_(-5, 5)), X),
        (Masked(lambda weight: weight.data.clamp_(100, 200)), X),
        (Masked(lambda weight: weight.data.mul_(0.99)), X),
        (Masked(lambda weight: weight.data.mul_(weight.abs() > 0.01)), X),
        (Bag(None, max_norm=2.0), IDS),
    ],
)
def test_any_other_change_of_the_weights_is_refused(module, inputs):
    with pytest.raises(UsageError, match=r"changes its own weights, in (words\.)?weight"):
        sample(module, inputs)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        return values.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


WRONG = {
    "straight through": lambda x: x + (x.sign() - x).detach(),
    "straight through in float32": lambda x: x + ((x > 0).float() - x.float()).detach(),
    "rounding": lambda x: x + ((127 * x).round() / 127 - x).detach(),
    "partial detach": lambda x: x * x.detach().sigmoid(),
    "own backward": Reversed.apply,
    "only beyond a clamp": lambda x: x + (x.clamp(-2, 2) - x).detach(),
}
RIGHT = {
    "kinks": lambda x: x.abs().clamp(max=1).relu(),
    "a tie at a kink": lambda x: torch.maximum(x, x) + (0 * x).relu(),
    "a harmless detach": lambda x: (x - x.amax(1, keepdim=True).detach()).softmax(1),
    "a sawtooth": lambda x: (100 * x).frac(),
    "fast oscillation": lambda x: (1e4 * x).sin(),
    "a large offset": lambda x: (x.float() + 1e3) - 1e3,
    "float32": lambda x: x.float().tanh(),
    "bfloat16 inside": lambda x: x.bfloat16().tanh().to(x.dtype),
    "dead units": lambda x: (x - 3).relu(),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_gradient_that_is_not_the_slope_is_refused(name):
    with pytest.raises(UsageError, match=r"gradient in 0\.(weight|bias) is not the slope"):
        sample(mlp(1, lambda: Applying(WRONG[name])))


def test_a_run_refuses_it_too_and_both_remedies_work():
    module = mlp(1, lambda: Applying(WRONG["straight through"]))
    with pytest.raises(UsageError, match="not the slope"):
        set_up(module, X, VALUES, *BELIEF)
    assert len(sample(module, method=methods.Gibbs(**BRIEF["gibbs"])))
    module[0].requires_grad_(False)
    assert len(sample(module))


@pytest.mark.parametrize("name", RIGHT)
def test_kinks_and_rounding_raise_no_alarm(name):
    posterior = sample(mlp(1, lambda: Applying(RIGHT[name])))
    assert not notes(posterior, "unused_parameters")


def test_a_chaotic_network_raises_no_alarm():
    stretching = (Applying(lambda x: (37 * x).frac()) for _ in range(8))
    assert len(sample(nn.Sequential(nn.PReLU(4), *stretching, nn.Linear(4, 1))))


def test_an_unused_parameter_is_named(caplog):
    module = nn.Linear(4, 1)
    module.spare = nn.Linear(2, 2)
    with caplog.at_level(logging.WARNING):
        posterior = sample(module)
    assert "reaches spare.weight, spare.bias from" in notes(posterior, "unused_parameters")
    assert "spare.weight" in caplog.text


class Mixture(nn.Module):
    """Each row goes to one expert, so a few rows leave most of them out of the graph."""

    def __init__(self, weighs):
        super().__init__()
        self.router, self.weighs = nn.Linear(4, 8, bias=False), weighs
        self.router.weight.data = torch.cat([torch.eye(4), -torch.eye(4)])
        self.experts = nn.ModuleList(nn.Linear(4, 1) for _ in range(8))

    def forward(self, inputs):
        weights, choices = self.router(inputs).softmax(1).max(1)
        outputs = inputs.new_zeros(len(inputs), 1)
        for choice in choices.unique().tolist():
            outputs[choices == choice] = self.experts[choice](inputs[choices == choice])
        return outputs * weights[:, None] if self.weighs else outputs


@pytest.mark.parametrize("weighs", [True, False])
def test_experts_that_a_few_rows_miss_are_inferred_without_alarm(weighs):
    posterior = sample(Mixture(weighs))
    assert posterior.theta.shape[1] == 8 * 5 + 32 * weighs
    assert not notes(posterior, "unused_parameters")
    assert bool(notes(posterior, "inferred")) != weighs


class Adapted(nn.Module):
    """An adapter that folds itself into a frozen weight in eval mode."""

    def __init__(self):
        super().__init__()
        self.register_buffer("base", torch.ones(1, 4))
        self.down, self.up = nn.Parameter(torch.randn(1, 4)), nn.Parameter(torch.zeros(1, 1))
        self.is_folded = False

    def train(self, mode=True):
        if mode == self.is_folded:
            self.base += (-1 if mode else 1) * (self.up @ self.down).detach()
            self.is_folded = not mode
        return super().train(mode)

    def forward(self, inputs):
        return inputs @ (self.base if self.is_folded else self.base + self.up @ self.down).T


@pytest.mark.parametrize("head", [nn.Identity(), nn.Linear(1, 1)])
def test_an_adapter_that_merges_in_eval_mode_is_refused(head):
    with pytest.raises(UsageError, match=r"reads 0\.down, 0\.up only when it is switched to eval"):
        sample(nn.Sequential(Adapted(), head))


def test_a_hook_that_marks_values_for_a_gradient_changes_nothing():
    words = nn.Embedding(6, 2).requires_grad_(False)
    design = words(IDS[:, 0])
    words.register_forward_hook(lambda layer, inputs, outputs: outputs.requires_grad_())
    module = nn.Sequential(words, nn.Flatten(), nn.Linear(2, 1, bias=False))
    assert_exact(sample(module, IDS[:, :1], SUMS, LAPLACE).theta, design, SUMS)


def test_a_step_that_stops_every_gradient_is_no_unused_parameter():
    with pytest.raises(UsageError, match=r"gradient in 0\.(weight|bias) is not the slope"):
        sample(mlp(1, lambda: Applying(lambda values: (127 * values).round() / 127)))


@pytest.mark.parametrize("seed", range(8))
def test_units_that_are_dead_at_most_weights_are_no_step(seed):
    torch.manual_seed(seed)
    layers = (layer for _ in range(40) for layer in (nn.Linear(4, 4), nn.ReLU()))
    module, rows = (
        nn.Sequential(*layers, nn.Linear(4, 1)),
        read_rows((torch.randn(60, 4), torch.randn(60)))[0],
    )
    assert builder_for(module, rows, None, None, "auto", "cpu").model.wrong_gradient is None


def test_weights_may_lie_in_memory_with_their_channels_last():
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(16, 1))
    pictures, method = torch.randn(20, 3, 4, 4), methods.MAP(epochs=3)
    plain, last = (
        bdlrun.sample(
            module.to(memory_format=layout),
            (pictures, torch.ones(20).cumsum(0)),
            method,
            priors.Gaussian(),
        )(pictures)
        for layout in (torch.contiguous_format, torch.channels_last)
    )
    torch.testing.assert_close(last, plain, rtol=1e-3, atol=1e-3)
