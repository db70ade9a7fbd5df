"""The prior predictive, so that a prior which is far too wide or too narrow shows."""

import numpy as np
import torch
from torch import Tensor

from bdlrun.core.devices import exact_arithmetic
from bdlrun.data import Dataset
from bdlrun.likelihoods import Likelihood
from bdlrun.likelihoods.base import Several
from bdlrun.problem import Problem
from bdlrun.reporting.figures.names import fitted
from bdlrun.reporting.figures.prior import prior_beside_posterior
from bdlrun.reporting.report.panel import Panel
from bdlrun.reporting.report.predictive_slice import some_outputs
from bdlrun.runs.posterior import RunPosterior

_MOST_DRAWS, _MOST_ROWS, _MULTIPLICATIONS = 100, 200, 2e10
# The prior's spread of the mean, over that of the targets.
_FAR_TOO_WIDE, _FAR_TOO_NARROW = 20.0, 0.05


@exact_arithmetic()
def prior_panel(problem: Problem, dataset: Dataset, posterior: RunPosterior | None) -> Panel:
    passes = _MULTIPLICATIONS / problem.network.row_cost.multiplications
    draws = int(np.clip(min(passes**0.5, 2e7 / problem.size), 4, _MOST_DRAWS))
    count = int(np.clip(passes / draws, 4, _MOST_ROWS))
    rows = problem.inputs[:: -(-problem.rows // count)]
    outputs = {
        "prior": problem.network.outputs(problem.from_prior(0, "figure", range(draws)), rows)
    }
    if posterior is not None and len(posterior):
        outputs["posterior"] = some_outputs(posterior, rows, draws)
    values = {
        name: _predicted(problem.likelihood.unweighted, dataset, each.cpu().double())
        for name, each in outputs.items()
    }
    caption = f"Each of {draws} networks from the prior, on {len(rows)} training rows"
    caption += ", beside networks from this run." if len(values) > 1 else "."
    if dataset.class_names:
        chance, typical = 1 / len(dataset.class_names), float(np.median(values["prior"]))
        label, limits = "a network's top probability", (chance, 1.0)
        is_wide, is_narrow = typical > 0.9999, typical < 1.02 * chance
        caption += f" Under the prior, a typical top probability is {typical:.3f}."
    else:
        assert dataset.train.targets is not None
        targets = dataset.train.targets.reshape(problem.rows, -1)[:, 0]
        values |= {"posterior": values.get("posterior", targets[:0]), "targets": targets}
        values = {name: own for name, own in values.items() if own.size}
        ends = np.quantile(values["prior"], (0.16, 0.84), method="nearest")
        ratio = float(np.ptp(ends) / 2 / (targets.std() or 1))
        label = f"a network's mean for {fitted(_first_target(dataset), 20)}"
        reach = 5 * np.ptp(targets)
        low, high = np.quantile(values["prior"], (0.02, 0.98), method="nearest")
        limits = (
            float(np.clip(low, targets.min() - reach, targets.min())),
            float(np.clip(high, targets.max(), targets.max() + reach)),
        )
        is_wide, is_narrow = ratio > _FAR_TOO_WIDE, ratio < _FAR_TOO_NARROW
        caption += f" The prior's means spread {ratio:.2g} times as widely as the targets."
    if is_wide or is_narrow:
        caption += f" That is a very {'wide' if is_wide else 'narrow'} prior."
        caption += " Its width follows prior.variance and prior.scaling."
    return Panel(
        "prior",
        "The prior's own predictions",
        caption,
        prior_beside_posterior(values, label, limits),
    )


def _first_target(dataset: Dataset) -> str:
    return next(iter(dataset.target_names), dataset.preprocessor.target_name or "the target")


def _predicted(likelihood: Likelihood, dataset: Dataset, outputs: Tensor) -> np.ndarray:
    """For the first target: each network's top probability, or its mean in the target's unit."""
    scaling = dataset.preprocessor.target_scaling.of_column(0)
    if isinstance(likelihood, Several):
        outputs = likelihood.by_target(outputs)[..., 0, :]
        likelihood = likelihood.of_one_target
    each = likelihood.distribution(outputs.nan_to_num())
    if isinstance(each, torch.distributions.Categorical):
        return each.probs.amax(-1).numpy()
    return scaling.undo(each.mean.nan_to_num(0, 1e100, -1e100).numpy())
