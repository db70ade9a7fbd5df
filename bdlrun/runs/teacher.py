"""Judging a method by the network that made its labels, where no reference is affordable.

If that network is a draw from the prior, the model is exactly right. The expected KL from the
teacher to a method's predictive is then the true posterior's, plus the expected KL from that
posterior's predictive to the method's. So methods differ in it as they do in their distance.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from bdlrun.core.user_distributions import sample_with
from bdlrun.likelihoods.base import ClassLikelihood, Likelihood

# A dyadic batch has this many labels, all at two test rows (Osband et al. 2022).
_LABELS_IN_A_BATCH = 10
# Each test row begins this many batches, each with another row as its partner.
_BATCHES_FOR_A_ROW = 4
# Where a row's possible labels cannot be listed, its KL is estimated from this many draws of them.
_LABELS_FOR_A_ROW = 40
# The running predictive sums a term over the draws as a logarithm if its name ends so.
_SINGLE = "teacher log_density"
_JOINT = "joint log_density"
_WEIGHT = "teacher weight"


class Teacher:
    """The teacher's labels for the test rows are fixed, so all methods are scored on the same."""

    def __init__(self, likelihood: Likelihood, outputs: Tensor, rng: np.random.Generator) -> None:
        """`outputs` are the teacher's on the test rows."""
        self._likelihood, outputs, rows = likelihood, outputs.cpu().double(), len(outputs)
        self._has_classes = isinstance(likelihood, ClassLikelihood)
        count = _LABELS_IN_A_BATCH if self._has_classes else _LABELS_FOR_A_ROW
        self._labels = sample_with(likelihood.distribution(outputs), rng, count)
        shape = (rows, _BATCHES_FOR_A_ROW)
        self._partners = torch.from_numpy(rng.integers(rows, size=shape))
        self._labels_of_the_first_row = torch.from_numpy(
            rng.binomial(_LABELS_IN_A_BATCH, 0.5, shape)
        )
        self._single, self._joint = self._log_probs(outputs[None])

    def terms(self, outputs: Tensor) -> dict[str, Tensor]:
        """Gives what draws with these `outputs[draws, rows, outputs]` add to the running sums."""
        single, joint = self._log_probs(outputs.cpu())
        weights = (self._single if self._has_classes else 0 * self._single).softmax(-1)
        return {
            _SINGLE: (single - self._single).where(weights > 0, 0),
            _JOINT: joint - self._joint,
            _WEIGHT: weights.expand_as(single),
        }

    def _log_probs(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Gives `[draws, rows, classes or labels]`, and `[draws, rows, batches]`."""
        likelihood, draws = self._likelihood, len(outputs)
        if isinstance(likelihood, ClassLikelihood):
            single = likelihood.logits(outputs).log_softmax(-1)
            of_labels = single.gather(-1, self._labels.T.expand(draws, -1, -1))
        else:
            by_label = [likelihood.log_prob(outputs, labels) for labels in self._labels]
            single = of_labels = torch.stack(by_label, -1)
        # A batch takes its first labels from its own row, and the last ones from its partner.
        labels = of_labels[..., :_LABELS_IN_A_BATCH]
        is_of_first_row = (
            torch.arange(_LABELS_IN_A_BATCH) < self._labels_of_the_first_row[..., None]
        )
        return single, labels[:, :, None].where(is_of_first_row, labels[:, self._partners]).sum(-1)


def teacher_scores(means: Mapping[str, np.ndarray]) -> dict[str, float]:
    """Gives the scores from the terms' means over the draws, or none without a teacher."""
    if _SINGLE not in means:
        return {}
    by_row = -(means[_WEIGHT] * means[_SINGLE]).sum(1)
    return {"teacher_kl": float(by_row.mean()), "joint_kl": float(-means[_JOINT].mean())}
