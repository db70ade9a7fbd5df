"""The Langevin step of the groups' log-variances, which the pilot chains take after each round.

For a group of n weights w with the variance v, the log-evidence's slope in log v is the posterior
mean of either of these:

    centred        -(n + sum w d log-prior / d w) / 2, or for a Gaussian (sum w^2 / v - n) / 2
    non-centred    sum w d log-likelihood / d w / 2

The first is precise where the data determines the weights. The second is precise where it does not,
so it lets a useless input's variance fall quickly. Each group mixes the two by their own noise.

There are only a few groups, so this is written in NumPy, whose calls cost less than torch's.
"""

from dataclasses import dataclass

import numpy as np
import torch

from bdlrun.core.randomness import derive_on
from bdlrun.methods.empirical_bayes.groups import Groups

# The first round moves the slopes' noise this fraction of the way to its own value.
_FORGETTING = 0.1
# That fraction has fallen to half after this many rounds.
_ROUNDS_TO_HALVE_FORGETTING = 30
# Under the hyperprior, a layer's log-variance has this deviation around its usual value.
_LAYER_STD = 2.0
# The common centre of the inputs' log-variances has this deviation.
_CENTRE_STD = 3.0
# Around that centre, they are Student's t with these few degrees of freedom, for heavy tails.
_INPUTS_DF = 2.0
# The scale of that Student's t is fitted, up to this limit.
_WIDEST_SCALE = 2.0


@dataclass
class Hyperprior:
    """The prior of the groups' offsets, which are their log-variances less the usual values.

    A layer's offset is Gaussian. Those of the inputs are Student's t around a common centre, which
    is fitted with their scale. So a few inputs may stand far out, as in a sparse problem, and all
    may draw together, as in a dense one.
    """

    is_of_input: np.ndarray
    centre: float = 0.0
    scale: float = 1.0

    def slope(self, offsets: np.ndarray) -> np.ndarray:
        """The gradient of its log-density."""
        for_inputs = self._weights(offsets) * (self.centre - offsets)
        return np.where(self.is_of_input, for_inputs, -offsets / _LAYER_STD**2)

    def information(self) -> np.ndarray:
        """Its Fisher information, which is the mean square of that slope."""
        for_inputs = (_INPUTS_DF + 1) / (_INPUTS_DF + 3) / self.scale**2
        return np.where(self.is_of_input, for_inputs, 1 / _LAYER_STD**2)

    def refit(self, offsets: np.ndarray) -> None:
        """Takes a step of EM. Two made-up inputs at the scale 1 keep few real ones from merging."""
        of_inputs = offsets[self.is_of_input]
        weights = self._weights(of_inputs)
        self.centre = float(weights @ of_inputs / (weights.sum() + 1 / _CENTRE_STD**2))
        squares = self.scale**2 * float(weights @ (of_inputs - self.centre) ** 2)
        self.scale = min(_WIDEST_SCALE, ((squares + 2) / (len(of_inputs) + 2)) ** 0.5)

    def _weights(self, offsets: np.ndarray) -> np.ndarray:
        """Each offset's expected precision, if Student's t is seen as a mixture of Gaussians."""
        return (_INPUTS_DF + 1) / (_INPUTS_DF * self.scale**2 + (offsets - self.centre) ** 2)


class VarianceSampler:
    """Holds the log-variances. Its seed is fixed, so all runs of a problem get the same prior."""

    def __init__(self, groups: Groups, log_variances: np.ndarray) -> None:
        self.log_variances = log_variances
        # No log-variance rises above this, once `stop_rising` has set it.
        self.ceiling: np.ndarray | None = None
        self._groups, self._hyperprior = groups, Hyperprior(groups.is_of_input)
        # The running mean square of each group's non-centred slope.
        self._slope_noise = groups.sizes / 2
        self._generator = derive_on(torch.device("cpu"), 0, "pilot")
        self._steps = 0

    def step(self, w: np.ndarray, of_prior: np.ndarray, of_likelihood: np.ndarray) -> np.ndarray:
        """Takes the weights' distances from their mean, and the two parts of their gradient.

        All are `[chains, parameters]`. It returns the fraction by which each group's weights must
        stretch: they follow their deviation as far as the group is non-centred.
        """
        groups, n = self._groups, self._groups.sizes
        centred = -(n + groups.mean_sums(w * of_prior)) / 2
        non_centred = groups.sums(w * of_likelihood) / 2
        # The step adapts ever more slowly, as one that followed the state would favour large v.
        forgetting = _FORGETTING / (1 + self._steps / _ROUNDS_TO_HALVE_FORGETTING)
        mean_square = (non_centred**2).sum(0) / len(w)
        self._slope_noise += forgetting * (mean_square - self._slope_noise)
        centring = self._slope_noise / (self._slope_noise + n / 2)  # the centred noise is n / 2

        offsets = self.log_variances - groups.usual
        self._hyperprior.refit(offsets)
        slope = centring * centred + (1 - centring) * non_centred.sum(0) / len(w)
        slope += self._hyperprior.slope(offsets)
        # Each group's step size is the inverse of its slope's noise.
        step_size = 1 / (centring * n / 2 + self._hyperprior.information())
        noise = torch.randn(len(n), generator=self._generator, device="cpu").numpy()
        change = (step_size / 2 * slope + np.sqrt(step_size) * noise).clip(-1, 1) * ~groups.is_held
        if self.ceiling is not None:
            change = np.minimum(change, self.ceiling - self.log_variances)
        self.log_variances = self.log_variances + change
        self._steps += 1
        return np.expm1((1 - centring) * change / 2)

    def stop_rising(self, w: np.ndarray) -> None:
        """Makes the present log-variances the ceiling, with room for weights that were given."""
        groups = self._groups
        ceiling = np.max([self.log_variances, groups.usual, groups.log_means(w**2)], 0)
        # Any input may still rise as high as the highest one.
        highest_input = max(ceiling[groups.is_of_input], default=0.0)
        self.ceiling = np.where(groups.is_of_input, highest_input, ceiling)
