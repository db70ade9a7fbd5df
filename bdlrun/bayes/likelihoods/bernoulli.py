"""One output: the logit of the second of two classes."""

from typing import final

from torch import Tensor
from torch.nn import functional

from bdlrun.bayes.likelihoods.base import ClassLikelihood


@final
class Bernoulli(ClassLikelihood):
    outputs = 1

    def logits(self, outputs: Tensor) -> Tensor:
        return functional.pad(outputs, (1, 0))
