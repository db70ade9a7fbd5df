"""Upgrading the description that an earlier format stored with its draws."""

from typing import Any

from bdlrun.runs.formats import upgraded_settings


def upgraded_description(description: dict[str, Any]) -> dict[str, Any]:
    """The content of a `posterior.json`."""
    groups = {name: description.get(name) for name in ("model", "prior", "likelihood")}
    upgraded = upgraded_settings(groups)
    if "target_classes" not in description:
        has_labels = description.get("target_names") and description.get("class_names")
        table = description.get("table") if has_labels else None
        description["target_classes"] = (table or {}).get("target_classes", [])
    return description | {name: upgraded[name] for name in groups.keys() & description.keys()}
