"""The outputs are logits, one for each class."""

from typing import Any, final

from torch import Tensor

from bdlrun.bayes.likelihoods.base import ClassLikelihood
from bdlrun.kernels.layout import KernelForm


@final  # a subclass would inherit a kernel form that is not its own
class Categorical(ClassLikelihood):
    kernel_form = KernelForm("categorical")

    def __init__(self, classes: int) -> None:
        self.outputs = classes

    @classmethod
    def of(cls, settings: Any, classes: int, given: Any = None) -> "Categorical":
        return cls(classes)

    def logits(self, outputs: Tensor) -> Tensor:
        return outputs
