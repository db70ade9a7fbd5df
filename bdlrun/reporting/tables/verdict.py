"""One plain sentence on which method did best."""

from bdlrun.reporting.tables.comparison import Comparison, Row
from bdlrun.reporting.tables.formats import figures
from bdlrun.reporting.tables.notes import label
from bdlrun.reporting.tables.summary import Summary, leading_entries

_RANKED_BY = ("val_nll", "total_variation", "w1", "nll")
_SCORES = {"val_nll": "the lowest validation NLL", "nll": "the lowest test NLL"}


def verdict(comparisons: list[Comparison], summary: Summary, budget: int) -> str:
    said = _on_one_problem(comparisons[0]) if len(comparisons) == 1 else _on_several(summary)
    return f"At a budget of {budget:,} passes, {said}."


def row_names(comparison: Comparison) -> list[str]:
    """The method, with the settings that tell two rows of it apart."""

    def name(row: Row) -> str:
        kin = [other for other in comparison.rows if other.method == row.method]
        keys = [k for k in comparison.setting_columns if len({each.shown(k) for each in kin}) > 1]
        return " ".join(
            [row.method, *(f"{k.removeprefix('method.')}={row.shown(k)}" for k in keys)]
        )

    return [name(row) for row in comparison.rows]


def _on_one_problem(comparison: Comparison) -> str:
    name, names, first = comparison.ranked_by, row_names(comparison), comparison.runs[0]
    if name is None:
        return "there is no reference and no labelled row to rank the methods by"
    ahead = comparison.leading[name] or [0]
    score = figures(name, comparison.rows[ahead[0]].estimates.get(name))
    claim = (
        f"{_SCORES[name]} ({score})"
        if name in _SCORES
        else f"the least {label(name)} to {first.record['reference']} ({score})"
    )
    if len(names) == 1:
        return f"{names[0]} is the only method that ran, with {label(name)} {score}"
    said = f"{names[ahead[0]]} has {claim}"
    if ahead[1:]:
        said += f", but ties with {_and([names[position] for position in ahead[1:]])}"
    elif any(len(row.runs) == 1 for row in comparison.rows):
        said += ", going by one seed"
    else:
        said += f", clearly ahead of {names[1]}"
    is_doubted = any(code == "poor_reference" for code, _ in first.remarks("warning"))
    return said + ", and the reference is too rough to be sure of that" * (
        is_doubted and name not in _SCORES
    )


def _on_several(summary: Summary) -> str:
    name = next((name for name in _RANKED_BY if name in summary.metrics), None)
    if name is None or len(summary.methods) == 1:
        return "there is nothing to rank"
    parts = []
    for entries in summary.by_dataset:
        ahead = [entries[position].method for position in leading_entries(entries, name)]
        who = f"{_and(ahead)} {'tie' if ahead[1:] else 'leads'}" if ahead else "none can be ranked"
        parts.append(f"{who} on {entries[0].dataset}")
    return f"by {label(name)}, {'; '.join(parts)}"


def _and(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
