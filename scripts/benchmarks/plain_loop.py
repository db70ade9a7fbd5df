"""The baseline: an anchored ensemble as one would first write it in PyTorch."""

import copy

import torch
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from bdlrun.methods import AE
from bdlrun.problem import Problem


class PlainMember:
    """The same module, rows, batch size, optimiser and best-epoch selection as ours."""

    def __init__(self, problem: Problem, settings: AE) -> None:
        self.problem = problem
        self.model = copy.deepcopy(problem.network.module).requires_grad_()
        self.anchors = [problem.prior.std * torch.randn_like(p) for p in self.model.parameters()]
        held_out = round(settings.holdout * problem.rows)
        self.held_out = problem.inputs[:held_out], problem.targets[:held_out]
        self.rows = TensorDataset(problem.inputs[held_out:], problem.targets[held_out:])
        self.loader = DataLoader(self.rows, settings.batch_size, shuffle=True)
        adam = settings.optimizer
        self.optimizer = torch.optim.Adam(
            self.model.parameters(), adam.lr, (adam.beta1, adam.beta2)
        )
        self.schedule = torch.optim.lr_scheduler.CosineAnnealingLR(
            self.optimizer, settings.epochs * len(self.loader), adam.final_lr
        )
        self.best_loss = torch.inf

    def loss(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        outputs = self.model(inputs)
        if targets.is_floating_point():
            variance = functional.softplus(outputs[:, 1]).square()
            nll = functional.gaussian_nll_loss(outputs[:, 0], targets, variance)
        else:
            nll = functional.cross_entropy(outputs, targets)
        pairs = zip(self.model.parameters(), self.anchors, strict=True)
        distance = sum((weights - anchor).square().sum() for weights, anchor in pairs)
        return nll + distance / (2 * self.problem.prior.variance * len(self.rows))

    def epoch(self) -> None:
        for inputs, targets in self.loader:
            self.optimizer.zero_grad()
            self.loss(inputs, targets).backward()
            self.optimizer.step()
            self.schedule.step()
        with torch.no_grad():
            loss = self.loss(*self.held_out).item()
        if loss < self.best_loss:
            self.best_loss, self.best = loss, copy.deepcopy(self.model.state_dict())
