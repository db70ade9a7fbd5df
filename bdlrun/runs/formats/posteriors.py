"""Upgrading the description that an earlier format stored with its draws."""

from typing import Any

from bdlrun.runs.formats import upgraded_settings, without_deleted_settings

# The keys of the preprocessor that early formats lack, with the values that do what they did.
_ADDED_KEYS: dict[str, Any] = {
    "as_given": False,
    "feature_names": [],
    "framing": None,
    "input_dtype": "uint8",
    "input_parts": [],
    "input_range": None,
    "part_columns": {},
    "table": None,
    "target_name": None,
    "target_names": [],
    "tokenizer": None,
}


def upgraded_description(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the content of a `posterior.json` as today's format has it."""
    description = _ADDED_KEYS | stored
    table, classes = description["table"], description.get("class_names")
    if "target_classes" not in description:
        has_labels = table and classes and description["target_names"]
        description["target_classes"] = table.get("target_classes", []) if has_labels else []
    if table and not table.get("targets"):  # format 1 stored the target's name alone
        name = description["target_name"]
        target = {"name": name, "categories": []} if classes else {"name": name}
        description["table"] = table | {"targets": [target], "target_classes": [classes]}
    names = [name for name in ("model", "prior", "likelihood") if name in stored]
    groups = upgraded_settings({name: stored[name] for name in names})
    # Before format 3, spectral norm and the like kept the state that the given module had.
    description.setdefault("input_warps", [])
    description.setdefault("refresh_state", groups.get("model", {}).get("refresh_state", True))
    return description | without_deleted_settings(groups)
