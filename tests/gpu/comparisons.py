"""A device against the CPU. The tests marked `gpu` and scripts/gpu-check both run these."""

from dataclasses import replace

import numpy as np
import torch

from bdlrun.evaluation.evaluator import Evaluator
from bdlrun.evaluation.scorers import scorer_for
from bdlrun.methods import build_method
from bdlrun.settings import (
    AdamSettings,
    AeSettings,
    ArraysSettings,
    Config,
    DeepEnsembleSettings,
    GibbsSettings,
    HmcSettings,
    MapSettings,
    MlpSettings,
    ReportSettings,
    SaeSettings,
    SghmcSettings,
)
from bdlrun.support.devices import exact_arithmetic
from bdlrun.support.randomness import derive
from tests.problems import (
    LinearRegression,
    all_draws,
    make_problem,
    random_dataset,
    small_problem,
)

MODELS = ("mlp", "lenet", "alexnet", "resnet20", "cnn_lstm")

PREDICTION_TOLERANCE = 1e-4
STANDARD_ERRORS = 4.5

_ADAM = AdamSettings(lr=1e-4, final_lr=1e-5)
_TRAINING = {"batch_size": 8, "optimizer": _ADAM, "compile": False}
# So short that rounding has no time to grow. SGHMC's noise differs by device, so it has none.
SHORT_RUNS = {
    "map": MapSettings(epochs=2, **_TRAINING),
    "deep_ensemble": DeepEnsembleSettings(budget=2, epochs=1, **_TRAINING),
    "ae": AeSettings(budget=2, epochs=1, **_TRAINING),
    "sae": SaeSettings(
        budget=4, chains=2, epochs=1, short_epochs=1, short_optimizer=_ADAM, **_TRAINING
    ),
    "sghmc": SghmcSettings(budget=6, map_epochs=1, burn_in=1, temperature=0, **_TRAINING),
    "hmc": HmcSettings(iterations=2, warmup=0, chains=2, leapfrog_steps=2, step_size=1e-4),
    "gibbs": GibbsSettings(
        sweeps=2,
        burn_in=0,
        batch_size=8,
        blocking="layers",
        proposal_variance=1e-6,
        start="init",
    ),
}
# Rounding can move a ReLU across its kink, and Adam's first steps go by the gradient's sign.
DRAW_TOLERANCES = dict.fromkeys(SHORT_RUNS, 0.02) | {"gibbs": 1e-4}
EXACT_SAMPLERS = {
    "hmc": HmcSettings(iterations=300, warmup=100, chains=16, leapfrog_steps=4, step_size=0.1),
    "gibbs": GibbsSettings(sweeps=1200, chains=16, block_size=2, proposal_variance=0.3),
    "sghmc": SghmcSettings(
        budget=16 * 1500,
        chains=16,
        map_epochs=0,
        burn_in=200,
        cycle_epochs=0,
        batch_size=None,
        lr=0.2,
        friction=0.2,
        compile=False,
    ),
}


def problem_on(model, device):
    if model == "regression":
        return make_problem(random_dataset(classes=0, rows=16), device=device)
    return small_problem(model, device=device)


def _run(settings, problem):
    """The draws, and what the sampler makes of the data where its draws are mostly noise."""
    method = build_method(problem, settings, 0)
    draws, state = all_draws(method)
    if isinstance(settings, HmcSettings):
        return draws, state.point.gradient + state.point.theta / problem.prior.variance
    if isinstance(settings, GibbsSettings):
        return draws, method.advance(state).log_likelihood
    return draws, None


@exact_arithmetic()
def draw_error(settings, problem, on_cpu):
    """The worst distance between the two runs' draws, as a share of the way from the start."""
    draws, signal = _run(settings, problem)
    expected, expected_signal = _run(settings, on_cpu)
    starts = [on_cpu.network.initial(derive(0, "initial", chain)).numpy() for chain in (0, 1)]
    travelled = np.min([np.linalg.norm(expected - start, axis=-1) for start in starts], 0)
    errors = [np.linalg.norm(draws - expected, axis=-1).max() / travelled.max()]
    if signal is not None:
        errors.append(float((signal.cpu() - expected_signal).norm() / expected_signal.norm()))
    return float(np.max(errors))


@exact_arithmetic()
def prediction_error(problem, on_cpu):
    """The largest difference between the running predictives and traces of the same draws."""
    theta = torch.stack([on_cpu.network.initial(derive(0, "draw", i)) for i in range(4)])
    results = []
    for each in (problem, on_cpu):
        scorer = scorer_for(each.likelihood, each.dataset.target_scaling, each.dataset.class_names)
        evaluator = Evaluator(each, scorer)
        state = evaluator.init(chains=2, draws=2, traced=True, window_starts=[])
        evaluator.add(state, theta.to(each.device), [0, 1, 0, 1], [0, 0, 1, 1])
        traces = [trace.values for trace in state.traces.values()]
        results.append([*state.predictives["test"].sums.values(), *traces])
    errors = [((a - b).abs() / (1 + b.abs())).max() for a, b in zip(*results, strict=True)]
    return float(np.max(errors))


@exact_arithmetic()
def moment_error(settings, device, prior_variance=0.5):
    """In standard errors, against the closed-form posterior of a linear regression."""
    known = LinearRegression.make(variance=0.5, noise_std=1.0)
    problem = make_problem(
        known.problem.dataset, MlpSettings(hidden=[]), prior_variance, 1.0, device
    )
    return known.worst_error(all_draws(build_method(problem, settings, 0))[0])


def moved_run_error(folder, first, second):
    """Make a run on one device, then open its posterior and continue its checkpoint on another.

    Returns the largest difference in probability from staying on the first.
    """
    from bdlrun.experiment import run
    from bdlrun.prediction.posterior import Posterior

    rows = random_dataset(rows=60).train
    folder.mkdir(exist_ok=True)
    np.savez(folder / "rows.npz", x=rows.inputs, y=rows.targets)
    config = Config(
        dataset=ArraysSettings(path=str(folder / "rows.npz")),
        model=MlpSettings(hidden=[4], activation="tanh"),
        method=HmcSettings(iterations=4, warmup=0, chains=2, leapfrog_steps=3, step_size=0.02),
        reference="none",
        report=ReportSettings(enabled=False),
        device=str(first),
        run_dir=str(folder / "made"),
    )
    made = run(config).folder
    longer = replace(config, method=replace(config.method, iterations=8), continue_from=str(made))
    results = []
    for name, device in (("stayed", str(first)), ("moved", str(second))):
        continued = run(replace(longer, device=device, run_dir=str(folder / name)))
        opened = Posterior(made, device).predict(rows.inputs)
        results.append(np.r_[continued.predictions()["probs"], opened.probs])
    return float(np.abs(results[0] - results[1]).max())
