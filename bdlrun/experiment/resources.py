"""Which device suits a run, and whether the run can fit at all."""

import contextlib
import itertools
import math

import psutil
import torch
from torch import nn

from bdlrun.core.devices import resolve_device
from bdlrun.core.network.cost import row_cost
from bdlrun.data import Dataset
from bdlrun.errors import UsageError
from bdlrun.methods import Gibbs
from bdlrun.methods.base import Keys
from bdlrun.problem import Problem
from bdlrun.settings import MlpSettings, ModelSettings

# A problem stays on the CPU if one pass of its chains over the training rows takes no more
# multiplications than this. The CPU's kernels need a few milliseconds for them, which a GPU would
# spend on launches.
_MULTIPLICATIONS_OF_A_SMALL_PROBLEM = 8e7
# At least this many chains are counted, so that most methods of a comparison share a device.
_USUAL_CHAINS = 4
# A GPU sweeps each Gibbs chain of an MLP on one of its processors. In that time, one thread of a
# CPU sweeps about this many chains.
_GIBBS_CHAINS_FOR_A_THREAD = 10


def choose_device(
    name: str, module: nn.Module, dataset: Dataset, method: Keys
) -> tuple[torch.device, str | None]:
    """Gives the device, and the reason where there was a choice.

    It counts operations and threads, and reads no clock, so all jobs of a sweep choose alike.
    """
    device = resolve_device(name)
    if name != "auto" or device.type == "cpu":
        return device, None
    rows = torch.from_numpy(dataset.preprocessor.scale_inputs(dataset.train.inputs[:2]))
    chains = max(_USUAL_CHAINS, getattr(method, "chains", None) or 1)
    if (
        row_cost(module, rows, 0).multiplications * len(dataset.train) * chains
        <= _MULTIPLICATIONS_OF_A_SMALL_PROBLEM
    ):
        return torch.device("cpu"), "the problem is too small to repay a GPU's launches"
    if _sweeps_faster_on_the_cpu(method, module):
        return torch.device("cpu"), "a GPU is faster only for many more chains of Gibbs"
    if device.type == "mps" and method.needs_float32:
        return torch.device("cpu"), "accepting and rejecting need float64, which Apple's GPU lacks"
    return device, "the problem is large enough for a GPU"


def _sweeps_faster_on_the_cpu(method: Keys, module: nn.Module) -> bool:
    if not isinstance(method, Gibbs) or method.engine == "torch":
        return False
    is_mlp = isinstance(module, nn.Sequential) and all(
        isinstance(layer, nn.Linear) or not list(layer.parameters()) for layer in module
    )
    return is_mlp and method.chains <= _GIBBS_CHAINS_FOR_A_THREAD * torch.get_num_threads()


def require_room_for_model(
    model: ModelSettings, input_shape: tuple[int, ...], outputs: int
) -> None:
    if isinstance(model, MlpSettings):
        widths = [math.prod(input_shape), *model.hidden, outputs]
        parameters = sum((fan_in + 1) * fan_out for fan_in, fan_out in itertools.pairwise(widths))
        # There are about 8 float32 copies: the module, its given values, and the draws and
        # gradients of the first check.
        _require({"model.hidden": 4 * 8 * parameters}, torch.device("cpu"))


def require_room_for_method(method: Keys, problem: Problem, test_rows: int) -> None:
    _require(method.least_memory(problem.size), problem.device)
    sums = 8 * test_rows * problem.likelihood.outputs * (getattr(method, "chains", None) or 1)
    _require({"method.chains": sums}, torch.device("cpu"))


def _require(needs: dict[str, int], device: torch.device) -> None:
    if device.type == "cuda":
        room = torch.cuda.get_device_properties(device).total_memory
    else:
        room = psutil.virtual_memory().total
        with contextlib.suppress(AttributeError):  # not every system has such limits
            limit = psutil.Process().rlimit(psutil.RLIMIT_AS)[0]
            room = min(room, limit) if limit > 0 else room
    for key, need in needs.items():
        if need > room:
            raise UsageError(
                f"This run needs at least {need / 1e9:,.1f} GB of memory, and {device} has "
                f"{room / 1e9:,.1f} GB. Lower {key}."
            )
