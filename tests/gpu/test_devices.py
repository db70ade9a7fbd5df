import os
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from bdlrun.backends.gradients import PosteriorGradients
from bdlrun.core.devices import (
    exact_arithmetic,
    explained_memory_errors,
    repeatable,
    resolve_device,
    thread_limit,
)
from bdlrun.errors import BdlrunError, UsageError
from bdlrun.experiment.resources import choose_device
from bdlrun.methods import AE, HMC, SAE, Gibbs
from bdlrun.models import build_model
from bdlrun.problem import Problem
from bdlrun.runs.record import describe_attempt
from bdlrun.settings import MlpSettings
from tests.commands import QUICK, SHORT_HMC
from tests.gpu import comparisons
from tests.problems import random_dataset

PRESENT = ["cuda:0"] * torch.cuda.is_available() + ["mps:0"] * torch.backends.mps.is_available()


@pytest.fixture
def machine(monkeypatch):
    import torch._dynamo  # it looks at the real functions when it is imported

    def with_devices(gpus=0, driver=True, mps=False, capabilities=((8, 6),) * 4):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda gpu=0: capabilities[gpu])
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_80", "sm_90", "compute_90"])
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: driver and gpus > 0)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)

    return with_devices


@pytest.mark.parametrize(
    ("devices", "name", "expected"),
    [
        ({}, "auto", "cpu"),
        ({"mps": True}, "auto", "mps"),
        ({"gpus": 2}, "auto", "cuda:0"),
        ({"gpus": 2, "driver": False}, "auto", "cpu"),
        ({"gpus": 1, "capabilities": [(7, 0)]}, "auto", "cpu"),
        ({"gpus": 2, "capabilities": [(7, 0), (12, 0)]}, "auto", "cuda:1"),
        ({"gpus": 2}, "cuda", "cuda:0"),
        ({"gpus": 2}, "cuda:1", "cuda:1"),
        ({"gpus": 2}, "cpu", "cpu"),
    ],
)
def test_device_names(machine, devices, name, expected):
    machine(**devices)
    assert resolve_device(name) == torch.device(expected)


@pytest.mark.parametrize(
    ("devices", "name", "remedy"),
    [
        ({"gpus": 1, "capabilities": [(7, 0)]}, "cuda", "capability 7.0"),
        ({}, "cuda", "CUDA_VISIBLE_DEVICES"),
        ({"gpus": 1, "driver": False}, "cuda", "Check the driver"),
        ({"gpus": 2}, "cuda:2", "Use cuda:0 or cuda:1"),
        ({"gpus": 1}, "cuda:256", "Use cuda:0"),
        ({"gpus": 1}, "mps", "Apple silicon"),
        ({"gpus": 1}, "gpu", "auto, cpu, cuda, cuda:N or mps"),
    ],
)
def test_a_device_that_is_not_there_is_an_error(machine, devices, name, remedy):
    machine(**devices)
    with pytest.raises(UsageError, match=f"device={name} .*{remedy}"):
        resolve_device(name)


@pytest.mark.parametrize(
    ("error", "method", "keys"),
    [
        (torch.OutOfMemoryError("no room"), AE(), "method.group_size or method.batch_size"),
        (RuntimeError("MPS backend out of memory"), HMC(), "method.chains"),
        (RuntimeError("Invalid buffer size: 40 GB"), HMC(), "method.chains"),
        (RuntimeError("CUBLAS_STATUS_ALLOC_FAILED"), HMC(), "method.chains"),
        (MemoryError(), Gibbs(), "method.batch_size or method.chains"),
    ],
)
def test_running_out_of_memory_names_the_keys(error, method, keys):
    with pytest.raises(BdlrunError, match=f"Lower {keys} or"), explained_memory_errors(method):
        raise error


def test_the_cpus_own_refusal_is_recognised():
    with pytest.raises(BdlrunError, match="out of memory"), explained_memory_errors(AE()):
        torch.empty(2**60, dtype=torch.uint8)


def test_other_errors_pass_through():
    with pytest.raises(RuntimeError, match="size"), explained_memory_errors(AE()):
        torch.ones(2) @ torch.ones(3)


def precisions():
    backends = torch.backends
    switches = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    return [switch.fp32_precision for switch in (*switches, backends.mkldnn.matmul)]


def older_switches():
    """Each as a value, or None where torch refuses to say."""
    values = []
    for read in (torch.get_float32_matmul_precision, lambda: torch.backends.cudnn.allow_tf32):
        try:
            values.append(read())
        except RuntimeError:
            values.append(None)
    return values


