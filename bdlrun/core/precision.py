from bdlrun.core.devices import ROUNDING, in_bfloat16, lacks_hardware_for

__all__ = ["ROUNDING", "in_bfloat16", "lacks_hardware_for"]
