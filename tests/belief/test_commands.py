"""Priors and likelihoods through whole runs."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special, stats

import bdlrun as api
from bdlrun.cli.composition import compose_config
from bdlrun.data.published import PUBLISHED
from bdlrun.errors import UsageError
from bdlrun.experiment.assembly import assemble
from bdlrun.experiment.references.choice import choose_reference
from bdlrun.runs.result import Result
from bdlrun.settings.conf_folder import choices, method_class
from tests.problems import BRIEF, all_draws

QUIET = ["reference=none", "report.enabled=false", "threads=1"]
HMC = ["method=hmc", "method.iterations=24", "method.leapfrog_steps=6", "method.chains=2"]
PRIORS = {
    "gaussian": "prior.scaling=fan_in",
    "laplace": "prior=laplace",
    "student_t": "prior=student_t",
    "custom": "prior=custom prior.factory=own.py:cauchy",
    "bounded": "prior=custom prior.factory=own.py:box",
}
LIKELIHOODS = {
    "auto": "pair likelihood.noise_std=shared",
    "categorical": "classes likelihood=categorical",
    "bernoulli": "labels likelihood=bernoulli",
    "gaussian": "values likelihood=gaussian likelihood.noise_std=0.5",
    "student_t": "pair likelihood=student_t",
    "poisson": "counts likelihood=poisson",
    "negative_binomial": "counts likelihood=negative_binomial",
    "mixture": "counts likelihood=mixture dataset.task=regression",
    "custom": "sizes likelihood=custom likelihood.function=own.py:gamma",
}


def on(case):
    """Learning the prior would take most of the time, so its variance is given unless asked."""
    data, *keys = case.split()
    model = [] if "model=custom" in keys else ["model.hidden=[4]"]
    prior = [] if "prior.variance=" in case else ["prior.variance=0.5"]
    return ["dataset=arrays", f"dataset.path={data}.npz", *model, *prior, *QUIET, *keys]


@pytest.mark.parametrize("likelihood", choices("likelihood"))
def test_every_method_uses_or_refuses_every_prior_and_likelihood(likelihood):
    assert set(choices("prior")) <= set(PRIORS)
    # The kernels know these two likelihoods, so they meet every prior. The others take turns.
    priors = list(PRIORS.values())
    if likelihood not in ("categorical", "gaussian"):
        priors = [priors[list(LIKELIHOODS).index(likelihood) % len(priors)]]
    for prior in priors:
        case = f"{LIKELIHOODS[likelihood]} {prior} prior.variance=auto"
        problem = assemble(compose_config(on(case))).problem
        for kind, brief in BRIEF.items():
            # These need several decisions, of which one may turn. MCLMC's first steps are tiny.
            more = {
                "gibbs": {"sweeps": 6, "blocking": "nodes", "proposal_variance": 0.05},
                "smc": {"particles": 16},
                "mclmc": {"budget": 20},
            }
            settings = method_class(kind)(**brief | more.get(kind, {}))
            try:
                method = settings.bind(problem, 0)
            except UsageError as error:
                able = re.search(r"Use method=(\w+)", str(error))[1]
                method_class(able)(**BRIEF[able]).bind(problem, 0)
                continue
            # A flat prior is the same reversed. Its bounds are checked in the draws.
            is_flat = problem.prior.family.is_bounded
            draws = all_draws(method)[0]
            expected = {"likelihood"} if is_flat else {"likelihood", "prior"}
            assert asked_of(problem, method, draws) >= expected, kind
            assert not is_flat or problem.prior.log_density(torch.tensor(draws)).isfinite().all()


def asked_of(problem, method, plain):
    """Which of the two the draws depend on: each is tilted in turn, behind any kernel's back."""
    used = set()
    assert np.isfinite(plain).all()
    for name in ("prior", "likelihood"):
        real = getattr(problem, name)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(problem, name, Reversed(real))
            if not np.allclose(all_draws(method.bind(problem, 0))[0], plain, atol=1e-7):
                used.add(name)
    return used


class Reversed:
    """A prior or a likelihood that strongly prefers what the real one does not."""

    kernel_form = None

    def __init__(self, real):
        self.real = real

    def __getattr__(self, name):
        method = getattr(self.real, name)
        if name in ("log_prob", "log_ratio", "log_density"):
            return lambda *given: -30 * method(*given)
        if name == "add_gradient":
            return lambda total, theta, weight, anchors: method(total, theta, -30 * weight, anchors)
        return method


def mixture(posterior, inputs):
    """Each draw's outputs for these rows."""
    rows = posterior.network.features(inputs, posterior.preprocessor.input_scaling.apply)
    return (
        posterior.network.outputs(torch.cat([d.theta for d in posterior.draws()]), rows)
        .double()
        .numpy()
    )


