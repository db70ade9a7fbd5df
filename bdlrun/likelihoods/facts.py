"""What is known of a row beside its target, and how that enters the likelihood.

Such a *fact* is one of these, and a row may have several:

    event       1 if the target was observed, and 0 if it is only known to be larger
    noise       the known deviation of the target's measurement, whose variance adds to the noise's
    exposure    the time or the population in which a count arose, which multiplies its rate

A noise and an exposure change a row's distribution, so predictions use them too. An event says only
what was observed of it. In a problem, the facts and the row's weight are further columns of the
targets.
"""

from collections.abc import Collection, Mapping

import numpy as np
import torch
from torch import Tensor, distributions
from torch.nn import functional

from bdlrun.core.devices import precise
from bdlrun.core.kernel_layout import KernelForm
from bdlrun.errors import UsageError
from bdlrun.likelihoods.base import Likelihood, ValueLikelihood
from bdlrun.likelihoods.mixture import Mixture
from bdlrun.likelihoods.negative_binomial import NegativeBinomial
from bdlrun.likelihoods.noise import Gaussian, MeanAndNoise
from bdlrun.likelihoods.poisson import Poisson
from bdlrun.likelihoods.target_map import TargetMap

# Each fact's values for some rows, `[..., rows]`, in the unit that the network sees.
Facts = Mapping[str, Tensor]

# An exposure of 0 counts as this, so that its logarithm is finite.
_LEAST_EXPOSURE = 1e-30
# To the kernels, a censored Gaussian is a mixture of one, whose target is not warped or bounded.
_AS_IT_IS = TargetMap()


