"""An old name, until the last import of it has changed."""

from bdlrun.methods.base import tempering_notes  # noqa: F401
