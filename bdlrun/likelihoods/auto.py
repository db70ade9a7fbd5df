"""The likelihood that the targets suggest."""

from dataclasses import dataclass

from bdlrun.likelihoods.base import Likelihood
from bdlrun.likelihoods.classes import Bernoulli, Categorical
from bdlrun.likelihoods.gaussian import Gaussian


@dataclass(kw_only=True)
class Auto(Likelihood):
    """Gaussian for quantities, Bernoulli for one logit or several labels, and else categorical.

    Args:
        noise_std: As for `Gaussian`, if the targets are quantities.
    """

    kind = "auto"

    def for_targets(self, classes: int, count: int = 1, outputs: int | None = None) -> Likelihood:
        family: type[Likelihood] = Gaussian
        if classes:
            family = Bernoulli if outputs == 1 or count > 1 else Categorical
        return family(noise_std=self.noise_std).for_targets(classes, count, outputs)
