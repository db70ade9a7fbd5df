import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import distributions as td
from torch import nn

import bdlrun
from bdlrun import likelihoods, methods, priors, sampling
from bdlrun.cli.composition import compose_config
from bdlrun.errors import InferenceWarning, UsageError
from bdlrun.settings.conf_folder import method_class
from tests.problems import BRIEF, LinearRegression

pytestmark = pytest.mark.filterwarnings("ignore::bdlrun.errors.InferenceWarning")
X = torch.arange(90.0).sin().view(30, 3)
VALUES, LABELS = X.sum(1), (X[:, 0] > 0).long()
QUICK = methods.AE(budget=4, epochs=2)
CLOSED_FORM = """
import sys, numpy as np, torch, bdlrun
x, y = (torch.from_numpy(each) for each in np.load(sys.argv[1]).values())
known = bdlrun.priors.Gaussian(variance=0.5), bdlrun.likelihoods.Gaussian(noise_std=1.0)
hmc = bdlrun.methods.HMC(iterations=500, warmup=150, chains=16, leapfrog_steps=3)
laplace = bdlrun.methods.Laplace(usual_budget=200, chains=16, draws=350)
draws = [bdlrun.sample(torch.nn.Linear(3, 1), (x, y), m, *known).theta for m in (hmc, laplace)]
np.save(sys.argv[2], torch.stack(draws))
assert not {"hydra", "omegaconf", "bdlrun.settings", "bdlrun.runs"} & set(sys.modules)
"""


def network(outputs=1):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, outputs))


def test_hmc_and_laplace_give_the_closed_form_with_no_hydra_and_no_file(tmp_path):
    linear, empty = LinearRegression.make(), tmp_path / "empty"
    rows, files = linear.problem.dataset.train, (tmp_path / "rows.npz", tmp_path / "draws.npy")
    np.savez(files[0], rows.inputs, rows.targets)
    empty.mkdir()
    subprocess.run([sys.executable, "-c", CLOSED_FORM, *files], cwd=empty, check=True)
    assert not list(empty.iterdir())
    for draws in np.load(files[1]).reshape(2, 16, -1, 4):
        assert linear.worst_error(draws) < 4 < linear.worst_error(draws, 1.5 * linear.covariance)


@pytest.mark.parametrize("kind", BRIEF)
def test_the_command_makes_the_same_draws(kind, tmp_path):
    chosen = {
        "method": method_class(kind)(**BRIEF[kind]),
        "prior": priors.Gaussian(variance=0.7),
        "likelihood": likelihoods.Gaussian(noise_std=0.5),
    }
    ours = bdlrun.sample(network(), (X, VALUES), seed=3, **chosen)
    keys = ["dataset.standardize=false", "seed=3", "reference=none", "report.enabled=false"]
    result = bdlrun.fit(
        network(), X, VALUES, *keys, f"run_dir={tmp_path}", test=(X, VALUES), **chosen
    )
    theirs = bdlrun.load(result, module=network())
    assert isinstance(theirs, bdlrun.Posterior)
    assert torch.equal(ours.theta, theirs.theta)
    assert ours.diagnostics["passes"] == result.metrics["passes"]
    np.testing.assert_allclose(ours.predictive(X).mean, result.predictions()["mean"], atol=1e-5)


def test_what_is_left_out_is_as_for_fit(monkeypatch):
    def stop(problem, prior, *_, **__):
        raise KeyboardInterrupt(prior)

    config = compose_config(["dataset=arrays", "dataset.path=x.npz"])
    assert config.method == methods.Auto()
    assert "chosen_method" in dict(bdlrun.sample(network(), (X, VALUES)).notes)
    monkeypatch.setattr(methods.empirical_bayes, "fit", stop)
    with pytest.raises(KeyboardInterrupt) as found:
        bdlrun.sample(network(), (X, VALUES))
    assert found.value.args == (config.prior,)


