"""Which distances a reference resolves: those that are over twice its own error."""

from collections.abc import Container, Mapping

# The first of these that a run has is the one that it is judged by.
DISTANCES = ("w1", "total_variation", "w2")


def main_distance(metrics: Container[str]) -> str | None:
    """Returns the distance to judge by: W1 in regression, and total variation for classes."""
    return next((name for name in DISTANCES if name in metrics), None)


def reference_error(metrics: Mapping[str, float], name: str) -> float | None:
    """Returns the reference's error in this distance, or else its noise floor, if it has one."""
    is_main = main_distance(metrics) in (name, None)
    key = "reference_error" if is_main else f"reference_error_{name}"
    return metrics.get(key, metrics.get(f"reference_floor_{name}"))


def bounds(metrics: Mapping[str, float]) -> dict[str, float]:
    """Returns the most that each unresolved distance can be: itself plus the reference's error."""
    errors = {name: reference_error(metrics, name) for name in metrics if name.endswith(DISTANCES)}
    return {
        name: metrics[name] + error
        for name, error in errors.items()
        if error is not None and error >= metrics[name] / 2
    }


def resolution(metrics: Mapping[str, float]) -> dict[str, float]:
    """Returns the metrics `resolved` and `NAME_bound`, if the reference's error is known."""
    name, unresolved = main_distance(metrics), bounds(metrics)
    if name is None or reference_error(metrics, name) is None:
        return {}
    named_bounds = {f"{distance}_bound": bound for distance, bound in unresolved.items()}
    return {"resolved": int(name not in unresolved)} | named_bounds
