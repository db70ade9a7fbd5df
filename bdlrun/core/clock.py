from bdlrun.core.devices import collecting_uncounted, uncounted

__all__ = ["collecting_uncounted", "uncounted"]