def test_the_module_the_data_the_method_and_the_generator_are_left_alone():
    module, method, inputs = network().train(), methods.SGLD(**BRIEF["sgld"]), X.clone()
    before, keys, generator = network().state_dict(), dict(vars(method)), torch.get_rng_state()
    bdlrun.sample(module, (inputs, VALUES), method).double()
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert module.training
    assert all(tensor.requires_grad and tensor.grad is None for tensor in module.parameters())
    assert (vars(method), torch.equal(inputs, X)) == (keys, True)
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize(
    ("targets", "outputs", "kind", "noise"),
    [
        (LABELS, 2, "categorical", None),
        (LABELS.float(), 5, "categorical", None),
        (LABELS.bool()[:, None], 1, "bernoulli", None),
        (X > 0, 3, "bernoulli", None),
        (VALUES.double().numpy(), 1, "gaussian", "shared"),
        (VALUES, 2, "gaussian", None),
        (X[:, :2], 2, "gaussian", "shared"),
    ],
)
def test_the_likelihood_follows_the_targets_and_the_outputs(targets, outputs, kind, noise):
    posterior = bdlrun.sample(network(outputs), (X, targets), QUICK)
    each = posterior.likelihood.of_one_target
    assert (each.kind, each.noise_std, posterior(X).shape) == (kind, noise, (2, 30, outputs))
    log_probs = posterior.predictive(X).log_prob(targets)
    assert log_probs.shape == ((30, 3) if outputs == 3 else (30,))
    assert log_probs.isfinite().all()


def test_several_classes_keep_their_meaning_as_one_hot_rows_and_as_several_targets():
    labels = torch.arange(30) % 3
    plain, one_hot = (
        bdlrun.sample(network(3), (X, y), QUICK) for y in (labels, torch.eye(3)[labels])
    )
    assert torch.equal(plain.theta, one_hot.theta)
    both = X, torch.stack([labels, labels.roll(1)], 1)
    several = bdlrun.sample(network(6), both, QUICK, likelihood=likelihoods.Categorical())
    assert several.predictive(X).probs.shape == (30, 2, 3)


def test_a_distribution_and_a_function_serve_as_the_built_in_ones():
    laplace = priors.Laplace(variance=2 * 0.3**2), likelihoods.Categorical()
    own = td.Laplace(0.0, 0.3), lambda outputs: td.Categorical(logits=outputs)
    method = methods.MAP(epochs=5)
    found = [bdlrun.sample(network(2), (X, LABELS), method, *each) for each in (laplace, own)]
    torch.testing.assert_close(*(each.predictive(X).probs for each in found), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"data": X}, "must be a pair"),
        ({"data": (X, VALUES[1:])}, r"shape \[30, 3\], and the targets \[29\]"),
        ({"data": (X.index_fill(0, torch.tensor(4), torch.nan), VALUES)}, "Row 4 of the inputs"),
        ({"data": (X, ["a"] * 30)}, "array of numbers"),
        ({"data": (X, torch.zeros(30))}, "a class or a quantity"),
        ({"data": (X, LABELS + 1)}, "number them from 0"),
        ({"data": (X[:, :2], VALUES)}, "Running the model"),
        ({"likelihood": likelihoods.Gaussian()}, "give it a noise_std"),
        ({"likelihood": likelihoods.Poisson()}, "cannot give the target"),
        ({"likelihood": likelihoods.Bernoulli()}, "a class from 0 to 1"),
        ({"likelihood": likelihoods.Gaussian}, "must be an object"),
        ({"module": nn.Sequential(network(), nn.Sigmoid()), "data": (X, LABELS)}, "logits"),
        ({"method": "hmc"}, "HMC()"),
        ({"prior": 1.0}, "must be an object"),
        ({"start": "old"}, "fresh, weights or"),
        ({"seed": -1}, "seed=-1"),
        ({"max_bytes": 10}, "holds no draw"),
    ],
)
def test_a_mistake_is_explained(arguments, words):
    with pytest.raises(UsageError, match=words):
        bdlrun.sample(**{"module": network(), "data": (X, VALUES), "method": QUICK} | arguments)


def test_draws_are_thinned_evenly_to_fit():
    method = methods.MCLMC(budget=202, chains=2, warmup=0.2)
    whole, thinned = (
        bdlrun.sample(network(), (X, VALUES), method, max_bytes=size) for size in (10**6, 88 * 20)
    )
    assert (len(whole), thinned.chains) == (160, [0] * 10 + [1] * 10)
    assert torch.equal(thinned.theta, whole.theta[7::8])


