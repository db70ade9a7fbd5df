import time

from numba.core.compiler_lock import global_compiler_lock

from bdlrun.core.devices import uncounted
from bdlrun.methods.mcmc.gibbs.sampler import Gibbs
from bdlrun.runs.evaluator import Evaluator
from tests.runs.tiny import run_in


def test_seconds_leave_out_compiling_and_evaluation(tmp_path, gibbs, unbroken, monkeypatch):
    clock, step, add = [0.0], Gibbs.step, Evaluator.add

    def slow_step(method, state):
        clock[0] += 1
        with global_compiler_lock:
            clock[0] += 10
        with uncounted(), global_compiler_lock:  # a check that compiles is left out once
            clock[0] += 10
        return step(method, state)

    def slow_add(*arguments):
        clock[0] += 100
        add(*arguments)

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(Gibbs, "step", slow_step)
    monkeypatch.setattr(Evaluator, "add", slow_add)
    assert run_in(tmp_path, gibbs, method={"arrival": "none"}).metrics["seconds"] == 5
