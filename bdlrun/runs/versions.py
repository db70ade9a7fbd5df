"""Saying when stored draws are from an earlier version of their method."""

from collections.abc import Iterable

from bdlrun.core.remarks import Remark
from bdlrun.settings.conf_folder import method_class


def version_warnings(kind: str, versions: Iterable[int]) -> list[Remark]:
    """For draws of which some were made by these versions of the method."""
    today = method_class(kind).version
    if (oldest := min(versions)) >= today:
        return []
    text = (
        f"Some or all of these draws are from version {oldest} of method={kind}, whose results "
        f"differ from those of today's version {today}. Run afresh before you publish them."
    )
    return [Remark("earlier_version", text)]
