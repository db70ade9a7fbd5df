"""Networks whose weights are worth keeping."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import bdlrun as api
from bdlrun.core.network.weights import last_layer
from bdlrun.errors import UsageError
from bdlrun.given_weights import has_trained_matrix
from bdlrun.settings.conf_folder import method_class
from tests.networks.given import (
    LABELS,
    VALUES,
    X,
    codes,
    fit,
    mlp,
    own_probabilities,
    seeded,
    set_up,
    trained,
)
from tests.problems import BRIEF, make_problem, random_dataset

RAW = 3 * X + 5
STILL = {
    "optimizer": "method.optimizer.lr=1e-7 method.optimizer.final_lr=0",
    "short_optimizer": "method.short_optimizer.lr=1e-7 method.short_optimizer.final_lr=0",
    "lr": "method.lr=1e-9",
    "proposal_variance": "method.proposal_variance=1e-12",
    "step_size": "method.step_size=1e-7",
}


@pytest.mark.parametrize("method", BRIEF)
def test_every_method_starts_from_the_weights_on_their_own_scale(method):
    module, keys = trained(mlp(), RAW, LABELS), vars(method_class(method)())
    brief = [f"method.{key}={value}" for key, value in BRIEF[method].items()]
    still = [each for key in STILL if key in keys for each in STILL[key].split()]
    if "draws" in keys or not still:  # it spreads as far as the prior lets it, however short
        still += ["prior.mean=weights", "prior.variance=1e-7"]
    result = fit(module, RAW, LABELS, f"method={method}", *brief, *still, "model.start=weights")
    expected = module(RAW).softmax(1).detach()
    np.testing.assert_allclose(result.predictions()["probs"], expected, atol=0.01)


def test_kept_weights_keep_the_targets_scale_and_a_fresh_head_does_not():
    module, targets = trained(mlp(1), RAW, 3 + VALUES), 3 + VALUES
    own = ("likelihood.noise_std=0.3", *STILL["optimizer"].split())
    result = fit(module, RAW, targets, "model.start=weights", *own)
    np.testing.assert_allclose(result.predictions()["mean"], module(RAW)[:, 0].detach(), atol=1e-3)
    head = api.load(
        fit(module, RAW, targets, "model.infer=last_layer", "model.start=fresh", *own),
        module=module,
    )
    assert (head.preprocessor.input_scaling.std, head.preprocessor.target_scaling.mean) == (
        1,
        pytest.approx(targets.mean()),
    )
    asked = fit(module, RAW, targets, "model.start=weights", "dataset.standardize=true", *own)
    assert api.load(asked, module=module).preprocessor.input_scaling.mean.shape == (4,)


@pytest.mark.parametrize("targets", [LABELS, VALUES], ids=["classes", "values"])
def test_trained_weights_are_kept_unless_a_fresh_start_is_asked_for(targets):
    module = trained(mlp(2 if targets.is_floating_point() else 3), RAW, targets)
    kept, fresh = (set_up(module, RAW, targets, *keys) for keys in ((), ("model.start=fresh",)))
    given = nn.utils.parameters_to_vector(module.parameters())
    assert torch.equal(kept.problem.initial(0, range(2)), torch.stack([given, given]))
    assert (kept.settled["model"].start, kept.settled["dataset"].standardize) == (
        "weights",
        False if targets.is_floating_point() else "targets",
    )
    assert (fresh.problem.network.kept, fresh.settled["dataset"].standardize) == (set(), True)


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("hidden", [0, 16])
def test_fresh_weights_that_fit_by_luck_are_not_kept(width, hidden):
    def build():
        layers = [nn.Linear(width, hidden), nn.Tanh()] if hidden else []
        module = nn.Sequential(*layers, nn.Linear(hidden or width, 1, bias=False))
        nn.init.normal_(module[-1].weight, std=(hidden or width) ** -0.5)
        return module

    inputs, targets = X[:, :width], X[:, :width].mean(1) * width**0.5 + 0.5 * X[:, 3]
    modules = [seeded(build, seed) for seed in range(10)]
    luckiest = min(modules, key=lambda each: (each(inputs)[:, 0] - targets).square().sum())
    setup = set_up(luckiest, inputs, targets, "likelihood.noise_std=0.5")
    assert not torch.equal(*setup.problem.initial(0, range(2)))
    assert setup.settled["dataset"].standardize is True


@pytest.mark.parametrize(
    "initialise",
    [
        nn.init.normal_,
        nn.init.uniform_,
        nn.init.orthogonal_,
        nn.init.eye_,
        nn.init.ones_,
        lambda weight: weight.data.normal_().tril_(),
        lambda weight: weight.data.normal_()[0].zero_(),
    ],
)
def test_no_initialisation_is_taken_for_training(initialise):
    layers = nn.ModuleList(nn.Linear(*shape) for shape in ((300, 5), (2, 64), (128, 128)))
    seeded(lambda: [initialise(layer.weight) for layer in layers])
    assert not has_trained_matrix(layers)


@pytest.mark.parametrize("start", ["auto", "weights"])
@pytest.mark.parametrize("standardize", ["true", "false", "inputs", "targets"])
def test_going_on_from_a_runs_weights_keeps_its_scale(standardize, start):
    targets, noise = 5 + 3 * VALUES, "likelihood.noise_std=0.2"
    first = set_up(mlp(1), RAW, targets, noise, f"dataset.standardize={standardize}").problem
    module = trained(mlp(1), first.inputs, first.targets)
    second = set_up(module, RAW, targets, noise, f"model.start={start}").problem
    assert second.network.kept
    assert torch.equal(second.inputs, first.inputs)
    assert torch.equal(second.targets, first.targets)


class Branching(nn.Module):
    """Its head has a function between its layers, and comes first among its attributes."""

    def __init__(self):
        super().__init__()
        self.out, self.hidden, self.body = nn.Linear(6, 3), nn.Linear(8, 6), mlp(8)

    def forward(self, inputs):
        return self.out(self.hidden(self.body(inputs).relu()).sin()).log_softmax(1)


class Residual(Branching):
    def forward(self, inputs):
        return super().forward(inputs) + inputs[:, :3]


@pytest.mark.parametrize(
    ("build", "infer", "names", "is_cached"),
    [
        (mlp, "last_layer", ["2.weight", "2.bias"], True),
        (Branching, "last_layer", ["out.weight", "out.bias"], True),
        (Branching, "[hidden,'*ut.weight']", ["out.weight", "hidden.weight", "hidden.bias"], True),
        (Residual, "out", ["out.weight", "out.bias"], False),
    ],
)
def test_some_weights_are_inferred_and_the_rest_kept(build, infer, names, is_cached):
    module = seeded(build)
    result = fit(module, X, LABELS, f"model.infer={infer}")
    posterior = api.load(result, module=module)
    assert [slot.name for slot in posterior.network.slots] == names
    assert (posterior.network.body is not None) == is_cached
    assert ("slower_route" in codes(result, "note")) != is_cached
    np.testing.assert_allclose(
        result.predictions()["probs"], own_probabilities(result, module), atol=1e-5
    )


def test_a_frozen_body_is_run_once_and_the_head_gets_the_kernel():
    module, calls = nn.Sequential(nn.Linear(5, 8), nn.GELU(), nn.Linear(8, 3)), []
    module[0].requires_grad_(False)
    module[0].register_forward_hook(lambda *_: calls.append(1))
    problem = make_problem(random_dataset(), module)
    calls.clear()
    gradients = problem.gradients(40)
    gradients(problem.initial(0, range(2)))
    assert (gradients.route.description, calls) == ("compiled MLP kernel", [])


def test_both_of_two_heads_are_the_last_layer():
    class TwoHeads(nn.Module):
        def __init__(self):
            super().__init__()
            self.mean, self.body, self.std = nn.Linear(3, 1, False), mlp(), nn.Linear(3, 1, False)

        def forward(self, inputs):
            features = self.body(inputs)
            return torch.cat([self.mean(features), self.std(features)], 1)

    assert last_layer(TwoHeads(), X) == ["mean.weight", "std.weight"]


def test_a_name_that_matches_nothing_is_refused_with_the_real_ones():
    with pytest.raises(UsageError, match=r"'head'.*2\.bias, 2\.weight"):
        fit(mlp(), X, LABELS, "model.infer=[head]")


class Capped(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(5, 4).requires_grad_(False), nn.Linear(4, 3)

    def forward(self, inputs):
        return self.head(self.body(inputs)).clamp(max=500)


def test_what_follows_the_head_is_kept_though_no_check_could_see_it():
    problem = make_problem(random_dataset(), Capped())
    assert problem.network.body is not None
    assert problem.network.outputs(1e5 * problem.initial(0, [0]), problem.inputs).max() == 500


def test_the_last_layer_may_be_a_bare_matrix():
    class Cosine(Branching):
        def forward(self, inputs):
            features = self.hidden(self.body(inputs))
            return nn.functional.linear(features, nn.functional.normalize(self.out.weight))

    assert last_layer(Cosine(), X) == ["out.weight"]


WAVES = 6 * torch.rand(300, 4, generator=torch.Generator().manual_seed(1))
CRESTS = (WAVES[:, 0].mul(2).sin() > 0).long()


@pytest.fixture(scope="module")
def body():
    module = seeded(
        lambda: nn.Sequential(
            nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 8), nn.Tanh(), nn.Linear(8, 2)
        )
    )
    return trained(trained(module, WAVES, CRESTS), WAVES, CRESTS)[:4]


@pytest.mark.parametrize("how", ["no_grad", "closure"])
def test_a_body_is_kept_on_its_own_scale_however_it_is_frozen(body, how):
    class Own(nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.body = nn.Linear(8, 2), body if how == "no_grad" else None

        def forward(self, inputs):
            with torch.no_grad():
                features = (self.body or body)(inputs.float())
            return self.head(features)

    assert fit(Own(), WAVES, CRESTS, "method.epochs=30").metrics["accuracy"] > 0.9


def test_a_trained_body_under_a_new_head_is_kept_on_its_own_scale(body):
    module = seeded(lambda: nn.Sequential(body, nn.Linear(8, 2)))
    problem = set_up(module, WAVES, CRESTS).problem
    assert "0.0.weight" in problem.network.kept
    assert torch.equal(problem.inputs, WAVES)


def test_a_frozen_body_that_was_trained_on_standardised_inputs_gets_them(body):
    module = seeded(lambda: nn.Sequential(copy.deepcopy(body), nn.Linear(8, 2)))
    first = module[0][0].requires_grad_(False)
    first.bias += first.weight @ WAVES.mean(0)
    first.weight *= WAVES.std(0)
    setup = set_up(module, WAVES, CRESTS, "model.infer=last_layer")
    assert setup.settled["dataset"].standardize is True


def test_frozen_random_features_still_get_standardised_inputs():
    (module := seeded(lambda: nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 3))))[
        0
    ].requires_grad_(False)
    assert "unscaled" not in codes(fit(module, 1000 + 200 * X), "note")
