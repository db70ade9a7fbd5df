"""Problems whose predictive is known, and how far a checked reference is from it.

`scripts/benchmark references` runs many of them.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import special, stats
from torch import nn

from bdlrun.cli.composition import compose_config
from bdlrun.data import Dataset, Split
from bdlrun.experiment import computing
from bdlrun.experiment.assembly import assemble
from bdlrun.experiment.references.choice import choose_reference
from bdlrun.preprocessing.preprocessor import Preprocessor

NOISE = 0.5


@dataclass
class Known:
    dataset: Dataset
    module: nn.Module
    keys: list
    # The exact predictive, as a scorer's `values`.
    truth: np.ndarray
    log_evidence: float

    def assembled(self, *overrides):
        fixed = ["dataset=arrays", "dataset.path=memory", "model=custom", "prior.variance=1"]
        fixed += ["report.enabled=false", "device=cpu", *self.keys]
        config = compose_config([*fixed, *overrides])
        return config, assemble(config, self.dataset, self.module)

    def error_of(self, values, scorer):
        truth = self.truth
        if values.ndim > truth.ndim:  # tables of the distribution function
            # A Gaussian's is a straight line, which must reach as far into the tails as they do.
            scores = np.broadcast_to([-6.0, 6.0], (len(truth), 2))
            stds = np.ptp(truth, 1, keepdims=True) / (2 * stats.norm.ppf(0.9995))
            truth = np.stack([truth.mean(1, keepdims=True) + stds * scores, scores], 1)
        return scorer.distances(truth, values)[scorer.distance]

    def checked(self, data_dir, *overrides):
        """The reference, and its true error."""
        keys = ["reference=checked", f"data_dir={data_dir}"]
        config, setup = self.assembled(*keys, *overrides)
        with computing(config):
            reference = choose_reference(config, setup).get()
        values = reference.values if reference.cdfs is None else reference.cdfs
        return reference, self.error_of(values, setup.scorer)


def linear(seed, scales=(1, 1, 1, 1), correlation=0.5):
    rng = np.random.default_rng(seed)
    independent, shared = rng.standard_normal((60, len(scales))), rng.standard_normal((60, 1))
    inputs = np.sqrt(1 - correlation) * independent + np.sqrt(correlation) * shared
    inputs[30:] = independent[30:]  # the test rows probe what the training rows leave open
    inputs = (inputs * scales).astype(np.float32)
    design = np.c_[inputs, np.ones(60)]
    targets = design @ (rng.standard_normal(len(scales) + 1) / np.r_[np.maximum(scales, 1), 1])
    targets += NOISE * rng.standard_normal(60)
    train, test = design[:30], design[30:]
    covariance = np.linalg.inv(train.T @ train / NOISE**2 + np.eye(len(scales) + 1))
    means = test @ covariance @ train.T @ targets[:30] / NOISE**2
    stds = np.sqrt(np.einsum("ri,ij,rj->r", test, covariance, test) + NOISE**2)
    marginal = stats.multivariate_normal(np.zeros(30), train @ train.T + NOISE**2 * np.eye(30))
    return Known(
        Dataset(
            name="arrays",
            task="regression",
            train=Split(inputs[:30], targets[:30]),
            test=Split(inputs[30:], targets[30:]),
        ),
        nn.Sequential(nn.Linear(len(scales), 1)),
        [f"likelihood.noise_std={NOISE}"],
        stats.norm.ppf((np.arange(1000) + 0.5) / 1000, means[:, None], stds[:, None]),
        marginal.logpdf(targets[:30]),
    )


def badly_scaled(seed):
    return linear(seed, (0.01, 1, 30, 100), correlation=0.999)


class Square(nn.Module):
    """Its weight's sign matters only where the second input is large, as in the test rows."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, 1)

    def forward(self, inputs):
        weight = self.layer.weight[0]
        return weight**2 * inputs[:, :1] + weight * inputs[:, 1:] + self.layer.bias


