"""Scoring a predicted quantity. Uncertainties are variances."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bdlrun.core.large_arrays import OnDisk, by_rows
from bdlrun.core.randomness import derive
from bdlrun.likelihoods.base import ValueLikelihood
from bdlrun.metrics import mixtures, regression
from bdlrun.metrics.predictions import ValuePredictions
from bdlrun.metrics.scorer import Arrays, Metrics, OutputsOf, Scorer
from bdlrun.settings import EvaluationSettings

PREDICTIVE_SAMPLES = 1000
_FEWEST_COMPONENTS = 100
_OUTPUTS_AT_ONCE = 2_000_000


class ValueScorer(Scorer):
    likelihood: ValueLikelihood
    values_name = "samples"
    distance = "w1"
    tolerance, compared_rows = 0.03, 500
    uncertainty_names = "variance", "data_variance", "model_variance"

    def terms(self, outputs: Tensor, targets: Tensor | None) -> dict[str, Tensor]:
        parameters = self.likelihood.parameters(outputs)
        each = self.likelihood.from_parameters(parameters)
        terms = {"mean": each.mean, "square": each.mean.square(), "variance": each.variance}
        if targets is not None:
            targets = targets.to(outputs.device)
            terms["log_density"] = self.likelihood.log_prob(outputs, targets)
        if targets is not None and self.likelihood.has_cdf:
            # A count takes up a stretch of the distribution function, from the count below it.
            ends = (
                {"cdf": targets, "cdf_below": targets - 1}
                if self.likelihood.is_discrete
                else {"cdf": targets}
            )
            for name, values in ends.items():
                cdf = self.likelihood.cdf(parameters.cpu().numpy(), values.cpu().numpy())
                terms[name] = torch.from_numpy(cdf)
        return terms | {"components": parameters.transpose(0, 1)}

    def predictions(
        self, means: Arrays, components: Any, draws: int, rng: np.random.Generator
    ) -> ValuePredictions:
        # The samples are spread evenly over the components, each with its own noise.
        count, rows = components.number, len(means["mean"])
        offsets = rng.integers(count, size=(rows, 1))

        def sample(block: slice) -> np.ndarray:
            places = (np.arange(PREDICTIVE_SAMPLES) * count + offsets[block]) // PREDICTIVE_SAMPLES
            own = components.of_rows(block).swapaxes(0, 1)
            return self.likelihood.sample(own[:, places, np.c_[: len(places)]], rng)

        is_sampled = components.are_wanted or "cdf" not in means
        samples = by_rows(rows, sample, components.folder) if is_sampled else np.zeros((rows, 1))

        def table(block: slice) -> np.ndarray:
            own = components.of_rows(block)
            # Samples of their own place the knots, so that the same draws give the same table.
            places = np.arange(PREDICTIVE_SAMPLES) * count // PREDICTIVE_SAMPLES
            by_row = own[places].transpose(2, 1, 0)
            knots = np.stack([self.likelihood.sample(row, derive(0, "knots")) for row in by_row])
            cdf = partial(self._mixture_cdf, own.transpose(1, 2, 0))
            return mixtures.tabulated(cdf, knots, self.likelihood.is_discrete)

        has_tables = is_sampled and self.likelihood.has_cdf and not self.by_samples
        return ValuePredictions(
            mean=means["mean"],
            uncertainty=means["variance"] + np.maximum(means["square"] - means["mean"] ** 2, 0),
            samples=samples,
            samples_suffice=is_sampled and count >= min(draws, _FEWEST_COMPONENTS),
            data_uncertainty=means["variance"],
            log_density=means.get("log_density"),
            cdf=np.clip(0.5, means["cdf_below"], means["cdf"])
            if "cdf_below" in means
            else means.get("cdf"),
            scaling=self.scaling,
            tabulate=partial(by_rows, rows, table, components.folder) if has_tables else None,
        )

    def _mixture_cdf(self, parameters: np.ndarray, points: np.ndarray) -> np.ndarray:
        """For `parameters[numbers, rows, draws]` at `points[rows, knots]`."""
        found = np.empty(points.shape)
        for row, own in enumerate(points):
            distinct, places = np.unique(own, return_inverse=True)  # counts have few
            each = self.likelihood.cdf(parameters[:, row, None].copy(), distinct[:, None])
            found[row] = each.mean(1)[places]
        return found

    def from_values(self, values: np.ndarray) -> ValuePredictions:
        return ValuePredictions.from_samples(self.standardised(values).astype(float))

    def standardised(self, values: np.ndarray) -> np.ndarray:
        return self.scaling.apply(values)

    def against_targets(
        self, predictions: ValuePredictions, targets: np.ndarray, settings: EvaluationSettings
    ) -> Metrics:
        """In the target's own units."""
        unit, standard = float(self.scaling.std), (targets - self.scaling.mean) / self.scaling.std
        metrics = {"rmse": unit * regression.rmse(predictions.mean, standard)}
        if predictions.log_density is not None:
            metrics["nll"] = float(np.log(unit) - predictions.log_density.mean())
        metrics["crps"] = unit * regression.crps(predictions.samples, standard)
        if predictions.cdf is None:
            coverage = regression.coverage(predictions.samples, standard, settings.interval)
        else:
            coverage = regression.coverage_by_cdf(predictions.cdf, settings.interval)
        return metrics | {"coverage": coverage}

    def distances(self, ours: np.ndarray, theirs: np.ndarray) -> Metrics:
        if _are_tables(ours):
            return mixtures.distances(ours, theirs, self.likelihood.is_discrete)
        return dict(zip(("w1", "w2"), regression.w1_and_w2(ours, theirs), strict=True))

    def pooled(self, parts: Sequence[np.ndarray], size: int = 0) -> np.ndarray:
        if _are_tables(parts[0]):
            return mixtures.pooled(parts)
        samples = np.sort(np.concatenate(parts, -1))
        count = samples.shape[-1]
        return samples[..., (2 * np.arange(size) + 1) * count // (2 * size)] if size else samples

    def quality(self, values: np.ndarray, targets: np.ndarray) -> tuple[Metrics, bool]:
        rmse = float(np.sqrt(np.mean(np.square(values.mean(1) - targets))))
        return {"reference_rmse": rmse}, rmse < targets.std()

    def arrays(self, predictions: ValuePredictions) -> Arrays:
        samples = predictions.samples
        folder = samples.path.parent if isinstance(samples, OnDisk) else None
        return {
            "mean": self.scaling.undo(predictions.mean),
            "std": np.sqrt(predictions.uncertainty) * self.scaling.std,
            "samples": by_rows(
                len(samples), lambda rows: self.scaling.undo(samples[rows].astype(float)), folder
            ),
        }

    def columns(self, rows: Tensor, outputs_of: OutputsOf, draws: int, interval: float) -> Arrays:
        # A quantile needs all the draws of a row at once, so it is the rows that are divided.
        parts = [
            self.summary(torch.cat([outputs.cpu() for outputs in outputs_of(some)]), interval)
            for some in rows.split(max(1, _OUTPUTS_AT_ONCE // draws))
        ]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def summary(self, outputs: Tensor, interval: float) -> Arrays:
        """The mixture over these draws, in the target's units."""
        by_row, scaling = outputs.double().transpose(0, 1).contiguous(), self.scaling
        each, parameters = self.likelihood.distribution(by_row), self.likelihood.parameters(by_row)
        means = each.mean.contiguous().numpy()
        noise, spread = (
            each.variance.numpy().mean(1) * scaling.std**2,
            means.var(1) * scaling.std**2,
        )
        lower, upper = (
            scaling.undo(self.likelihood.mixture_quantile(parameters.numpy(), level))
            for level in ((1 - interval) / 2, (1 + interval) / 2)
        )
        return {
            "prediction": scaling.undo(means.mean(1)),
            "std": np.sqrt(noise + spread),
            "lower": lower,
            "upper": upper,
            "uncertainty": noise + spread,
            "data_uncertainty": noise,
            "model_uncertainty": spread,
        }

    def unit_of(self, column: str) -> str | None:
        if column in ("prediction", "std", "lower", "upper"):
            return "the target's unit"
        is_variance = column in ("uncertainty", "data_uncertainty", "model_uncertainty")
        return "the target's unit, squared" if is_variance else None

    def diagnosed(self, traces: np.ndarray) -> np.ndarray:
        return np.zeros(traces.shape[2], int)


def _are_tables(values: np.ndarray) -> bool:
    """As against samples, which are `[rows, samples]`."""
    return len(values.shape) == 3
