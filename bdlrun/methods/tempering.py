"""The key `temperature`, for the methods that need nothing for it but another posterior."""

from dataclasses import dataclass
from typing import ClassVar

from bdlrun.checks import positive, setting
from bdlrun.core.remarks import Remark
from bdlrun.errors import UsageError
from bdlrun.methods.base import Keys, Method, State
from bdlrun.priors.base import Powered
from bdlrun.problem import Problem


@dataclass(kw_only=True)
class TemperedMethod(Method[State]):
    """A method that is handed the tempered posterior in place of the plain one.

    Args:
        temperature: It aims at the posterior to the power 1 / temperature.
    """

    temperature: float = setting(1.0, positive)

    # Whether its result rests on exact draws from the prior.
    draws_from_prior: ClassVar[bool] = False

    def _attach(self, problem: Problem, seed: int) -> None:
        tempered = problem.tempered(self.temperature)
        if self.draws_from_prior and isinstance(tempered.prior.family, Powered):
            raise UsageError(
                f"method={self.kind} draws from the prior, and this one cannot be drawn from at "
                f"method.temperature={self.temperature:g}. Use method=hmc, or prior=gaussian."
            )
        super()._attach(tempered, seed)


def tempering_notes(method: Keys) -> list[Remark]:
    if (temperature := method.aimed_temperature) == 1:
        return []
    text = f"At temperature {temperature:g}, {method.title} aims at a tempered posterior."
    return [Remark("tempered", text)]
