"""What a likelihood asks of the data: its task, its scale, and targets that it can explain."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from bdlrun.data import Dataset, Scaling
from bdlrun.data.preparation import with_robust_targets
from bdlrun.errors import UsageError
from bdlrun.likelihoods import Likelihood
from bdlrun.settings import ArraysSettings, DatasetSettings
from bdlrun.settings.config import TAKEN_NAMES

_DEVIATIONS_TO_THE_TAIL = 100.0


def with_task(settings: DatasetSettings, likelihood: Likelihood) -> DatasetSettings:
    """A likelihood that is named settles what the user's targets are."""
    if not isinstance(settings, ArraysSettings) or settings.task != "auto" or not likelihood.task:
        return settings
    return replace(settings, task="labels" if likelihood.kind == "bernoulli" else likelihood.task)


def likelihood_for(dataset: Dataset, chosen: Likelihood, outputs: int | None = None) -> Likelihood:
    return chosen.for_targets(len(dataset.class_names), dataset.target_count, outputs)


def blaming_likelihood(
    load: Callable[[Any], Dataset], chosen: Likelihood
) -> Callable[[Any], Dataset]:
    """Targets that do not fit the likelihood's task are no fault of a key that was never set."""

    def loaded(settings: Any) -> Dataset:
        try:
            return load(settings)
        except UsageError as error:
            try:
                dataset = load(replace(settings, task="auto"))
            except UsageError:
                raise error from None
            likelihood_for(dataset, chosen)
            raise

    return loaded


def suited(dataset: Dataset, likelihood: Likelihood, kind: str) -> Dataset:
    """Heavy tails get a robust scale. Counts and other bounded targets stay as they are."""
    if dataset.class_names:
        return dataset
    if likelihood.is_unbounded:
        return with_robust_targets(dataset) if _has_heavy_tails(likelihood) else dataset
    for part in ("train", "validation", "test"):
        if (split := getattr(dataset, part)) is None or split.targets is None:
            continue
        bad = np.argwhere(~likelihood.allows(torch.tensor(split.targets)).numpy())
        if bad.size:
            first = min(
                bad.tolist(), key=lambda at: at[0] if split.places is None else split.places[at[0]]
            )
            place = (
                f"row {first[0]} of the {part} rows"
                if split.places is None
                else f"row {split.places[first[0]]}"
            )
            place += "" if dataset.encoding else " (counting from 0)"
            raise UsageError(
                f"likelihood={kind} cannot give the target {split.targets[tuple(first)]:g}, in "
                f"{place}. Correct the targets, or use likelihood=gaussian."
            )
    return replace(dataset, target_scaling=Scaling())


def _has_heavy_tails(likelihood: Likelihood) -> bool:
    """Whether its log-density falls, far from the mean, at under a fifth of a Gaussian's rate."""
    each = likelihood.of_one_target
    noise = each.distribution(torch.zeros(1, each.outputs))
    far = noise.mean + noise.stddev * _DEVIATIONS_TO_THE_TAIL * torch.tensor([[-1.0], [1.0]])
    falls = noise.log_prob(noise.mean) - noise.log_prob(far)
    return bool((falls < _DEVIATIONS_TO_THE_TAIL**2 / 10).any())


def require_free_names(targets: Sequence[str], shifts: Collection[str]) -> None:
    """With several targets, each one's name begins the names of its scores."""
    if len(targets) < 2:
        return
    # The scores of a target `a` include a_data_variance, which is also the variance of `a_data`.
    longer = {f"{name}_{word}" for name in targets for word in ("data", "model", "confident")}
    for name in targets:
        if name in (*TAKEN_NAMES, *shifts, *longer):
            raise UsageError(
                f"The scores of the target {name!r} would be mistaken for others whose names begin "
                f"with {name}_. Rename its column, to {name}1 for example."
            )
