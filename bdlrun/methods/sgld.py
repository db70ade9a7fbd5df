"""Stochastic-gradient Langevin dynamics (Welling and Teh 2011), cyclical as in Zhang et al. 2020.

    theta <- theta + h g + N(0, 2 h temperature)

g is a minibatch estimate of the log-posterior's gradient. There is no accept/reject step, so the
chain targets posterior ** (1 / temperature) only as h goes to 0.
"""

from dataclasses import dataclass
from typing import ClassVar

from bdlrun.methods.minibatch_sampler import MinibatchSampler, SamplerSettings


@dataclass(kw_only=True)
class SgldSettings(SamplerSettings):
    """A number for `lr` is h itself, for all coordinates."""

    kind: str = "sgld"


class Sgld(MinibatchSampler):
    Settings = SgldSettings
    title = "SGLD"
    version = 2
    brief: ClassVar = {"map_epochs": 1, "burn_in": 1, "budget": 9, "chains": 1, "search_lr": False}
    friction = 1.0
