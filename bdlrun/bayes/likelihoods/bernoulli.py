"""One output: the logit of the second of two classes."""

from typing import Any, final

from torch import Tensor
from torch.nn import functional

from bdlrun.bayes.likelihoods.base import ClassLikelihood
from bdlrun.errors import UsageError
from bdlrun.kernels.layout import KernelForm


@final
class Bernoulli(ClassLikelihood):
    outputs, kernel_form = 1, KernelForm("bernoulli")

    @classmethod
    def of(cls, settings: Any, classes: int, given: Any = None) -> "Bernoulli":
        if classes > 2:
            raise UsageError(
                f"likelihood=bernoulli is for two classes, and the target has {classes}. Use "
                "likelihood=categorical."
            )
        return cls()

    def logits(self, outputs: Tensor) -> Tensor:
        return functional.pad(outputs, (1, 0))
