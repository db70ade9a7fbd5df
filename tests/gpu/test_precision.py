import pytest
import torch

from bdlrun.core.devices import lacks_hardware_for
from bdlrun.experiment import run
from bdlrun.likelihoods import Categorical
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


def test_a_method_that_accepts_or_rejects_refuses_it(bdlrun):
    outcome = bdlrun("method=hmc", "precision=tf32")
    assert (outcome.status, "Leave precision out" in outcome.err) == (2, True)


def test_a_run_says_where_it_gains_nothing(bdlrun, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    assert lacks_hardware_for("bfloat16", CPU) is None
    outcome = bdlrun(*QUICK, *SHORT_HMC, "precision=tf32")
    assert "changes nothing" in outcome.err
    assert "the float32 kernel is faster" in outcome.out