@pytest.mark.parametrize(
    ("case", "of_outputs"),
    [
        ("counts likelihood=poisson", lambda o, _: stats.poisson(np.exp(o[..., 0]))),
        (
            "values likelihood=student_t likelihood.noise_std=shared",
            lambda o, s: stats.t(4, s.undo(o[..., 0]), s.std * np.exp(o[..., 1]) / np.sqrt(2)),
        ),
        (
            "values likelihood=custom likelihood.function=own.py:laplace",
            lambda o, s: stats.laplace(s.undo(o[..., 0]), s.std / 2),
        ),
        (LIKELIHOODS["custom"], lambda o, _: stats.gamma(4, scale=np.exp(o[..., 0]) / 4)),
    ],
)
def test_scores_and_intervals_are_those_of_the_true_mixture(case, of_outputs):
    result, test = api.run(*on(case), *HMC), np.load(f"{case.split()[0]}.npz")
    posterior, targets = api.load(result, trust_code=True), test["y_test"]
    components = of_outputs(
        mixture(posterior, test["x_test"]), posterior.preprocessor.target_scaling
    )
    is_count, frame = hasattr(components.dist, "pmf"), posterior.predict_frame(test["x_test"])
    log_probs = (components.logpmf if is_count else components.logpdf)(targets)
    assert result.metrics["nll"] == pytest.approx(
        -special.logsumexp(log_probs, 0, 1 / len(log_probs)).mean(), 1e-4
    )
    np.testing.assert_allclose(frame["prediction"], components.mean().mean(0), 1e-4)
    np.testing.assert_allclose(frame["data_uncertainty"], components.var().mean(0), 1e-3)
    np.testing.assert_allclose(frame["model_uncertainty"], components.mean().var(0), 1e-3)
    for end, level in (("lower", 0.05), ("upper", 0.95)):
        at, below = (components.cdf(frame[end].to_numpy() - step).mean(0) for step in (0, 1))
        if is_count:
            assert (frame[end] % 1 == 0).all()
            assert ((below < level) & (level <= at)).all()
        else:
            np.testing.assert_allclose(at, level, atol=0.006 if "gamma" in case else 1e-4)
    inside = (frame["lower"] <= targets) & (targets <= frame["upper"])
    if is_count:  # A count at an end of its interval is covered only in part.
        below, up_to = (components.cdf(targets - step).mean(0) for step in (1, 0))
        inside = (up_to.clip(0.05, 0.95) - below.clip(0.05, 0.95)) / (up_to - below)
    slack = 0.051 if "gamma" in case else 1e-4
    assert result.metrics["coverage"] == pytest.approx(inside.mean(), abs=slack)
    ranks = components.cdf(result.predictions()["samples"].T[:, None]).mean(1)
    assert is_count or stats.kstest(ranks.ravel(), "uniform").statistic < 0.02


def test_several_targets_are_scored_each_and_together():
    result, test = api.run(*on("pair likelihood.noise_std=null"), *HMC), np.load("pair.npz")
    posterior, targets = api.load(result), test["y_test"]
    outputs, scaling = mixture(posterior, test["x_test"]), posterior.preprocessor.target_scaling
    components = stats.norm(
        scaling.undo(outputs[..., :2]), scaling.std * np.logaddexp(0, outputs[..., 2:])
    )
    log_probs, share = components.logpdf(targets), 1 / len(outputs)
    assert result.metrics["nll"] == pytest.approx(
        -special.logsumexp(log_probs.sum(-1), 0, share).mean(), 1e-4
    )
    assert result.metrics["y2_nll"] == pytest.approx(
        -special.logsumexp(log_probs[..., 1], 0, share).mean(), 1e-4
    )
    errors = np.sqrt(np.square(components.mean().mean(0) - targets).mean(0))
    assert [result.metrics[f"{n}rmse"] for n in ("y1_", "y2_", "")] == pytest.approx(
        [*errors, errors.mean()], 1e-4
    )
    frame = posterior.predict_frame(test["x_test"])
    np.testing.assert_allclose(
        frame[["prediction_y1", "prediction_y2"]], result.predictions()["mean"], 1e-4
    )
    np.testing.assert_allclose(
        posterior.predict(test["x_test"]).in_target_units().mean, result.predictions()["mean"], 1e-4
    )


