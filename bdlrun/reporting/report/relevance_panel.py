"""Which inputs matter, by the learned prior."""

from collections.abc import Iterator

from bdlrun.data import Dataset
from bdlrun.reporting.figures.prior import relevance_of_inputs
from bdlrun.reporting.report.panel import Panel
from bdlrun.runs.result import Result

_MOST_INPUTS = 15


def relevance_panels(result: Result, dataset: Dataset) -> Iterator[Panel]:
    by_layer = (result.config.learned.get("prior") or {}).get("relevance", {})
    shares: list[float] = next(iter(by_layer.values()), [])
    if len(shares) < 2:
        return
    names = dataset.feature_names or [f"input {number}" for number in range(len(shares))]
    shown = sorted(range(len(shares)), key=lambda number: -shares[number])[:_MOST_INPUTS]
    caption = (
        "Each input's share of the first layer's variance, under the learned prior. A share near 0 "
        "means that the network can do without it. An input that acts in a curved way gets more "
        "than one that acts in a straight line, and inputs that repeat each other divide theirs."
    )
    if len(shown) < len(shares):
        caption += f" These are the first {len(shown)} of {len(shares):,}."
    figure = relevance_of_inputs([names[n] for n in shown], [shares[n] for n in shown])
    yield Panel("relevance", "Which inputs matter", caption, figure)
