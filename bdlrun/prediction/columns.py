"""The columns of a table of predictions."""

from collections.abc import Sequence

import numpy as np

from bdlrun.data.dataset import Scaling
from bdlrun.evaluation.predictions import ClassPredictions
from bdlrun.prediction.mixture import mixture_quantile

Columns = dict[str, np.ndarray]


def class_columns(predictions: ClassPredictions, class_names: Sequence[str]) -> Columns:
    """Uncertainties are entropies, in nats."""
    probs = predictions.probs
    return {
        "prediction": np.array(class_names, object)[probs.argmax(1)],
        **{f"prob_{name}": column for name, column in zip(class_names, probs.T, strict=True)},
        "uncertainty": predictions.uncertainty,
        "data_uncertainty": np.asarray(predictions.data_uncertainty),
        "model_uncertainty": np.asarray(predictions.model_uncertainty),
    }


def value_columns(
    means: np.ndarray, stds: np.ndarray, scaling: Scaling, interval: float
) -> Columns:
    """From every draw's Gaussian, `[rows, draws]`. Uncertainties are variances."""
    noise, spread = np.square(stds).mean(1) * scaling.std**2, means.var(1) * scaling.std**2
    return {
        "prediction": scaling.undo(means.mean(1)),
        "std": np.sqrt(noise + spread),
        "lower": scaling.undo(mixture_quantile(means, stds, (1 - interval) / 2)),
        "upper": scaling.undo(mixture_quantile(means, stds, (1 + interval) / 2)),
        "uncertainty": noise + spread,
        "data_uncertainty": noise,
        "model_uncertainty": spread,
    }