@pytest.mark.parametrize("likelihood", ["auto", "bernoulli", "poisson", "custom"])
def test_references_reports_pools_and_scores_follow(bdlrun, likelihood):
    short = ["reference=hmc", "reference_hmc.iterations=12", "reference_hmc.leapfrog_steps=2"]
    sae = ["method=sae", "method.budget=8", "method.epochs=2", "method.chains=2"]
    command = [*on(f"{LIKELIHOODS[likelihood]} prior=laplace prior.scaling=fan_in"), *short, *sae]
    first, second = bdlrun(*command, "report.enabled=true"), bdlrun(*command, "seed=1")
    distance = "total_variation" if likelihood == "bernoulli" else "w1"
    assert first.metrics[distance] > 0
    page = (first.folder / "report.html").read_text()
    assert ("own predictions" in page, "Not drawn" in page) == (True, False)
    trust = ["--trust-code"] * (likelihood == "custom")
    assert bdlrun("pool", first.folder, second.folder, "--out", "refused").status == 2 * len(trust)
    pool = Result.load(bdlrun("pool", first.folder, second.folder, "--out", "pool", *trust).folder)
    key = "probs" if likelihood == "bernoulli" else "mean"
    expected = np.mean([Result.load(run.folder).predictions()[key] for run in (first, second)], 0)
    np.testing.assert_allclose(pool.predictions()[key], expected)
    code = ["likelihood.function=own.py:gamma"] * len(trust)
    assert bdlrun("score", first.folder, *code).status == 0
    data = f"{LIKELIHOODS[likelihood].split()[0]}.npz"
    assert bdlrun("predict", "pool", data, "--out", "new.csv", *trust).status == 0
    assert len(pd.read_csv("new.csv")) == 20
    assert len(list(Path("data/references").iterdir())) == 1


def test_a_sweep_over_priors_ends_in_one_ranked_table(bdlrun):
    quick = ["method=map", "method.epochs=2", *on("classes"), "dataset.validation=0.1"]
    out = bdlrun("-m", "prior=gaussian,laplace,student_t", *quick).out
    assert out.count("Ranked by the NLL of the validation rows") == 1
    assert all(name in out for name in ("gaussian", "laplace", "student_t"))


def test_variances_follow_the_fan_in_and_named_layers():
    keys = "classes prior.scaling=fan_in prior.variance=6 +prior.layers.output=0.5"
    variances = assemble(compose_config(on(keys))).problem.prior.variances()
    np.testing.assert_allclose(variances, [2] * 12 + [6] * 4 + [0.5] * 15, 1e-6)


def test_a_prior_is_centred_on_the_given_weights():
    x, y = np.load("classes.npz")["x_train"], np.load("classes.npz")["y_train"]
    keys = (
        *QUIET,
        "prior.mean=weights",
        "prior.variance=1e-6",
        "method=map",
        "method.epochs=200",
        "method.optimizer.lr=0.05",
    )
    modules = [torch.nn.Linear(3, 3) for _ in range(2)]
    results = [api.fit(module, x, y, *keys) for module in modules]
    for module, result in zip(modules, results, strict=True):
        (draws,) = api.load(result).draws()
        given = torch.nn.utils.parameters_to_vector(module.parameters()).detach()
        np.testing.assert_allclose(draws.theta[0], given, atol=0.02)


def test_objects_from_python_are_the_files_own_and_count_in_the_identity():
    def laplace(scale):
        return lambda outputs: torch.distributions.Laplace(outputs[..., 0], scale)

    command = (*on("values"), "method=map", "method.epochs=3")
    files = api.run(
        *command,
        *PRIORS["custom"].split(),
        "likelihood=custom",
        "likelihood.function=own.py:laplace",
    )
    same, other_prior, other_noise = (
        api.run(*command, prior=torch.distributions.Cauchy(0.0, width), likelihood=laplace(scale))
        for width, scale in ((0.3, 0.5), (0.4, 0.5), (0.3, 0.6))
    )
    assert files.metrics["nll"] == same.metrics["nll"]
    assert len({run.metrics["nll"] for run in (same, other_prior, other_noise)}) == 3
    assert len(api.load(same, likelihood=laplace(0.5)).predict_frame(np.ones((2, 3)))) == 2
    with pytest.raises(UsageError, match="likelihood is not the one"):
        api.load(same, likelihood=laplace(0.6)).predict_frame(np.ones((2, 3)))


@pytest.mark.parametrize(
    ("keys", "fits"),
    [
        ("likelihood=categorical", True),
        ("prior=laplace", False),
        ("prior.scaling=fan_in", False),
        ("+prior.layers.output=1", False),
        ("likelihood=custom", False),
    ],
)
def test_a_published_reference_is_only_for_its_own_prior_and_likelihood(keys, fits):
    assert (
        not PUBLISHED["dermamnist"].mismatches(compose_config(["dataset=dermamnist", keys]))
    ) == fits