def as_tensors(facts: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
    return {name: torch.tensor(values, device="cpu") for name, values in facts.items()}


def outputs_given(outputs: Tensor, facts: Facts) -> Tensor:
    """Gives the outputs, `[..., rows, outputs]`, that describe rows with these facts.

    The logarithm of an exposure is added to the first output. A known deviation follows the last,
    but is never the second, since that is the place of an inferred one.
    """
    if "exposure" in facts:
        offset = _log_exposure(facts).to(outputs)[..., None]
        outputs = outputs + functional.pad(offset, (0, outputs.shape[-1] - 1))
    if "noise" in facts:
        known_std = facts["noise"].to(outputs).expand(outputs.shape[:-1])
        padded = functional.pad(outputs, (0, max(0, 2 - outputs.shape[-1])))
        outputs = torch.cat([padded, known_std[..., None]], -1)
    return outputs


def log_prob_given(
    likelihood: Likelihood, outputs: Tensor, targets: Tensor, facts: Facts
) -> Tensor:
    """Gives each row's log-likelihood. A censored row has that of any larger target."""
    outputs = outputs_given(outputs, facts)
    if "event" not in facts:
        return likelihood.log_prob(outputs, targets)
    assert isinstance(likelihood, ValueLikelihood)
    is_observed = facts["event"].to(outputs.device) > 0
    log_densities = likelihood.log_prob(outputs, targets)
    return log_densities.where(is_observed, likelihood.log_survival(outputs, targets))


def _log_exposure(facts: Facts) -> Tensor:
    return precise(facts["exposure"]).clamp(min=_LEAST_EXPOSURE).log()


def require_suitable(likelihood: Likelihood, facts: Collection[str]) -> None:
    """Refuses a likelihood in which one of these facts has no meaning."""
    if "noise" in facts and not isinstance(likelihood, MeanAndNoise):
        raise UsageError(
            f"dataset.noise is the deviation of a noise around a mean, and likelihood="
            f"{likelihood.kind} has none. Use likelihood=auto, or leave dataset.noise out."
        )
    if "exposure" in facts and likelihood.kind not in ("poisson", "negative_binomial", "custom"):
        raise UsageError(
            f"dataset.exposure multiplies the rate of a count, and likelihood={likelihood.kind} "
            "has no rate. Use likelihood=auto, poisson or negative_binomial."
        )
    if "event" in facts and not _can_be_censored(likelihood):
        raise UsageError(
            "dataset.event needs a distribution function that torch can differentiate, and "
            f"likelihood={likelihood.kind} has none. Use likelihood=auto or likelihood=mixture, or "
            "one of your own with such a cdf, as Weibull and LogNormal have."
        )


@torch.enable_grad()
def _can_be_censored(likelihood: Likelihood) -> bool:
    if not isinstance(likelihood, ValueLikelihood):
        return False
    outputs = torch.zeros(1, likelihood.outputs, device="cpu", requires_grad=True)
    try:
        likelihood.log_survival(outputs, torch.ones(1, device="cpu")).sum().backward()
    except RuntimeError:  # Torch lacks the function or its derivative.
        return False
    return True


def with_facts(
    plain: Likelihood, targets: Tensor, weights: Tensor | None, facts: Facts
) -> tuple[Likelihood, Tensor]:
    """Gives the likelihood and the targets that a problem holds for such rows."""
    if weights is None and not facts:
        return plain, targets
    ones = torch.ones(len(targets), device=targets.device)
    likelihood = WithFacts(plain, targets, ones if weights is None else weights, facts)
    return likelihood, likelihood.targets


class WithFacts(Likelihood):
    """The likelihood of rows that have weights, and perhaps facts.

    Those are kept as columns behind a row's targets, with the weight last. So they go wherever the
    targets go, into any batch and any user's own method, and no sum over rows can miss them.
    """

    def __init__(self, plain: Likelihood, targets: Tensor, weights: Tensor, facts: Facts) -> None:
        self.plain, self.weights = plain, weights.to(targets.device, torch.float32)
        self.outputs, self.shared_noises = plain.outputs, plain.shared_noises
        self.is_unbounded, self.task = plain.is_unbounded, plain.task  # type: ignore[misc]
        self._dtype, self._shape, self._names = targets.dtype, targets.shape[1:], tuple(facts)
        known = [values.to(self.weights) for values in facts.values()]
        bare = targets.float().reshape(len(targets), -1)
        self.targets = torch.column_stack([bare, *known, self.weights])

    @property
    def unweighted(self) -> Likelihood:
        return self.plain

    @property
    def of_one_target(self) -> Likelihood:
        return self.plain.of_one_target

    def without_weights(self, targets: Tensor) -> Tensor:
        bare = targets[..., : self._shape.numel()]
        return bare.reshape(targets.shape[:-1] + self._shape).to(self._dtype)

    def facts_in(self, targets: Tensor) -> dict[str, Tensor]:
        columns = enumerate(self._names, self._shape.numel())
        return {name: targets[..., column] for column, name in columns}

    def distribution(self, outputs: Tensor) -> distributions.Distribution:
        return self.plain.distribution(outputs)

    def log_prob(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return targets[..., -1] * self.unweighted_log_prob(outputs, targets)

    def unweighted_log_prob(self, outputs: Tensor, targets: Tensor) -> Tensor:
        bare, facts = self.without_weights(targets), self.facts_in(targets)
        return log_prob_given(self.plain, outputs, bare, facts)

    @property
    def kernel_form(self) -> KernelForm | None:
        """The kernels take one fact at a time. To them, a censored target is an open interval."""
        plain, form = self.plain, self.plain.kernel_form
        if self._names == ("exposure",) and isinstance(plain, Poisson | NegativeBinomial):
            return KernelForm(plain.kind, has_fact=True)
        if form is None or not self._names:
            return form
        if self._names == ("event",) and isinstance(plain, Gaussian | Mixture):
            return form._replace(components=max(1, form.components))
        if self._names == ("noise",) and not form.components:
            return form._replace(has_fact=True)
        return None

    def kernel_columns_given(self, targets: Tensor, facts: Facts) -> tuple[Tensor, ...]:
        single = self.of_one_target
        if self._names == ("exposure",) and isinstance(single, Poisson | NegativeBinomial):
            return targets, (_log_exposure(facts) + single.offset).float()
        if "event" in facts and isinstance(single, Gaussian | Mixture):
            target_map = single.target_map if isinstance(single, Mixture) else _AS_IT_IS
            return target_map.intervals(targets, is_censored=facts["event"] == 0)
        if self._names == ("noise",) and not isinstance(single, Mixture):
            return targets, facts["noise"]
        return single.kernel_columns(targets)

    def target_noise(self, rows: int, rng: np.random.Generator) -> np.ndarray | None:
        """A row with the weight w gets 1 / w of its noise's variance. Other columns get none."""
        if "event" in self._names or (noise := self.plain.target_noise(rows, rng)) is None:
            return None
        weights = self.weights[:rows, None].cpu()
        scales = weights.rsqrt().where(weights > 0, 0).numpy()
        if "noise" in self._names:
            known_std = self.facts_in(self.targets[:rows])["noise"].cpu().numpy()[:, None]
            scales = scales * np.hypot(1, known_std / np.float32(self.of_one_target.noise_std))
        return np.pad(noise.reshape(rows, -1) * scales, ((0, 0), (0, len(self._names) + 1)))
