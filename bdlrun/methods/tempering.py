"""Old names, until Gibbs declares its own temperature."""

from dataclasses import dataclass

from bdlrun.checks import positive, setting
from bdlrun.methods.base import Method, State, tempering_notes  # noqa: F401


@dataclass(kw_only=True)
class TemperedMethod(Method[State]):
    """A method that is handed the tempered posterior in place of the plain one.

    Args:
        temperature: It aims at the posterior to the power 1 / temperature.
    """

    temperature: float = setting(1.0, positive)
