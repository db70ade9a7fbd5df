"""The rows of the suite's problems: simulated, or from the sets that ship with scikit-learn.

They come from NumPy's `RandomState`, whose numbers never change, and are rounded. So every machine
has the very rows that the references were made from.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from numpy.random import RandomState

from bdlrun.data.dataset import Dataset, RawDataset, Split
from bdlrun.preprocessing.preprocessor import Preprocessor
from bdlrun.settings import SuiteSettings

# Inputs and targets.
Rows = tuple[np.ndarray, np.ndarray]
# The training rows, and the test rows.
Parts = tuple[Rows, Rows]

# A classification problem has so many test rows.
_CLASSIFICATION_TEST_ROWS = 200
# A regression has fewer, because its shipped reference takes far more room for each row.
_REGRESSION_TEST_ROWS = 40


def read(settings: SuiteSettings, data_dir: Path) -> RawDataset:
    parts = _PROBLEMS[settings.name](RandomState(settings.seed))
    train, test = (Split(inputs.round(4), targets.round(4)) for inputs, targets in parts)
    _, train_targets = parts[0]
    has_classes = train_targets.dtype == np.int64
    classes = tuple(map(str, range(train_targets.max() + 1))) if has_classes else ()
    dataset = Dataset(
        name=settings.name,
        task="classification" if has_classes else "regression",
        train=train,
        test=test,
        preprocessor=Preprocessor(class_names=classes),
    )
    return RawDataset(dataset)


def _bundled(name: str, rows: int, random: RandomState) -> Parts:
    """So many training rows of a set that ships with scikit-learn, and test rows apart."""
    from sklearn import datasets

    inputs, targets = getattr(datasets, f"load_{name}")(return_X_y=True)
    inputs = inputs.reshape(-1, 1, 8, 8) / 16 if name == "digits" else _standardised(inputs)
    is_regression = name == "diabetes"
    targets = _standardised(targets) if is_regression else targets.astype(np.int64)
    order = random.permutation(len(inputs))
    test_rows = _REGRESSION_TEST_ROWS if is_regression else _CLASSIFICATION_TEST_ROWS
    train, test = order[:rows], order[-test_rows:]
    return (inputs[train], targets[train]), (inputs[test], targets[test])


def _standardised(values: np.ndarray) -> np.ndarray:
    return (values - values.mean(0)) / values.std(0)


def _two_arms(
    arm: Callable[[np.ndarray], np.ndarray], noise: float, rows: int, random: RandomState
) -> Parts:
    """Two classes, each scattered around a curve in the plane.

    The second curve mirrors the first. The test rows scatter three times as far as the others.
    """

    def draw(count: int, scatter: float) -> Rows:
        labels = np.arange(count, dtype=np.int64) % 2
        points = arm(random.rand(count)) * (1 - 2 * labels[:, None])
        return points + scatter * random.randn(count, 2), labels

    return draw(rows, noise), draw(_CLASSIFICATION_TEST_ROWS, 3 * noise)


def _moon(along: np.ndarray) -> np.ndarray:
    return np.c_[np.cos(np.pi * along) - 0.5, np.sin(np.pi * along) - 0.25]


def _spiral(along: np.ndarray) -> np.ndarray:
    angle = 2 * np.pi * along
    return (0.3 + 1.7 * along[:, None]) * np.c_[np.cos(angle), np.sin(angle)]


def _curve(train: np.ndarray, noise: Callable[[np.ndarray], np.ndarray]) -> Parts:
    """A regression on one input. The test rows are evenly spaced, and pass the training rows."""

    def rows(x: np.ndarray) -> Rows:
        return x[:, None], np.sin(2 * x) + 0.3 * x + noise(x)

    return rows(train), rows(np.linspace(-2.5, 2.5, _REGRESSION_TEST_ROWS))


def _gap(random: RandomState) -> Parts:
    train = random.uniform(0.8, 2, 60) * (-1) ** np.arange(60)
    return _curve(train, lambda x: 0.2 * random.randn(len(x)))


def _outliers(random: RandomState) -> Parts:
    return _curve(random.uniform(-2, 2, 80), lambda x: 0.2 * random.standard_t(2, len(x)))


def _uneven_noise(random: RandomState) -> Parts:
    return _curve(random.uniform(-2, 2, 120), lambda x: (0.1 + 0.15 * x**2) * random.randn(len(x)))


def _few_rows(random: RandomState) -> Parts:
    def draw(count: int) -> Rows:
        x = random.randn(count, 5)
        return x, np.sin(x[:, 0] * x[:, 1]) + 0.7 * x[:, 2] + 0.3 * random.randn(count)

    return draw(12), draw(_REGRESSION_TEST_ROWS)


_PROBLEMS: dict[str, Callable[[RandomState], Parts]] = {
    "logistic": partial(_bundled, "breast_cancer", 80),
    "moons": partial(_two_arms, _moon, 0.2, 80),
    "spirals": partial(_two_arms, _spiral, 0.12, 120),
    "digits": partial(_bundled, "digits", 250),
    "convolution": partial(_bundled, "digits", 150),
    "linear": partial(_bundled, "diabetes", 50),
    "gap": _gap,
    "few_rows": _few_rows,
    "outliers": _outliers,
    "uneven_noise": _uneven_noise,
}
