from pathlib import Path

import pytest
import torch

from bdlrun import Result
from bdlrun.cli.composition import compose_config
from bdlrun.core.devices import exact_arithmetic, lacks_hardware_for
from bdlrun.experiment import precision, run
from bdlrun.likelihoods import Categorical
from bdlrun.methods.training.batches import Batching
from bdlrun.methods.training.trainer import Trainer
from tests.commands import QUICK, SHORT_HMC
from tests.gpu import comparisons
from tests.problems import CPU, small_problem


@pytest.mark.parametrize("model", ["mlp", "alexnet", "cnn_lstm"])
def test_bfloat16_gradients_are_rough_but_right(model):
    assert 1e-4 < comparisons.precision_error(small_problem(model), "bfloat16") < 0.2


def test_tf32_is_on_for_the_gradient_alone(monkeypatch):
    seen, log_prob = [], Categorical.log_prob

    def watched(*arguments):
        seen.append(torch.backends.cuda.matmul.fp32_precision)
        return log_prob(*arguments)

    before = torch.backends.cuda.matmul.fp32_precision
    monkeypatch.setattr(Categorical, "log_prob", watched)
    assert comparisons.precision_error(small_problem("mlp"), "tf32") == 0
    assert (seen[0], seen[-1], torch.backends.cuda.matmul.fp32_precision) == (
        "ieee",
        "tf32",
        before,
    )


def test_a_lower_precision_is_another_run_with_the_same_reference(tmp_path):
    exact, rough = (
        run(
            comparisons.job(
                tmp_path,
                CPU,
                precision=each,
                reference="hmc",
                run_dir=None,
                output_dir=str(tmp_path),
                report={"enabled": False},
            )
        )
        for each in ("float32", "bfloat16")
    )
    assert exact.record["identity"] | {"precision": "bfloat16"} == rough.record["identity"]
    assert "in bfloat16" in rough.record["attempts"][0]["execution"]
    assert 0 < abs(rough.metrics["nll"] - exact.metrics["nll"]) < 0.05


@pytest.mark.parametrize(
    ("keys", "device", "capability", "expected"),
    [
        ([], "cuda", (9, 0), "bfloat16"),
        ([], "cuda", (7, 0), "float32"),
        ([], "cpu", (9, 0), "float32"),
        (["method=hmc"], "cuda", (9, 0), "float32"),
        (["model=alexnet"], "cuda", (9, 0), "float32"),
        (["precision=float32"], "cuda", (9, 0), "float32"),
        (["precision=tf32"], "cpu", (9, 0), "tf32"),
    ],
)
def test_auto_is_lower_only_for_a_checked_model_on_a_gpu_that_has_it(
    monkeypatch, keys, device, capability, expected
):
    monkeypatch.setitem(precision.CHECKED_ON_A_GPU, "resnet20", "bfloat16")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    config = compose_config(["dataset=cifar10", *keys])
    assert precision.settled_precision(config, torch.device(device)) == expected


def test_a_run_stores_what_auto_stood_for_and_is_the_run_of_that_precision(bdlrun):
    for keys in ([], ["precision=float32"]):
        assert bdlrun(*QUICK, "reference=none", *keys).status == 0
    (folder,) = Path("outputs").iterdir()
    assert Result.load(folder).config.precision == "float32"


@pytest.mark.parametrize(("lowered", "expected"), [("float32", "ieee"), ("bfloat16", "tf32")])
def test_held_out_rows_use_tensor_cores_only_if_the_training_does(monkeypatch, lowered, expected):
    problem = small_problem("alexnet")
    problem.precision = lowered
    trainer = Trainer(problem, Batching(batch_size=4), seed=0, total_epochs=1, holdout=0.2)
    training, seen = trainer.start([0], 0, problem.initial(0, [0])), []

    def watched(self, theta, *_, **__):
        seen.append(torch.backends.cudnn.conv.fp32_precision)
        return torch.zeros(len(theta), dtype=torch.float64)

    monkeypatch.setattr(type(problem), "log_likelihood", watched)
    with exact_arithmetic():
        trainer.keep_best(training)
    assert seen == [expected]


def test_a_method_that_accepts_or_rejects_refuses_it(bdlrun):
    outcome = bdlrun("method=hmc", "precision=tf32")
    assert (outcome.status, "Leave precision out" in outcome.err) == (2, True)


def test_a_run_says_where_it_gains_nothing(bdlrun, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    assert lacks_hardware_for("bfloat16", CPU) is None
    outcome = bdlrun(*QUICK, *SHORT_HMC, "precision=tf32")
    assert "changes nothing" in outcome.err
    assert "the float32 kernel is faster" in outcome.out
