"""posteriors and laplace-torch on a problem's own module, prior, likelihood and rows."""

import copy
import time
from collections.abc import Callable
from typing import Any

import posteriors
import torch
from harness import Point
from laplace import Laplace
from torch import Tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils.data import DataLoader, TensorDataset

from bdlrun.problem import Problem

_BATCH, _MAP_EPOCHS, _DRAWS = 64, 200, 1000


def _started(problem: Problem) -> tuple[torch.nn.Module, Callable[..., tuple[Tensor, Tensor]]]:
    """The module at our own first start, and its log-posterior from a batch."""
    torch.manual_seed(0)
    module = copy.deepcopy(problem.network.module).requires_grad_()
    vector_to_parameters(problem.initial(0, [0])[0], module.parameters())

    def log_posterior(values: dict[str, Tensor], rows: Tensor) -> tuple[Tensor, Tensor]:
        outputs = torch.func.functional_call(module, values, problem.inputs[rows])
        fit = problem.likelihood.log_prob(outputs, problem.targets[rows]).mean() * problem.rows
        squares = sum(value.square().sum() for value in values.values())
        return fit - squares / (2 * problem.prior.variance), torch.tensor([])

    return module, log_posterior


def sgld(problem: Problem, lr: float, passes: int, distance: Callable[[Any], float]) -> list[Point]:
    """The first fifth is burn-in."""
    module, log_posterior = _started(problem)
    transform = posteriors.sgmcmc.sgld.build(log_posterior, lr)
    state = transform.init({name: value.detach() for name, value in module.named_parameters()})
    started, draws = time.perf_counter(), []
    for _ in range(passes):
        for rows in torch.randperm(problem.rows).split(_BATCH):
            state, _ = transform.update(state, rows)
        draws.append(parameters_to_vector(state.params.values()))
    seconds = time.perf_counter() - started
    return [Point(passes, seconds, distance(torch.stack(draws[passes // 5 :])))]


def laplace(
    problem: Problem, test: Tensor, distance: Callable[[Tensor], float]
) -> dict[str, list[Point]]:
    """Three forms at one MAP, each through the linearised network."""
    module, log_posterior = _started(problem)
    optimizer = torch.optim.Adam(module.parameters(), 1e-2, maximize=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _MAP_EPOCHS)
    started = time.perf_counter()
    for _ in range(_MAP_EPOCHS):
        for rows in torch.randperm(problem.rows).split(_BATCH):
            optimizer.zero_grad()
            log_posterior(dict(module.named_parameters()), rows)[0].backward()
            optimizer.step()
        schedule.step()
    training, task, targets = (
        time.perf_counter() - started,
        problem.likelihood.task,
        problem.targets,
    )
    keys = {"prior_precision": 1 / problem.prior.variance}
    if task == "regression":
        targets, keys["sigma_noise"] = targets[:, None], problem.likelihood.kernel_form.value
    loader, found = DataLoader(TensorDataset(problem.inputs, targets), 256), {}
    for weights, form in (("last_layer", "full"), ("all", "full"), ("all", "kron")):
        started = time.perf_counter()
        fitted = Laplace(copy.deepcopy(module), task, weights, form, **keys)
        fitted.fit(loader)
        seconds = training + time.perf_counter() - started
        outputs = fitted.functional_samples(test, pred_type="glm", n_samples=_DRAWS).detach()
        passes = _MAP_EPOCHS + problem.likelihood.outputs
        found[f"{weights} {form}"] = [Point(passes, seconds, distance(outputs))]
    return found
