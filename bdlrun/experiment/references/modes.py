"""The modes of a posterior that have been found, as a mixture from which jumps are proposed."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bdlrun.backends.gradients import PosteriorGradients
from bdlrun.priors.density import PriorDensity

# Each component is a Student's t with so many degrees of freedom, since modes are seldom Gaussian.
_DEGREES = 5
# Up to this many parameters a component has a full covariance, which takes a gradient for each.
_MOST_CORRELATED = 48
# A diagonal covariance is estimated from the gradients in this many random directions.
_DIRECTIONS = 16
# A component's width is measured this many times, each time across the last estimate of it.
_MEASUREMENTS = 3
# Each measurement widens it by at most this factor, so that none reaches past a narrow mode.
_MOST_WIDENING = 10


@dataclass(frozen=True)
class Modes:
    """A multivariate Student's t around each mode. The tensors are float64, on the CPU.

    A poor fit only makes jumps rare. It cannot bias them, as the Metropolis rule corrects for it.
    """

    centres: Tensor
    # Square roots of the scale matrices, `[modes, parameters, parameters]`, or their diagonals.
    roots: Tensor
    # The Laplace approximation of each mode's mass, up to a constant.
    log_masses: Tensor

    @classmethod
    def of_prior(cls, prior: PriorDensity) -> "Modes":
        """One component as wide as the prior, by which a chain can jump from anywhere."""
        stds = prior.variances().sqrt().cpu().double()
        root = stds.diag() if len(stds) <= _MOST_CORRELATED else stds
        return cls(prior.mean.cpu().double()[None], root[None], torch.tensor([-math.inf]).double())

    @classmethod
    def at(cls, gradients: PosteriorGradients, centre: Tensor) -> "Modes":
        """One component, whose scale is the inverse of the curvature around `centre`."""
        log_density, slope = gradients(centre[None])
        root = cls.of_prior(gradients.prior).roots[0] / _MOST_WIDENING**_MEASUREMENTS
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (_DIRECTIONS, len(centre)))
        for _ in range(_MEASUREMENTS):
            steps = root.T if root.ndim == 2 else root * torch.from_numpy(signs)
            changes = (slope - gradients(centre + steps.to(centre))[1]).cpu().double()
            changes = changes.nan_to_num(0, 0, 0)
            if root.ndim == 2:
                hessian = changes @ root
                curvatures, axes = torch.linalg.eigh((hessian + hessian.T) / 2)
                root = root @ axes
            else:
                curvatures = (changes * root).square().mean(0).sqrt()
            root = root / curvatures.abs().clamp(min=_MOST_WIDENING**-2).sqrt()
        log_mass = log_density.cpu().double() + _log_determinant(root)
        return cls(centre.cpu().double()[None], root[None], log_mass)

    def __len__(self) -> int:
        return len(self.centres)

    def __add__(self, other: "Modes") -> "Modes":
        return Modes(
            torch.cat([self.centres, other.centres]),
            torch.cat([self.roots, other.roots]),
            torch.cat([self.log_masses, other.log_masses]),
        )

    @property
    def weights(self) -> Tensor:
        """Half of the proposals go by the masses. Those are rough, so the rest go evenly."""
        return (self.log_masses.softmax(0).nan_to_num(1 / len(self)) + 1 / len(self)) / 2

    def squared_distances(self, theta: Tensor) -> Tensor:
        """The Mahalanobis distances from each mode, `[modes, points]`."""
        points, distances = theta.cpu().double(), []
        for centre, root in zip(self.centres, self.roots, strict=True):
            offsets = points - centre
            z = torch.linalg.solve(root, offsets.T).T if root.ndim == 2 else offsets / root
            distances.append(z.square().sum(1))
        return torch.stack(distances)

    def log_prob(self, theta: Tensor) -> Tensor:
        """The mixture's log-density, up to a constant."""
        log_heights = self.weights.log() - torch.stack([*map(_log_determinant, self.roots)])
        power = (_DEGREES + self.centres.shape[1]) / 2
        falls = power * (self.squared_distances(theta) / _DEGREES).log1p()
        return (log_heights[:, None] - falls).logsumexp(0)

    def log_ratios(self, log_density: Tensor, theta: Tensor) -> Tensor:
        """The log importance weights, posterior over mixture. An overflow has the weight 0."""
        ratios = log_density.cpu().double() - self.log_prob(theta)
        return ratios.where(ratios.isfinite(), -math.inf)

    def sample(self, count: int, rng: np.random.Generator) -> Tensor:
        """Independent draws, in float32."""
        chosen = rng.choice(len(self), count, p=self.weights.numpy())
        normal = rng.standard_normal((count, self.centres.shape[1]))
        z = torch.from_numpy(normal * np.sqrt(_DEGREES / rng.chisquare(_DEGREES, (count, 1))))
        roots = self.roots[chosen]
        offsets = (roots @ z[..., None])[..., 0] if roots.ndim == 3 else roots * z
        return (self.centres[chosen] + offsets).float()


def _log_determinant(root: Tensor) -> Tensor:
    return torch.linalg.slogdet(root)[1] if root.ndim == 2 else root.log().sum()