def test_progress_and_doubts_are_reported(capsys, monkeypatch):
    seen, method = [], methods.HMC(iterations=16, leapfrog_steps=2, arrival="none")
    with pytest.warns(InferenceWarning, match="chains disagree"):
        posterior = bdlrun.sample(network(), (X, VALUES), method, callback=seen.append)
    assert [(each.work, each.total) for each in seen] == [(n, 16) for n in range(1, 17)]
    assert (seen[-1].draws, seen[-1].passes) == (48, posterior.diagnostics["passes"])
    assert posterior.diagnostics["rhat_predictions"] > 1.05
    assert "high_rhat" in dict(posterior.warnings)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(sampling, "_SECONDS_BEFORE_A_BAR", 0)
    bdlrun.sample(network(), (X, VALUES), method)
    assert "16/16" in capsys.readouterr().err


@dataclass(kw_only=True)
class Still(methods.MarkovChain):
    def first_state(self):
        return self.problem.initial(self.seed, range(self.chains))

    def transition(self, theta):
        return theta, theta


def test_chains_start_from_an_earlier_posterior_with_its_prior_and_likelihood():
    chosen = priors.Laplace(), likelihoods.StudentT(noise_std=0.3)
    first = bdlrun.sample(
        network(), (X[:9], VALUES[:9]), methods.MCLMC(budget=40, chains=2), *chosen
    )
    second = bdlrun.sample(network(), (X, VALUES), Still(steps=1, chains=3), start=first)
    assert torch.equal(second.theta[:2], first.theta[[len(first) // 2 - 1, -1]])
    assert (second.origin.prior, second.likelihood) == chosen
    with pytest.raises(UsageError, match="other parameters"):
        bdlrun.sample(nn.Linear(3, 1), (X, VALUES), QUICK, start=first)


def test_trained_weights_are_kept_unless_told_otherwise():
    trained = bdlrun.sample(network(), (X, VALUES), methods.MAP(usual_epochs=50)).draw(0)
    weights = nn.utils.parameters_to_vector(trained.parameters())
    kept, fresh = (
        bdlrun.sample(trained, (X, VALUES), Still(steps=1), start=start).theta[0, :-1]
        for start in (None, "fresh")
    )
    assert (torch.equal(kept, weights), torch.equal(fresh, weights)) == (True, False)


def test_the_fast_gradient_of_an_own_method_is_that_of_the_log_posterior():
    problem = LinearRegression.make().problem
    theta = problem.from_prior(0, "test", range(3)).requires_grad_()
    expected = problem.log_posterior(theta)
    value, gradient = problem.value_and_gradient(theta)
    assert "kernel" in problem._gradient_function.route.description
    torch.testing.assert_close(value, expected.detach(), rtol=1e-5, atol=0)
    torch.testing.assert_close(gradient, torch.autograd.grad(expected.sum(), theta)[0])
    halves = [problem.value_and_gradient(theta, rows) for rows in torch.arange(12).split(6)]
    torch.testing.assert_close((halves[0][1] + halves[1][1]) / 2, gradient)
    assert problem.rows_seen == 3 * 3 * 12
    with pytest.raises(IndexError):
        problem.value_and_gradient(theta, [12])


def test_an_object_takes_a_budget_as_its_name_does():
    for kind in BRIEF:
        named = compose_config([f"method={kind}", "+every_method.budget=3000"]).method
        assert method_class(kind)().with_budget(3000) == named
    (changed := methods.SGLD()).burn_in = 7
    assert changed.with_budget(3000) == methods.SGLD(budget=3000, burn_in=7)


def test_arguments_may_be_written_as_python_users_write_them():
    method = methods.SGLD(budget=2e3, chains=np.int64(4), temperature=1, optimizer={"lr": 0.1})
    assert method == methods.SGLD(budget=2000, chains=4, optimizer=methods.Adam(lr=0.1))
    assert (type(method.budget), type(method.chains)) == (int, int)
    with pytest.raises(UsageError, match=r"method\.budget=2\.5 is not valid"):
        methods.SGLD(budget=2.5)
