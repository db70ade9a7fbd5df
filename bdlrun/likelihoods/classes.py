"""The built-in likelihoods for classification."""

from dataclasses import dataclass, replace
from typing import final

from torch import Tensor
from torch.nn import functional

from bdlrun.core.kernel_layout import KernelForm
from bdlrun.errors import UsageError
from bdlrun.likelihoods.base import ClassLikelihood


@final
@dataclass(kw_only=True)
class Categorical(ClassLikelihood):
    """The outputs are logits, one for each class. The targets are class numbers from 0."""

    kind = "categorical"

    def for_one_target(self, classes: int) -> "Categorical":
        likelihood = replace(self)
        likelihood.outputs = classes
        return likelihood

    @property
    def kernel_form(self) -> KernelForm:
        return KernelForm("categorical")

    def logits(self, outputs: Tensor) -> Tensor:
        return outputs


@final
@dataclass(kw_only=True)
class Bernoulli(ClassLikelihood):
    """One output for each target, which is the logit of class 1. The targets are 0 or 1."""

    kind = "bernoulli"

    def for_one_target(self, classes: int) -> "Bernoulli":
        if classes > 2:
            raise UsageError(
                f"likelihood=bernoulli is for two classes, and the target has {classes}. Use "
                "likelihood=categorical."
            )
        return self

    @property
    def kernel_form(self) -> KernelForm:
        return KernelForm("bernoulli")

    def logits(self, outputs: Tensor) -> Tensor:
        return functional.pad(outputs, (1, 0))
