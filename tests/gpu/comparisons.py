"""A device against the CPU. The tests marked `gpu` and scripts/gpu-check both run these."""

import multiprocessing
import os
import signal
from contextlib import suppress
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch

from bdlrun.backends.autograd import Autograd
from bdlrun.core.devices import exact_arithmetic
from bdlrun.core.randomness import derive
from bdlrun.methods import AE, HMC, MAP, SAE, SGHMC, SGLD, Adam, DeepEnsemble, Gibbs
from bdlrun.metrics.scorers import scorer_for
from bdlrun.runs.evaluator import Evaluator
from bdlrun.settings import ArraysSettings, Config, MlpSettings, ReportSettings
from bdlrun.settings.schemas import config_from
from tests.problems import (
    BRIEF,
    LinearRegression,
    all_draws,
    make_problem,
    random_dataset,
    small_problem,
)

MODELS = ("mlp", "lenet", "alexnet", "resnet20", "cnn_lstm")

PREDICTION_TOLERANCE = 1e-4
STANDARD_ERRORS = 4.5

_ADAM = Adam(lr=1e-4, final_lr=1e-5)
_TRAINING = {"batch_size": 8, "optimizer": _ADAM, "compile": False}
# So short that rounding has no time to grow. SGHMC's noise differs by device, so it has none.
SHORT_RUNS = {
    "map": MAP(epochs=2, **_TRAINING),
    "deep_ensemble": DeepEnsemble(budget=2, epochs=1, **_TRAINING),
    "ae": AE(budget=2, epochs=1, **_TRAINING),
    "sae": SAE(budget=4, chains=2, epochs=1, short_epochs=1, short_optimizer=_ADAM, **_TRAINING),
    "sghmc": SGHMC(
        budget=6, map_epochs=1, burn_in=1, lr=1e-3, temperature=0, search_lr=False, **_TRAINING
    ),
    "sgld": SGLD(
        budget=6, map_epochs=1, burn_in=1, lr=1e-6, temperature=0, search_lr=False, **_TRAINING
    ),
    "hmc": HMC(iterations=2, warmup=0, chains=2, leapfrog_steps=2, step_size=1e-4),
    "gibbs": Gibbs(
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
    "hmc": HMC(iterations=300, warmup=100, chains=16, leapfrog_steps=4, step_size=0.1),
    "gibbs": Gibbs(sweeps=1200, chains=16, block_size=2, proposal_variance=0.3),
    "sghmc": SGHMC(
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
    method = settings.bind(problem, 0)
    draws, state = all_draws(method)
    if isinstance(settings, HMC):
        return draws, state.point.gradient + state.point.theta / problem.prior.variance
    if isinstance(settings, Gibbs):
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
        scorer = scorer_for(
            each.likelihood, each.dataset.preprocessor.target_scaling, each.dataset.class_names
        )
        evaluator = Evaluator(each, each.dataset, scorer)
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
    return known.worst_error(all_draws(settings.bind(problem, 0))[0])


def moved_run_error(folder, first, second):
    """Make a run on one device, then open its posterior and continue its checkpoint on another.

    Returns the largest difference in probability from staying on the first.
    """
    from bdlrun.experiment import run
    from bdlrun.runs.posterior import RunPosterior

    rows = random_dataset(rows=60).train
    folder.mkdir(exist_ok=True)
    np.savez(folder / "rows.npz", x=rows.inputs, y=rows.targets)
    config = Config(
        dataset=ArraysSettings(path=str(folder / "rows.npz")),
        model=MlpSettings(hidden=[4], activation="tanh"),
        method=HMC(iterations=4, warmup=0, chains=2, leapfrog_steps=3, step_size=0.02),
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
        opened = RunPosterior(made, device).predict(rows.inputs)
        results.append(np.r_[continued.predictions()["probs"], opened.probs])
    return float(np.abs(results[0] - results[1]).max())


def job(folder, device, method="sae", **more):
    """A small regression with a model that no kernel takes, so that all is on the device."""
    folder.mkdir(exist_ok=True)
    rows = random_dataset(classes=0, rows=60).train
    np.savez(folder / "rows.npz", x=rows.inputs, y=rows.targets)
    (folder / "net.py").write_text(
        "from torch.nn import *\n"
        "def net(): return Sequential(Linear(5, 8), LayerNorm(8), Tanh(), Linear(8, 2))\n"
    )
    values = {
        "dataset": {"kind": "arrays", "path": str(folder / "rows.npz")},
        "model": {"kind": "custom", "factory": f"{folder / 'net.py'}:net"},
        "method": {"kind": method} | BRIEF[method],
        "reference_hmc": {"iterations": 8, "leapfrog_steps": 2},
        "device": str(device),
        "data_dir": str(folder),
        "run_dir": str(folder / "run"),
        "checkpoint_seconds": 0,
    }
    return config_from(values | more)


def whole_job(folder, device):
    """With its reference and report. Returns how far `predict` is from the run's own means."""
    from bdlrun.data import load_dataset
    from bdlrun.experiment import run
    from bdlrun.runs.posterior import RunPosterior

    result = run(config := job(folder, device, reference="hmc"))
    assert "Predictions along" in (page := (result.folder / "report.html").read_text())
    assert "Not drawn" not in page
    rows = load_dataset(config.dataset, folder).test.inputs
    frame = RunPosterior(result.folder, device, trust_code=True).predict_frame(rows)
    return float(np.abs(frame["prediction"] - result.predictions()["mean"]).max())


def _run_and_die(config):
    from bdlrun.experiment import run
    from bdlrun.runs.checkpoints import Checkpoints

    save = Checkpoints.save
    Checkpoints.save = lambda *given: (save(*given), os.kill(os.getpid(), signal.SIGKILL))
    run(config)


def resumed_error(folder, device, method, kill):
    """How far a run that was stopped after its first step ends from an unbroken one.

    With `kill`, that is a process of its own, which takes some seconds to start.
    """
    from bdlrun.experiment import run
    from bdlrun.runs.checkpoints import Checkpoints

    config = job(folder, device, method, reference="none", report={"enabled": False})
    unbroken = run(replace(config, run_dir=str(folder / "unbroken")))
    if kill:
        child = multiprocessing.get_context("spawn").Process(target=_run_and_die, args=(config,))
        child.start()
        child.join()
        assert child.exitcode == -signal.SIGKILL
    else:
        save = Checkpoints.save

        def save_and_stop(*given):
            save(*given)
            raise KeyboardInterrupt

        with patch.object(Checkpoints, "save", save_and_stop), suppress(KeyboardInterrupt):
            run(config)
    resumed = run(config)
    assert len(resumed.record["attempts"]) == 2
    return float(np.abs(resumed.predictions()["samples"] - unbroken.predictions()["samples"]).max())


@exact_arithmetic()
def precision_error(problem, precision):
    """The share by which the gradient differs from float32's."""
    theta, rows = problem.initial(0, range(2)), torch.arange(8, device=problem.device).expand(2, -1)
    lower = Autograd(replace(problem, precision=precision), 1)
    exact, rough = (
        route.on_batch(theta, rows, problem.targets[rows])[1]
        for route in (Autograd(problem, 1), lower)
    )
    assert rough.dtype == torch.float32
    assert f"precision={precision}" not in problem.network.declined
    return float((rough - exact).norm() / exact.norm())
