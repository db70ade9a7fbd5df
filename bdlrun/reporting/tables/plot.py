"""Distance to the reference against cost."""

import io

from matplotlib.figure import Figure

from bdlrun.core.escaping import for_figure
from bdlrun.core.wording import labelled
from bdlrun.reporting.estimates import Estimate
from bdlrun.reporting.figures.canvas import logarithmic_x, styled
from bdlrun.reporting.tables.comparison import Comparison, Row
from bdlrun.reporting.tables.notes import label

_MARKERS = "osD^vP<>"
_MOST_NUMBERED_ROWS = 30


@styled()
def distance_against_cost(comparison: Comparison, distance: str) -> Figure:
    """A point for each row, numbered as in the table, with errors as bars and bounds as arrows."""
    figure = Figure(figsize=(7.5, 4.5), dpi=150, layout="constrained")
    axes = figure.subplots()
    series: dict[tuple[str, str], list[tuple[int, Row]]] = {}
    for number, row in enumerate(comparison.rows, 1):
        if {distance, "seconds"} <= row.estimates.keys():
            series.setdefault((row.flaw or "", row.method), []).append((number, row))
    for position, ((flaw, method), rows) in enumerate(sorted(series.items())):
        costs, gaps = ([row.estimates[name] for _, row in rows] for name in ("seconds", distance))
        limits = [row.bound(distance) for _, row in rows]
        gaps = [g if b is None else Estimate(b, b / 2) for g, b in zip(gaps, limits, strict=True)]
        axes.errorbar(
            [cost.mean for cost in costs],
            [gap.mean for gap in gaps],
            xerr=[cost.standard_error or 0 for cost in costs],
            yerr=[gap.standard_error or 0 for gap in gaps],
            uplims=[limit is not None for limit in limits],
            fmt="x" if flaw else _MARKERS[position % len(_MARKERS)],
            color="0.5" if flaw else f"C{position}",
            elinewidth=1,
            label=for_figure(labelled(method, flaw)),
        )
        if len(comparison.rows) <= _MOST_NUMBERED_ROWS:
            for (number, _), cost, gap in zip(rows, costs, gaps, strict=True):
                # Rows of neighbouring rank lie close, so their numbers take turns above and below.
                point, offset = (cost.mean, gap.mean), (5, 5 if number % 2 else -11)
                axes.annotate(str(number), point, offset, textcoords="offset points", fontsize=8)
    floor = comparison.runs[0].metrics.get(f"reference_floor_{distance}")
    if floor is not None:
        axes.axhline(
            floor, color="0.3", linestyle="--", linewidth=1, label="reference's noise floor"
        )

    axes.set(xlabel="seconds of inference", ylabel=f"{label(distance)} to the reference")
    axes.set_ylim(0, 1.08 * axes.get_ylim()[1])
    logarithmic_x(axes)
    figure.suptitle(for_figure(comparison.title), fontsize=10, wrap=True)
    axes.legend(frameon=False, fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))
    return figure


@styled()
def as_png(figure: Figure) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format="png")
    return content.getvalue()