@pytest.mark.parametrize(
    "set_by_caller",
    [
        lambda: None,
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends.cudnn, "allow_tf32", True),
    ],
)
def test_exact_arithmetic_overrides_the_caller_and_restores(set_by_caller):
    cudnn = torch.backends.cudnn
    with exact_arithmetic():  # undoes what this test sets
        set_by_caller()
        cudnn.benchmark, cudnn.deterministic = True, False
        before = precisions(), older_switches()
        with pytest.raises(KeyError), exact_arithmetic():  # noqa: PT012
            assert set(precisions()) == {"ieee"}
            assert older_switches() == ["highest", False]
            assert not torch.backends.cuda.matmul.allow_tf32
            assert (cudnn.benchmark, cudnn.deterministic) == (False, True)
            raise KeyError
        assert (precisions(), older_switches()) == before
        assert (cudnn.benchmark, cudnn.deterministic) == (True, False)


def test_thread_limit_is_undone():
    before = torch.get_num_threads()
    with thread_limit(before + 1):
        assert torch.get_num_threads() == before + 1
    assert torch.get_num_threads() == before


@pytest.mark.parametrize("printed", ["cpu", "cpu:0", "mps", "mps:0", "cuda:0", "cuda:1"])
def test_every_device_that_a_tensor_can_have_is_taken_back(machine, printed):
    machine(gpus=2, mps=True)
    device = torch.device(printed)
    assert (
        resolve_device(device) == resolve_device(printed) == resolve_device(resolve_device(device))
    )
    assert resolve_device(device).type == device.type


@pytest.mark.parametrize("device", ["cpu", "cpu:0", *PRESENT])
def test_a_device_goes_through_a_run_its_report_and_predict(device, tmp_path, monkeypatch):
    # As on Apple's GPU, where the tensors of `mps` are on `mps:0`.
    monkeypatch.setattr(Problem, "device", torch.device(device))
    assert comparisons.whole_job(tmp_path, resolve_device(device)) < 1e-4


@pytest.mark.parametrize(
    ("devices", "name", "hidden", "method", "expected"),
    [
        ({"gpus": 1}, "auto", 50, SAE(), "cpu"),
        ({"gpus": 1}, "auto", 50, Gibbs(chains=10_000), "cuda"),
        ({"gpus": 1}, "auto", 5000, Gibbs(chains=4), "cpu"),
        ({"gpus": 1}, "auto", 5000, Gibbs(chains=4, engine="torch"), "cuda"),
        ({"gpus": 1}, "auto", 5000, HMC(), "cuda"),
        ({"gpus": 1}, "cuda", 50, SAE(), "cuda"),
        ({"mps": True}, "auto", 5000, SAE(), "mps"),
        ({"mps": True}, "auto", 5000, HMC(), "cpu"),
        ({"mps": True}, "mps", 50, HMC(), "mps"),
    ],
)
def test_auto_picks_the_device_that_suits(machine, devices, name, hidden, method, expected):
    machine(**devices)
    module = build_model(MlpSettings(hidden=[hidden]), (64,), 10)
    device, why = choose_device(name, module, random_dataset((64,), 10, 1347), method)
    assert (device.type, why is None) == (expected, name != "auto")


def test_the_default_job_stays_on_the_cpu_beside_a_gpu_and_says_why(machine, bdlrun):
    machine(gpus=1)
    outcome = bdlrun(*QUICK, *SHORT_HMC)
    assert "picks cpu, because the problem is too small" in outcome.err
    assert "HMC reference on cpu (compiled MLP kernel)" in outcome.err


def test_a_gpu_gets_repeatable_algorithms_and_the_others_are_named(machine, monkeypatch):
    machine(gpus=1)
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    with repeatable(resolve_device("cuda")) as lacking:
        assert torch.are_deterministic_algorithms_enabled()
        torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
    assert (lacking, os.environ["CUBLAS_WORKSPACE_CONFIG"]) == (["put_"], ":4096:8")
    assert not torch.are_deterministic_algorithms_enabled()


def test_tritons_version_does_not_depend_on_its_distributions_name(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(__version__="9.9"))
    assert describe_attempt(torch.device("cpu"), "triton engine")["versions"]["triton"] == "9.9"


def test_every_gradient_of_a_run_is_taken_in_the_repeatable_mode(bdlrun, monkeypatch):
    depth, seen, plain = [], [], PosteriorGradients.with_likelihood

    @contextmanager
    def counting(_):
        depth.append(1)
        yield []
        depth.pop()

    def watched(*arguments, **named):
        seen.append(len(depth))
        return plain(*arguments, **named)

    monkeypatch.setattr("bdlrun.experiment.inference.repeatable", counting)
    monkeypatch.setattr(PosteriorGradients, "with_likelihood", watched)
    keys = "dataset.train_size=40", "method.iterations=3", "reference=none", "report.enabled=false"
    assert bdlrun("method=hmc", *keys).status == 0
    assert set(seen) == {1}
