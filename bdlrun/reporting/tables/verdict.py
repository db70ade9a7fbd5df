"""One plain sentence on which method did best."""

from bdlrun.reporting.tables.comparison import RANKED_BY, Comparison, Row
from bdlrun.reporting.tables.formats import figures
from bdlrun.reporting.tables.notes import label
from bdlrun.reporting.tables.summary import Entry, Summary, leading_entries
from bdlrun.runs.result import Result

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
        return "nothing ranks the methods: add a reference, or dataset.validation=0.1"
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
    else:
        said += f", ahead of {names[1]}"
    return said + _caveats([comparison.rows[position].runs for position in ahead], name)


def _caveats(leaders: list[list[Result]], name: str) -> str:
    """From the runs of each method that leads or ties."""
    warnings = [code for runs in leaders for run in runs for code, _ in run.remarks("warning")]
    is_doubted = name not in _SCORES and "poor_reference" in warnings
    is_single = any(len(runs) == 1 for runs in leaders)
    return ", going by one seed" * is_single + ", but the reference is rough" * is_doubted


def _on_several(summary: Summary) -> str:
    by_score: dict[str, list[list[Entry]]] = {}
    for entries in summary.by_dataset:
        if known := [name for name in RANKED_BY if any(name in e.estimates for e in entries)]:
            by_score.setdefault(known[0], []).append(entries)
    if not by_score or len(summary.methods) == 1:
        return "there is nothing to rank"
    return "; ".join(_by_one_score(name, datasets) for name, datasets in by_score.items())


def _by_one_score(name: str, datasets: list[list[Entry]]) -> str:
    parts, leaders = [], list[list[Result]]()
    for entries in datasets:
        found = [entries[position] for position in leading_entries(entries, name)]
        ahead, leaders = [each.method for each in found], leaders + [each.runs for each in found]
        who = f"{_and(ahead)} {'tie' if ahead[1:] else 'leads'}" if ahead else "none can be ranked"
        parts.append(f"{who} on {entries[0].dataset}")
    return f"by {label(name)}, {'; '.join(parts)}{_caveats(leaders, name)}"


def _and(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
