"""The papers' figures. Heavy imports wait, so that a mistake in the command shows at once."""

from typing import TYPE_CHECKING

import numpy as np

from bdlrun.runs.result import Result
from bdlrun.settings import data_folder

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from torch import Tensor

WALK_ANCHORS, WALK_PRIOR_VARIANCE = 117, 0.2
_WALKS_SIMULATED, _WALKS_SHOWN, _IMAGES_SHOWN = 10_000, 4, 8


def sure_and_unsure(_: str, run: Result | None) -> dict[str, "Figure"]:
    from bdlrun.data import load_dataset
    from bdlrun.reporting.figures.images import image_cards

    if run is None:
        return {}
    config, probs = run.config, run.predictions()["probs"]
    dataset = load_dataset(config.dataset, data_folder(config.data_dir))
    order, figures = np.argsort(-probs.max(1), kind="stable"), {}
    for name, rows in (("sure", order[:_IMAGES_SHOWN]), ("unsure", order[::-1][:_IMAGES_SHOWN])):
        shown = dataset.test.take(rows)
        figures[name] = image_cards(
            shown.inputs[:], probs[rows], shown.targets, dataset.class_names
        )
    return figures


def walk(step_std: str, _: Result | None) -> dict[str, "Figure"]:
    from bdlrun.reporting.figures.anchors import anchor_walks

    chain = _simulate(float(step_std))[0]
    return {"walk": anchor_walks(chain[:, :_WALKS_SHOWN].numpy(), WALK_PRIOR_VARIANCE**0.5)}


def walk_span(step_std: float) -> float:
    return _simulate(step_std)[1]


def _simulate(step_std: float) -> tuple["Tensor", float]:
    import torch

    from bdlrun.core.randomness import derive
    from bdlrun.methods.adaptation import anchor_span
    from bdlrun.methods.ensembles.sae import simulated_anchors
    from bdlrun.priors import Gaussian
    from bdlrun.priors.density import CentredGaussian

    prior = CentredGaussian(Gaussian(variance=WALK_PRIOR_VARIANCE), torch.zeros(_WALKS_SIMULATED))
    rng = derive(0, "walk figure")
    chain = simulated_anchors(prior, step_std, WALK_ANCHORS, rng)
    return chain, anchor_span.span(prior, chain)
