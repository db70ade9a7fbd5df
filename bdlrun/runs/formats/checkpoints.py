"""Upgrading the state in a checkpoint of an earlier format."""

from typing import Any


def upgraded_checkpoint(state: dict[str, Any], version: int) -> dict[str, Any]:
    if version == 1 and state["method"]:
        for part in (state["method"], *state["method"].values()):
            if isinstance(part, dict) and "best_objective" in part and "link" in part:
                part["index"] = part.pop("link")
    if version <= 2 and (method := state["method"]):
        _regroup_method_state(method)
    return state


def _regroup_method_state(method: dict[str, Any]) -> None:
    """Format 3 keeps what is tuned apart from the chains, and has plainer names."""
    if tuned := method.get("tuned"):
        renamed = {"caution": "step_factor", "refuge": "last_sound", "level": "log_density"}
        method["tuned"] = {renamed.get(name, name): value for name, value in tuned.items()}
    if "users" in method:  # a user's own method
        method["user_state"] = method.pop("users")
    if "averaging" in method:  # HMC
        names = "step_size", "inverse_mass", "averaging", "window"
        method["tuning"] = {name: method.pop(name) for name in names}
    if "velocity" in method:  # MCLMC
        method["chains"] = [
            method.pop(name)
            for name in ("theta", "velocity", "log_likelihood", "gradient", "squares")
        ]
        method["tuning"] = {
            name: method.pop(name) for name in ("scale", "step_size", "since_rescaling")
        }
