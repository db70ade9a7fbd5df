"""What every method promises the driver."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

from bdlrun.errors import UsageError
from bdlrun.methods import AE, HMC, MAP, SAE, SGHMC, DeepEnsemble, Gibbs
from bdlrun.methods.base import Method, Phase, Plan, Step
from bdlrun.methods.loop import Tally, run_steps
from bdlrun.priors import Prior
from bdlrun.priors.density import density_on
from bdlrun.runs import serialise
from bdlrun.settings.conf_folder import method_class
from tests.problems import BRIEF, CPU, all_draws, make_problem, random_dataset

SHORT = [
    *(method_class(kind)(**brief) for kind, brief in BRIEF.items()),
    # These cross groups, batches and phases.
    MAP(epochs=3, batch_size=16),
    DeepEnsemble(budget=7, epochs=2, batch_size=16, group_size=2),
    AE(budget=7, epochs=2, batch_size=16, group_size=2),
    SAE(budget=20, epochs=2, chains=3, batch_size=16, group_size=2),
    Gibbs(sweeps=45, thin=2, batch_size=16, start="map", map_epochs=2),
    Gibbs(sweeps=6, batch_size=16, engine="torch", adapt_per="block"),
    HMC(iterations=45, warmup=40, leapfrog_steps=2),
    *(HMC(iterations=4, warmup=2, leapfrog_steps=2, start=s) for s in ("smc", "optimised")),
    method_class("smc")(chains=2, particles=6, ess_share=0.5, leapfrog_steps=2),
    SGHMC(budget=20, map_epochs=1, burn_in=2, batch_size=16, lr=1e-3),
    SGHMC(budget=38, map_epochs=1, burn_in=5, batch_size=16),
    # These have a warm start, on top of their length or within it.
    AE(budget=7, epochs=2, batch_size=16, group_size=2, arrival="extra"),
    SAE(budget=8, epochs=2, chains=2, batch_size=16, group_size=1, arrival="extra"),
    MAP(epochs=52, batch_size=None),
    SGHMC(budget=38, chains=1, map_epochs=1, burn_in=20, batch_size=None),
    method_class("ivon")(budget=46, chains=1, draws=3, batch_size=None),
    method_class("sgld")(budget=34, map_epochs=1, burn_in=5, batch_size=16),
    method_class("mclmc")(budget=600, chains=2),
    method_class("auto")(),
    *(
        method_class(kind)(budget=24, chains=2, draws=3, batch_size=16)
        for kind in ("vi", "ivon", "swag")
    ),
]
# Every method meets both tasks in its brief form. The longer runs are there for their phases.
CASES = [(settings, "classification") for settings in SHORT]
CASES += [(settings, "regression") for settings in SHORT[: len(BRIEF)]]


def on_each(cases):
    ids = [f"{settings.kind}-{task}" for settings, task in cases]
    return pytest.mark.parametrize(("settings", "problem"), cases, indirect=["problem"], ids=ids)


@pytest.fixture
def problem(request):
    return make_problem(random_dataset(classes=3 if request.param == "classification" else 0))


@on_each(CASES)
def test_the_planned_draws_are_made_within_the_budget_and_from_the_seed_alone(problem, settings):
    global_state = torch.get_rng_state()
    first = all_draws(method := settings.bind(problem, 0))[0]
    assert method.problem.rows_seen > 0
    if getattr(settings, "budget", None) and getattr(settings, "arrival", None) != "extra":
        assert method.problem.rows_seen <= settings.budget * problem.rows
    again, other = (all_draws(settings.bind(problem, seed))[0] for seed in (0, 1))
    assert np.isfinite(first).all()
    assert np.array_equal(first, again)
    assert not np.allclose(first, other)
    assert torch.equal(global_state, torch.get_rng_state())


@on_each(CASES)
def test_the_state_holds_all_that_the_future_depends_on(problem, settings):
    unbroken, _ = all_draws(method := settings.bind(problem, 0))
    saved, work, draws = serialise.to_bytes(method.init()), 0, np.zeros_like(unbroken)
    while work < method.plan.work:
        method = settings.bind(problem, 0)
        state, step = method.step(
            serialise.shaped_like(method.init(), serialise.from_bytes(saved), CPU)
        )
        saved, work = serialise.to_bytes(state), work + step.work
        if step.draws is not None:
            draws[step.draws.chains, step.draws.indices] = step.draws.theta
    assert np.array_equal(draws, unbroken)


@on_each([case for case in CASES if hasattr(case[0], "group_size")])
def test_grouping_does_not_change_the_draws(problem, settings):
    alone, together = (
        all_draws(replace(settings, group_size=size).bind(problem, 0))[0] for size in (1, 8)
    )
    np.testing.assert_allclose(alone, together, atol=1e-5)


@on_each(CASES[: len(SHORT)])
def test_a_prior_that_is_not_gaussian_is_not_taken_for_one(problem, settings):
    problem.prior = density_on(problem.network, Wrapped())
    if settings.kind == "laplace":
        with pytest.raises(UsageError, match="needs a Gaussian prior"):
            settings.bind(problem, 0)
        return
    general = all_draws(settings.bind(problem, 0))[0]
    problem.prior = density_on(problem.network, Tilted())
    assert not np.array_equal(all_draws(settings.bind(problem, 0))[0], general)


@dataclass(kw_only=True)
class Counter(Method):
    """Its phases write their names into the state."""

    def prepare(self):
        return Plan(chains=1, draws_per_chain=1, work=5, unit="step")

    def init(self):
        return []

    def work_done(self, state):
        return state.count("warm-up") + 3 * state.count("sampling")

    def phases(self):
        def phase(name, steps, result):
            def step(state):
                state.append(name)
                return result

            return Phase(name, step, lambda s: s.count(name) == steps, lambda s: s.append("end"))

        return [
            phase("skipped", 0, Step()),
            phase("start", 1, None),
            phase("warm-up", 2, Step()),
            phase("sampling", 1, Step()),
        ]


def test_phases_run_in_order_finish_once_and_report_their_work():
    method, works = Counter().bind(make_problem(random_dataset()), 0), []
    state = run_steps(method, method.init(), Tally(), lambda _, step: works.append(step.work))
    assert state == ["start", "end", "warm-up", "warm-up", "end", "sampling", "end"]
    assert works == [1, 1, 3]


def test_a_field_named_temperature_in_ones_own_method_leaves_the_problem_alone():
    @dataclass(kw_only=True)
    class Annealed(Counter):
        temperature: float = 2.0
        kind = "annealed"

    problem = make_problem(random_dataset())
    assert Annealed().bind(problem, 0).problem is problem


def test_a_method_with_neither_steps_nor_phases_is_told_what_it_needs():
    class Idle(Method):
        prepare, init = Counter.prepare, Counter.init

    with pytest.raises(UsageError, match="Idle needs a `step`"):
        Idle().bind(make_problem(random_dataset()), 0).step([])


class Wrapped(Prior):
    """The standard normal, with nothing that a kernel or a closed form could go by."""

    def standard_log_prob(self, z):
        return -z.square() / 2

    def standard_sample(self, size, rng):
        return rng.standard_normal(size, np.float32)


class Tilted(Wrapped):
    def standard_log_prob(self, z):
        return super().standard_log_prob(z) + 300 * z
