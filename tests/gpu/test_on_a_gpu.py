import pytest
import torch

from bdlrun.core.devices import explained_memory_errors
from bdlrun.errors import BdlrunError
from bdlrun.methods import AE, Gibbs
from bdlrun.settings.conf_folder import method_class
from tests.gpu import comparisons
from tests.gpu.comparisons import EXACT_SAMPLERS, MODELS, SHORT_RUNS, problem_on
from tests.gpu.sweeps import CASES, LARGE_CASES, Case, repeats_exactly, triton_engine
from tests.problems import BRIEF, CPU, all_draws

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("method", SHORT_RUNS)
@pytest.mark.parametrize("model", [*MODELS, "regression"])
def test_draws_are_the_cpus(cuda, model, method):
    problems = problem_on(model, cuda), problem_on(model, CPU)
    error = comparisons.draw_error(SHORT_RUNS[method], *problems)
    assert error < comparisons.DRAW_TOLERANCES[method]


@pytest.mark.parametrize("model", [*MODELS, "regression"])
def test_predictions_are_the_cpus(cuda, model):
    error = comparisons.prediction_error(problem_on(model, cuda), problem_on(model, CPU))
    assert error < comparisons.PREDICTION_TOLERANCE


@pytest.mark.parametrize("method", EXACT_SAMPLERS)
def test_samplers_reach_a_known_posterior(cuda, method):
    assert comparisons.moment_error(EXACT_SAMPLERS[method], cuda) < comparisons.STANDARD_ERRORS


@pytest.mark.parametrize("made_on_the_gpu", [True, False])
def test_a_checkpoint_and_a_posterior_open_on_the_other_device(cuda, tmp_path, made_on_the_gpu):
    devices = (cuda, CPU) if made_on_the_gpu else (CPU, cuda)
    assert comparisons.moved_run_error(tmp_path, *devices) < comparisons.PREDICTION_TOLERANCE


@pytest.mark.parametrize("name", CASES | LARGE_CASES)
def test_the_kernels_sweep_is_the_torch_engines(cuda, triton, name):
    assert (CASES | LARGE_CASES)[name].disagreement(cuda) is None


def test_the_kernel_gives_equal_bits_every_time(cuda, triton):
    assert repeats_exactly(LARGE_CASES["paper"], cuda)


def test_auto_chooses_the_kernel(cuda, triton):
    plan = Gibbs().bind(problem_on("mlp", cuda), 0).plan
    assert plan.execution.startswith("triton engine")
    assert not plan.warnings


def test_a_sweep_does_not_wait_for_the_host(cuda, triton):
    rule = Case().rule(cuda)
    engine, trial = triton_engine(rule), Case().trial(rule)
    expected = engine.sweep(*trial)
    torch.cuda.set_sync_debug_mode("error")
    try:
        sweep = engine.sweep(*trial)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(sweep.theta, expected.theta)


def test_running_out_of_gpu_memory_is_explained(cuda):
    with pytest.raises(BdlrunError, match="group_size"), explained_memory_errors(AE()):
        torch.empty(2**46, device=cuda)


@pytest.mark.parametrize("method", ["ae", "hmc", "mclmc", "sghmc"])
def test_compiled_steps_pass_their_check_and_are_replayed(cuda, triton, method):
    problem = problem_on("mlp", cuda)
    bound = method_class(method)(**BRIEF[method], compile=True).bind(problem, 0)
    all_draws(bound)
    assert bound.plan.execution.startswith("compiled autograd")
    assert not problem.network.declined
