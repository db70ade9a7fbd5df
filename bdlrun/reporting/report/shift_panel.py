"""How a run fares on the shifted test sets."""

from collections.abc import Iterator

from bdlrun.reporting.figures.shifts import across_sets
from bdlrun.reporting.known_metrics import title_of
from bdlrun.reporting.report.panel import Panel
from bdlrun.runs.result import Result

_SHOWN = (
    "accuracy",
    "rmse",
    "ece",
    "coverage",
    "entropy",
    "variance",
    "mutual_information",
    "model_variance",
)


def shift_panels(result: Result) -> Iterator[Panel]:
    metrics, sets = result.metrics, result.shifts
    if not sets:
        return
    prefixes = ["", *(f"{name}_" for name in sets)]
    scores = {
        title_of(name).replace(" ", "\n"): [metrics[prefix + name] for prefix in prefixes]
        for name in _SHOWN
        if all(prefix + name in metrics for prefix in prefixes)
    }
    yield Panel(
        "shifts",
        "Under shift",
        "Error, calibration and uncertainty on the run's own test rows and on each shifted set. "
        "Where the error grows, a sound posterior's uncertainty grows with it.",
        across_sets(["test", *sets], scores),
    )
