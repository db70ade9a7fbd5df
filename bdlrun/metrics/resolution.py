"""Which distances a reference resolves: those that are over twice its own error."""

from collections.abc import Container, Mapping

DISTANCES = ("w1", "total_variation", "w2")


def main_distance(metrics: Container[str]) -> str | None:
    """The one to judge by: W1 for quantities, and total variation for classes."""
    return next((name for name in DISTANCES if name in metrics), None)


def reference_error(metrics: Mapping[str, float], name: str) -> float | None:
    """In the distance of this name. A single run's noise floor stands in for it."""
    keys = (
        ["reference_error"]
        if main_distance(metrics) in (name, None)
        else [f"reference_error_{name}"]
    )
    return next((metrics[k] for k in (*keys, f"reference_floor_{name}") if k in metrics), None)


def bounds(metrics: Mapping[str, float]) -> dict[str, float]:
    """For each distance that is not resolved, the most that it can be: itself plus that error."""
    errors = {name: reference_error(metrics, name) for name in metrics if name.endswith(DISTANCES)}
    return {
        name: metrics[name] + error
        for name, error in errors.items()
        if error is not None and error >= metrics[name] / 2
    }


def resolution(metrics: Mapping[str, float]) -> dict[str, float]:
    """The metrics that say so. There are none if the reference's error is unknown."""
    name, found = main_distance(metrics), bounds(metrics)
    if name is None or reference_error(metrics, name) is None:
        return {}
    return {"resolved": int(name not in found)} | {f"{n}_bound": v for n, v in found.items()}
