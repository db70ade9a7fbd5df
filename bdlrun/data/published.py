"""The documented address of `references.published.PUBLISHED`."""

from bdlrun.data.references.published import PUBLISHED

__all__ = ["PUBLISHED"]
