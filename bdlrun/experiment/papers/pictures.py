"""The papers' figures. Slow imports wait, so that a mistake in the command shows at once."""

from typing import TYPE_CHECKING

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


def sure_and_unsure(_: str, run: Result | None) -> dict[str, "Figure"]:
    """Shows the test images with the highest and the lowest top probability."""
    from bdlrun.data import load_dataset
    from bdlrun.reporting.report.prediction_panels import image_panels

    if run is None:
        return {}
    dataset = load_dataset(run.config.dataset, data_folder(run.config.data_dir))
    panels = zip(("sure", "unsure"), image_panels(run.predictions(), dataset), strict=False)
    return {name: panel.figure for name, panel in panels if panel.figure}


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
