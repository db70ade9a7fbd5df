"""SGLD's 1,000 passes over digits on one thread: built in, and as a researcher would write it."""

import statistics
from dataclasses import dataclass
from typing import Any

import torch
from harness import show, show_hardware

import bdlrun
from bdlrun.methods import SGLD, MarkovChain
from bdlrun.methods.sgmcmc.sgld import sgld_update

KEYS = ["dataset=digits", "device=cpu", "threads=1", "report.enabled=false", "restart=true"]
STEP, SEEDS = 2e-4, 3


@dataclass(kw_only=True)
class StepByStep(SGLD):
    """No kernel computes a subclass's update, so only its gradients come from one."""

    def update(self, theta: Any, momentum: Any, g: Any, xi: Any, h: Any) -> Any:
        return sgld_update(theta, g, xi, h, self.temperature), momentum


@dataclass(kw_only=True)
class Own(MarkovChain):
    def first_state(self) -> torch.Tensor:
        return self.problem.initial(self.seed, range(self.chains))

    def transition(self, theta: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        for rows in torch.randperm(self.problem.rows).split(64):
            gradient = self.problem.value_and_gradient(theta, rows)[1]
            theta = theta + STEP * gradient + (2 * STEP) ** 0.5 * torch.randn_like(theta)
        return theta, theta


def main() -> None:
    show_hardware()
    methods = {
        "built in": SGLD(budget=1000),
        "built in, step by step": StepByStep(budget=1000),
        "one's own": Own(budget=1000, chains=2, burn_in=50),
    }
    runs: dict[str, list] = {name: [] for name in methods}
    for seed in range(SEEDS):
        for name, method in methods.items():
            runs[name].append(bdlrun.run(*KEYS, f"seed={seed}", method=method).metrics)
    rows = [
        {"SGLD": name}
        | {
            key: statistics.median(run[key] for run in own)
            for key in ("seconds", "total_variation")
        }
        for name, own in runs.items()
    ]
    show(f"Medians of {SEEDS} seeds", rows)


if __name__ == "__main__":
    main()
