"""The papers' figures. Slow imports wait, so that a mistake in the command shows at once."""

from typing import TYPE_CHECKING

import numpy as np

from bdlrun.runs.result import Result
from bdlrun.settings import data_folder

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from torch import Tensor

# A chain of SAE has this many members on CIFAR-10 at 1,000 epochs.
WALK_ANCHORS = 117
# The prior of CIFAR-10's network has this variance.
WALK_PRIOR_VARIANCE = 0.2
# A mean over this many coordinates gives the span to the two decimals that are printed.
_WALKS_SIMULATED = 10_000
# More lines than this could not be told apart.
_WALKS_SHOWN = 4
# The images fill four rows of two.
_IMAGES_SHOWN = 8


def sure_and_unsure(_: str, run: Result | None) -> dict[str, "Figure"]:
    """Shows the test images with the highest and the lowest top probability."""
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
    """Draws a few coordinates of SAE's guided walk. The row's name is the walk's step."""
    from bdlrun.reporting.figures.anchors import anchor_walks

    chain = _simulate(float(step_std))[0]
    return {"walk": anchor_walks(chain[:, :_WALKS_SHOWN].numpy(), WALK_PRIOR_VARIANCE**0.5)}


def walk_span(step_std: float) -> float:
    return _simulate(step_std)[1]


def _simulate(step_std: float) -> tuple["Tensor", float]:
    """Gives a walk's anchors, and the fraction of the prior's variance that they span."""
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
