"""HMC whose chains also jump between known modes, and so weigh those by their mass.

Before each trajectory, a chain draws some proposals from the mixture q of the modes. It then picks
one of them, or its own position, with a probability in proportion to p(theta | D) / q(theta). This
is iterated sampling importance resampling, and it leaves the posterior invariant whatever q is.
"""

from dataclasses import fields

import torch
from torch import Tensor

from bdlrun.backends.gradients import Point
from bdlrun.core.randomness import derive
from bdlrun.experiment.references.modes import Modes
from bdlrun.methods import HMC
from bdlrun.methods.adaptation.trajectory_length import TrajectoryLength
from bdlrun.methods.base import Step
from bdlrun.methods.mcmc.hmc import HmcState
from bdlrun.runs.identity import array_digest

# Each jump has this many proposals, which cost a pass each.
PROPOSALS = 8
# A chain that is still far below its mode would jump to any other, so the jumps wait for this
# fraction of the warm-up. The mass matrix is estimated only after it.
_WAIT = 0.1
# By this fraction the chains have left any mode without mass. The trajectories' length is then
# tuned afresh, or it would try to span the distance from that mode.
_SETTLED = 0.15


class JumpingHMC(HMC):
    """The modes are no config keys, so they enter a run's identity by their digest."""

    modes: Modes
    # Under `start=init`, the chains take turns to begin at these points.
    starts: Tensor

    @classmethod
    def of(cls, hmc: HMC, modes: Modes, starts: Tensor) -> "JumpingHMC":
        jumping = cls(**{key.name: getattr(hmc, key.name) for key in fields(hmc) if key.init})
        jumping.modes, jumping.starts = modes, starts
        return jumping

    def code_digests(self) -> dict[str, str]:
        points = torch.cat([self.modes.centres.float(), self.starts])
        return {"method_code": array_digest(points.numpy())}

    def init(self) -> HmcState:
        state = super().init()
        if self.start == "init":
            theta = self.starts[torch.arange(self.chains) % len(self.starts)]
            state.point = self._point_at(theta.to(self.problem.device))
        return state

    def step(self, state: HmcState) -> tuple[HmcState, Step]:
        if state.iteration >= _WAIT * self.warmup:
            state.point = self._jump(state.point, state.iteration)
        if state.tuning.length and state.iteration == int(_SETTLED * self.warmup):
            rows = len(state.tuning.length.mean)
            state.tuning.length = TrajectoryLength.first(rows, self.max_leapfrog_steps)
        return super().step(state)

    def _jump(self, point: Point, iteration: int) -> Point:
        rng, chains = derive(self.seed, "jump", iteration), torch.arange(self.chains)
        proposed = self._point_at(self.modes.sample(PROPOSALS * self.chains, rng).to(point.theta))
        theta = torch.cat([point.theta, proposed.theta])
        log_density = torch.cat([point.log_density, proposed.log_density])
        gradient = torch.cat([point.gradient, proposed.gradient])
        log_ratios = self.modes.log_ratios(log_density, theta).view(1 + PROPOSALS, self.chains)
        # The largest sum with Gumbel noise is a draw in proportion to the ratios.
        picked = (log_ratios + torch.from_numpy(rng.gumbel(size=log_ratios.shape))).argmax(0)
        rows = (picked * self.chains + chains).to(theta.device)
        return Point(theta[rows], log_density[rows], gradient[rows])
