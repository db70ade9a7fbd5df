import numpy as np

from bdlrun.data import Dataset, Split
from bdlrun.methods import HMC
from bdlrun.settings import MlpSettings
from tests.problems import all_draws, make_problem, random_dataset


def test_warm_up_finds_the_scales_and_a_step_that_is_then_frozen():
    rng = np.random.default_rng(0)
    inputs = (rng.standard_normal((200, 2)) * [30, 0.01]).astype(np.float32)
    split = Split(inputs, rng.standard_normal(200))
    dataset = Dataset(name="scales", task="regression", train=split, test=split)
    problem = make_problem(dataset, MlpSettings(hidden=[]), noise_std=1.0)
    steps = []
    for iterations in (301, 500):
        method = HMC(iterations=iterations, warmup=300, leapfrog_steps=8).bind(problem, 0)
        _, state = all_draws(method)
        steps.append(state.tuning.step_size.tolist())
    variances = 1 / (np.r_[np.square(inputs).sum(0), 200] + 1)
    np.testing.assert_allclose(state.tuning.inverse_mass, np.tile(variances, (4, 1)), rtol=0.3)
    assert 0.65 < method.report(state).metrics["acceptance_rate"] < 0.9
    assert steps[0] == steps[1]


def test_trajectories_that_overflow_are_rejected_and_counted():
    problem = make_problem(random_dataset(classes=0), MlpSettings(hidden=[8]))
    settings = HMC(iterations=5, warmup=0, chains=2, step_size=1e6, leapfrog_steps=20)
    method = settings.bind(problem, 0)
    draws, state = all_draws(method)
    report = method.report(state)
    assert np.array_equal(draws[:, -1], method.init().point.theta)
    assert report.metrics == {"acceptance_rate": 0, "divergences": 10, "non_finite_proposals": 10}
    assert "10 of 10 HMC trajectories diverged" in report.warnings[0].text
    assert "stuck" in report.warnings[1].text