def two_modes(seed):
    rng = np.random.default_rng(seed)
    inputs = np.r_[rng.normal(0, [2, 0.25], (80, 2)), rng.normal(0, [0.3, 1.5], (30, 2))]
    labels = (rng.random(110) < special.expit(inputs @ [1.69, 1.3])).astype(np.int64)
    line = np.linspace(-5, 5, 401)
    weight, bias = (grid.reshape(-1, 1) for grid in np.meshgrid(line, line))
    logits = weight**2 * inputs[:, 0] + weight * inputs[:, 1] + bias
    log_joint = special.log_expit((2 * labels - 1) * logits)[:, :80].sum(1)
    log_joint += stats.norm.logpdf(np.c_[weight, bias]).sum(1)
    probs = special.softmax(log_joint) @ special.expit(logits[:, 80:])
    inputs = inputs.astype(np.float32)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module = Square()
    return Known(
        Dataset(
            name="arrays",
            task="classification",
            train=Split(inputs[:80], labels[:80]),
            test=Split(inputs[80:], labels[80:]),
            preprocessor=Preprocessor(class_names=("0", "1")),
        ),
        module,
        [],
        np.c_[1 - probs, probs],
        special.logsumexp(log_joint) + 2 * np.log(line[1] - line[0]),
    )


class Curve(nn.Module):
    """`height * shape(x, place)`. The prior alone holds its spare weights."""

    def __init__(self, shape, spare=0):
        super().__init__()
        self.shape = shape
        self.weights = nn.Parameter(torch.full((2 + spare,), 0.1))

    def forward(self, inputs):
        return self.weights[0] * self.shape(inputs, self.weights[1])


def curve(shape, inputs, labels, test_inputs, spare=0):
    """Two classes, with a `Curve` as their logit. The predictive is integrated on a grid."""
    heights, places = np.linspace(-7, 7, 57), torch.linspace(-8, 8, 16_001, dtype=torch.float64)
    # Rows with the same input and label share their term.
    rows, counts = np.unique(np.c_[inputs, 2 * labels - 1], axis=0, return_counts=True)
    train, test = (
        shape(torch.tensor(x), places[:, None]).numpy() for x in (rows[:, 0], test_inputs)
    )
    log_joint = np.stack([special.log_expit(h * train * rows[:, 1]) @ counts for h in heights])
    log_joint += stats.norm.logpdf(heights)[:, None] + stats.norm.logpdf(places.numpy())
    by_height = zip(heights, special.softmax(log_joint), strict=True)
    probs = sum(masses @ special.expit(h * test) for h, masses in by_height)
    return Known(
        Dataset(
            name="arrays",
            task="classification",
            train=Split(inputs[:, None].astype(np.float32), labels.astype(np.int64)),
            test=Split(test_inputs[:, None].astype(np.float32), (probs > 0.5).astype(np.int64)),
            preprocessor=Preprocessor(class_names=("0", "1")),
        ),
        Curve(shape, spare),
        [],
        np.c_[1 - probs, probs],
        special.logsumexp(log_joint) + np.log(0.25 * 0.001),
    )


def bell(inputs, place):
    """Its slope underflows within a fifth of the prior's deviation."""
    return (-(((inputs - place) / 0.03) ** 2) / 2).exp()


def far_bell(seed, rows=120, spare=0):
    """With 120 rows a mode in the prior's tail has all the mass, and with 26 it has a part."""
    place = np.random.default_rng(seed).choice([-3.4, 3.4])
    inputs = place + np.resize([-0.01, 0.0, 0.01], rows)
    return curve(bell, inputs, np.ones(rows), inputs[:3], spare)


def shared_mass(seed):
    return far_bell(seed, rows=26)


def wave(inputs, frequency):
    return (inputs * frequency).sin()


def fast_wave(seed):
    """The frequency has many local modes, and the right one is over four deviations out."""
    rng = np.random.default_rng(seed)
    inputs = rng.uniform(0, 20, 150)
    labels = rng.random(150) < special.expit(3 * np.sin(4.5 * inputs))
    return curve(wave, inputs, labels, rng.uniform(0, 20, 20))


PROBLEMS = {
    "Gaussian": linear,
    "badly scaled": badly_scaled,
    "two unequal modes": two_modes,
    "a far mode with all the mass": far_bell,
}
