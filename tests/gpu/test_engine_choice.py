import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from bdlrun.errors import UsageError
from bdlrun.methods.mcmc.gibbs import choice
from bdlrun.methods.mcmc.gibbs.choice import disagreement
from bdlrun.methods.mcmc.gibbs.sweep import TorchEngine
from tests.gpu.sweeps import Case, mlp_of


def on_cuda(rule, name):
    return choice.choose_on_cuda(rule, mlp_of(rule), name, chains=2)


@pytest.mark.parametrize("case", [Case(hidden=(4, 129)), Case(classes=129)])
def test_layers_beyond_the_kernel(case):
    rule = case.rule()
    engine = on_cuda(rule, "auto")
    assert engine.name == "torch"
    assert "at most 128 units" in choice.cost_warnings(engine, rule, 2, 10)[0]
    with pytest.raises(UsageError, match=r"at most 128 units.*method.engine=auto"):
        on_cuda(rule, "compiled")


def test_without_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert "needs the triton package" in on_cuda(Case().rule(), "auto").warnings[0]
    with pytest.raises(UsageError, match="needs the triton package"):
        on_cuda(Case().rule(), "compiled")


def test_large_products_are_left_to_torch(triton):
    rule = Case((500,), (100,), blocking="layers", rows=2000, batch_size=2000).rule()
    engine = on_cuda(rule, "auto")
    assert (engine.name, engine.warnings) == ("torch", ())


def test_other_devices_have_only_the_torch_engine():
    rule = Case().rule(torch.device("meta"))
    assert choice.choose_engine(rule, "auto", 2).name == "torch"
    with pytest.raises(UsageError, match="on the CPU or on a CUDA device"):
        choice.choose_engine(rule, "compiled", 2)


def test_triton_is_not_imported_until_it_is_chosen():
    modules = "bdlrun.methods.mcmc.gibbs.sampler, bdlrun.methods.mcmc.gibbs.choice"
    code = f"import sys, {modules}; sys.exit('triton' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def altered_engine(rule, alter):
    return SimpleNamespace(sweep=lambda *trial: alter(TorchEngine(rule).sweep(*trial)))


def test_the_check_forgives_a_near_tie():
    rule = Case().rule()
    trial = Case().trial(rule)
    trial.log_uniforms[:, 0] = TorchEngine(rule).sweep(*trial).log_ratios[:, 0] - 1e-9

    def rounding_otherwise(theta, proposal, log_uniforms, rows):
        return TorchEngine(rule).sweep(theta, proposal, log_uniforms + 1e-6, rows)

    assert TorchEngine(rule).sweep(*trial).accepted[:, 0].all()
    assert not rounding_otherwise(*trial).accepted[:, 0].any()
    assert disagreement(SimpleNamespace(sweep=rounding_otherwise), rule, trial) is None


@pytest.mark.parametrize(
    ("field", "alter", "finding"),
    [
        ("log_ratios", lambda values: values + 1e-3, "scored or decided"),
        ("log_ratios", lambda values: values * torch.nan, "scored or decided"),
        ("accepted", torch.logical_not, "scored or decided"),
        ("theta", lambda values: values + 1e-6, "parameters"),
        ("log_likelihood", lambda values: values * 1.001, "log-likelihood"),
        ("log_likelihood", lambda values: values * torch.nan, "log-likelihood"),
    ],
)
def test_the_check_sees_every_result(field, alter, finding):
    rule = Case().rule()
    engine = altered_engine(rule, lambda s: replace(s, **{field: alter(getattr(s, field))}))
    assert finding in disagreement(engine, rule, Case().trial(rule))