def test_a_target_outside_the_support_is_refused_with_its_row(bdlrun):
    counts = np.arange(40.0)
    counts[[17, 30]] = 2.5, -1
    np.savez("bad.npz", x=np.random.default_rng(0).normal(size=(40, 3)), y=counts)
    assert (
        "the target 2.5, in row 17 (counting from 0)" in bdlrun(*on("bad likelihood=poisson")).err
    )


NET = "model=custom model.factory=own.py:net +model.options.width="


@pytest.mark.parametrize(
    "case",
    [
        "values likelihood=poisson",
        "values likelihood=categorical",
        "values likelihood=bernoulli",
        "classes likelihood=bernoulli",
        "pair likelihood=bernoulli",
        "classes likelihood.noise_std=0.1",
        "counts likelihood=poisson likelihood.noise_std=shared",
        "binary likelihood=custom likelihood.function=own.py:laplace",
        "values prior.mean=weights",
        "values +prior.layers.last=0.1",
        f"values {PRIORS['bounded']} method=sae",
        f"values {PRIORS['bounded']} method=gibbs method.start=init",
        f"values {PRIORS['bounded']} method=gibbs reference=hmc",
        "values method=ae method.perturb_targets=true likelihood=student_t likelihood.noise_std=1",
        f"values {NET}1 likelihood.noise_std=null",
        f"pair {NET}2 likelihood.noise_std=null",
        f"values {NET}2 likelihood.noise_std=0.1",
        f"binary {NET}2 likelihood=bernoulli",
        f"values {NET}2 likelihood=custom likelihood.function=own.py:laplace",
    ],
)
def test_every_remedy_works_when_it_is_pasted(case):
    def check(overrides):
        config = compose_config(overrides)
        config.method.bind((setup := assemble(config)).problem, 0)
        choose_reference(config, setup)

    with pytest.raises(UsageError) as refused:
        check(on(case))
    advice = re.split(r"\b[Uu]se |as in ", str(refused.value), maxsplit=1)[1]
    remedies = [re.findall(r"\+?[\w.]+=[\w.]*\w", option) for option in advice.split(" or ")]
    for remedy in remedies:
        assert remedy
        group = remedy[0].partition("=")[0].rpartition(".")[0] if remedy[0][0] == "+" else None
        swapped = tuple(
            f"{key.partition('=')[0]}." for key in remedy if "." not in key.partition("=")[0]
        )
        kept = [key for key in on(case) if not key.startswith((*swapped, group or "none"))]
        check([*kept, *remedy])


def test_a_table_has_several_targets_in_the_order_named(bdlrun):
    data = np.load("pair.npz")
    frame = pd.DataFrame(
        np.c_[data["x_train"], data["y_train"]], columns=[*"abc", "small", "large"]
    )
    frame["ill"], frame["old"] = np.where(frame.a > 0, "yes", "no"), (frame.b > 0).astype(int)
    frame.loc[3, "small"] = None
    frame.to_csv("t.csv", index=False)
    command = ("dataset=table", "dataset.path=t.csv", *QUIET, "method=map", "method.epochs=150")
    values = bdlrun(*command, "dataset.target=[large,small]")
    assert "Skipped 1 row" in values.out
    assert values.metrics["small_rmse"] < 1 < values.metrics["large_rmse"] < 20
    assert Result.load(values.folder).predictions()["mean"][:, 0].mean() > 50
    assert bdlrun("predict", values.folder, "t.csv", "--out", "new.csv").status == 0
    assert pd.read_csv("new.csv")["prediction_large"].corr(frame["large"]) > 0.9
    labels = bdlrun(*command, "dataset.target=[ill,old]").metrics
    assert min(labels["ill_accuracy"], labels["old_accuracy"]) > 0.8
    assert "must all be quantities" in bdlrun(*command, "dataset.target=[ill,large]").err
    assert "in row 2." in bdlrun(*command, "dataset.target=large", "likelihood=poisson").err
    frame.rename(columns={"small": "val"}).to_csv("t.csv", index=False)
    assert "Rename its column" in bdlrun(*command, "dataset.target=[large,val]").err


@pytest.mark.parametrize("method", ["map", "ae", "sae"])
@pytest.mark.parametrize("family", [torch.distributions.Normal, torch.distributions.Laplace])
def test_a_prior_off_zero_holds_the_members_where_it_lies(method, family):
    keys = [f"method={method}", "method.epochs=150", "method.holdout=0", "method.optimizer.lr=0.1"]
    keys += ["method.budget=300"] * (method != "map") + ["prior.scaling=fan_in"]
    result = api.run(*on("values likelihood.noise_std=1000"), *keys, prior=family(1.0, 0.05))
    theta = torch.cat([draws.theta for draws in api.load(result).draws()])
    assert theta.mean().item() == pytest.approx(1, abs=0.05)
