"""One plain sentence on which method did best."""

from collections.abc import Sequence

from bdlrun.core.wording import counted
from bdlrun.reporting.tables.comparison import RANKED_BY, Comparison
from bdlrun.reporting.tables.formats import figures
from bdlrun.reporting.tables.notes import label
from bdlrun.reporting.tables.ranking import Contender, are_comparable, marks_for
from bdlrun.reporting.tables.summary import Entry, Summary

_SCORES = {
    "teacher_kl": "the least KL from the teacher",
    "val_nll": "the lowest validation NLL",
    "nll": "the lowest test NLL",
}


def verdict(comparisons: list[Comparison], summary: Summary, budget: int) -> str:
    """It names only methods that are ranked."""
    if not any(entry.has_arrived for entry in summary.entries):
        said = (
            "no method arrived at the posterior in all its runs, so none is ranked: raise --budget"
        )
    else:
        said = _on_one_problem(comparisons[0]) if len(comparisons) == 1 else _on_several(summary)
        if late := {entry.name for entry in summary.entries if not entry.has_arrived}:
            said += f"; {counted(len(late), 'method')} did not arrive within it and went unranked"
    return f"At a budget of {budget:,} passes, {said}."


def _on_one_problem(comparison: Comparison) -> str:
    name, names, rows = comparison.ranked_by, comparison.row_names, comparison.rows
    if name is None:
        return "nothing ranks the methods: add a reference, or dataset.validation=0.1"
    marks, ranked = comparison.marks[name], [row for row in rows if row.is_ranked_by(name)]
    if close := [n for n, row in zip(names, rows, strict=True) if row.is_too_close(name)]:
        return _too_close(close)
    score = figures(name, rows[0].estimates.get(name))
    if len(ranked) == 1:
        only = "ran" if len(rows) == 1 else "can be ranked"
        return f"{names[0]} is the only method that {only}, with {label(name)} {score}"
    if not (ahead := marks.best or marks.tied):
        return _why_no_lead(ranked, name)
    claim = _SCORES.get(name, f"the least {label(name)} to {rows[0].runs[0].record['reference']}")
    said = f"{names[ahead[0]]} has {claim} ({score})"
    if marks.tied:
        said += f", but ties with {_and([names[position] for position in ahead[1:]])}"
    else:
        said += f", ahead of {names[len(ahead)]}"
    return said + _caveat([rows[position] for position in ahead], name)


def _on_several(summary: Summary) -> str:
    by_score: dict[str, list[list[Entry]]] = {}
    for entries in summary.by_dataset:
        if known := [name for name in RANKED_BY if any(name in e.estimates for e in entries)]:
            by_score.setdefault(known[0], []).append(entries)
    if not by_score or len(summary.methods) == 1:
        return "there is nothing to rank"
    return "; ".join(by_one_score(name, datasets) for name, datasets in by_score.items())


def by_one_score(name: str, datasets: list[list[Entry]]) -> str:
    parts, leaders = [], list[Entry]()
    for entries in datasets:
        marks = marks_for(entries, name)
        ahead = [entries[position] for position in marks.best or marks.tied]
        if close := [entry.name for entry in entries if entry.is_too_close(name)]:
            who = _too_close(close)
        elif marks.best:
            who = f"{ahead[0].name} leads"
        elif marks.tied:
            who = f"{_and([entry.name for entry in ahead])} tie"
        else:
            who = _why_no_lead([entry for entry in entries if entry.is_ranked_by(name)], name)
        parts.append(f"{who} on {entries[0].dataset}")
        leaders += ahead
    return f"by {label(name)}, {'; '.join(parts)}{_caveat(leaders, name)}"


def _too_close(names: list[str]) -> str:
    return f"{_and(names)} {'are' if len(names) > 1 else 'is'} closer than the reference resolves"


def _why_no_lead(ranked: Sequence[Contender], name: str) -> str:
    if not are_comparable(ranked, name):
        return "the methods have different folds"
    if len(ranked) > 1 and any(each.is_single for each in ranked):
        return "it takes more than one seed to show a lead"
    return "no two methods can be ranked"


def _caveat(leaders: Sequence[Contender], name: str) -> str:
    codes = {code for each in leaders for run in each.runs for code, _ in run.remarks("warning")}
    is_doubted = name not in _SCORES and "poor_reference" in codes
    return ", though the reference is rough" if is_doubted else ""


def _and(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
