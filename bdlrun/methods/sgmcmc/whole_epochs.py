"""Taking many steps of SGLD or SGHMC at once: in a kernel, compiled, or one after another."""

from collections.abc import Callable

import torch
from torch import Tensor

from bdlrun.backends.compiling import Tensors
from bdlrun.backends.gradients import PosteriorGradients
from bdlrun.backends.replay import Replay
from bdlrun.methods.adaptation.curvature import along, from_axes


class RepeatedUpdate:
    """`numbers` are the friction and the temperature of a built-in `update`.

    Any other may keep state in Python, so it is called at every step.
    """

    def __init__(
        self,
        gradients: PosteriorGradients,
        update: Callable[..., tuple[Tensor, Tensor]],
        numbers: tuple[float, float] | None,
    ) -> None:
        self._gradients, self._update, self._numbers = gradients, update, numbers
        step = gradients.fused(self._step) if numbers else self._step
        self._replayed = Replay(gradients.problem, step, wanted=bool(numbers))

    def __call__(
        self, chains: Tensors, steps: Tensors, peak: Tensor, axes: Tensor | None
    ) -> Tensors:
        """It may overwrite `chains`: theta, the momentum, the log-likelihood so far, the gradient.

        `steps` are the rows, the targets, the noise and the share of `peak`, with a step in front.
        """
        problem, kernels, rows = self._gradients.problem, self._gradients.kernels, steps[0]
        if kernels and self._numbers and axes is None:
            problem.rows_seen += rows.numel()
            factor = problem.rows / rows.shape[-1]
            kernels.langevin([*chains, peak.contiguous()], steps, (factor, *self._numbers))
            return chains
        shared = [peak] if axes is None else [peak, axes]
        return self._replayed.scan(chains, shared, list(zip(*steps, strict=True)))

    def _step(self, *tensors: Tensor) -> Tensors:
        theta, momentum, total, _, peak, *axes, rows, targets, xi, share = tensors
        log_likelihood, g = self._gradients.with_likelihood(theta, rows, targets=targets)
        if axes:  # the momentum and the step are along these, and so is the move
            start, slope = torch.zeros_like(theta), along(axes[0], g)
            move, momentum = self._update(start, momentum, slope, xi, share * peak)
            theta = theta + from_axes(axes[0], move)
        else:
            theta, momentum = self._update(theta, momentum, g, xi, share * peak)
        return theta, momentum, total + log_likelihood, g
