from bdlrun.core.devices import flushing_subnormals as flushed
from bdlrun.core.devices import subnormals_are_flushed as are_flushed

__all__ = ["are_flushed", "flushed"]
