"""What the settings of all methods have in common."""

from dataclasses import dataclass


@dataclass(kw_only=True)
class MethodSettings:
    kind: str
