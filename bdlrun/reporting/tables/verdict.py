"""One plain sentence on which method did best. It names only methods that are ranked."""

from collections import defaultdict
from collections.abc import Sequence

from bdlrun.core.wording import counted
from bdlrun.reporting.known_metrics import label
from bdlrun.reporting.tables.comparison import RANKED_BY, Comparison
from bdlrun.reporting.tables.ranking import Contender, Ranking, are_comparable
from bdlrun.reporting.tables.scores import score_text
from bdlrun.reporting.tables.summary import Summary, entries_of, method_names

# What the leader has, by each score that needs no reference.
_CLAIMS = {
    "teacher_kl": "the least KL from the teacher",
    "val_nll": "the lowest validation NLL",
    "nll": "the lowest test NLL",
}


def verdict(comparisons: list[Comparison], summary: Summary) -> str:
    entries = entries_of(summary)
    if not any(entry.has_arrived for entry in entries):
        return (
            "no method arrived at the posterior in all its runs, so none is ranked: raise --budget"
        )
    sentence = _on_one_problem(comparisons[0]) if len(comparisons) == 1 else _on_several(summary)
    if late := {entry.name for entry in entries if not entry.has_arrived}:
        sentence += f"; {counted(len(late), 'method')} did not arrive within it and went unranked"
    return sentence


def verdict_by(metric: str, rankings: Sequence[Ranking]) -> str:
    """Says who leads in each ranking by one score."""
    clauses, all_leaders = [], []
    for ranking in rankings:
        leaders, mark = ranking.leads[metric]
        if mark is None:
            outcome = _too_close(ranking, metric) or _why_no_lead(ranking, metric)
        else:
            outcome = f"{leaders[0].name} leads" if mark == "best" else f"{_names(leaders)} tie"
        clauses.append(f"{outcome} on {ranking.title}")
        all_leaders += leaders
    return f"by {label(metric)}, {'; '.join(clauses)}{_caveat(all_leaders, metric)}"


def _on_one_problem(comparison: Comparison) -> str:
    metric, rows = comparison.ranked_by, comparison.contenders
    if metric is None:
        return "nothing ranks the methods: add a reference, or dataset.validation=0.1"
    if too_close := _too_close(comparison, metric):
        return too_close
    score = score_text(metric, rows[0].scores.get(metric))
    if sum(row.is_ranked_by(metric) for row in rows) == 1:
        only = "ran" if len(rows) == 1 else "can be ranked"
        return f"{rows[0].name} is the only method that {only}, with {label(metric)} {score}"
    leaders, mark = comparison.leads[metric]
    if mark is None:
        return _why_no_lead(comparison, metric)
    reference = comparison.runs[0].record["reference"]
    claim = _CLAIMS.get(metric, f"the least {label(metric)} to {reference}")
    if mark == "tied":
        rivals = f"but ties with {_names(leaders[1:])}"
    else:
        rivals = f"ahead of {rows[len(leaders)].name}"
    return f"{leaders[0].name} has {claim} ({score}), {rivals}{_caveat(leaders, metric)}"


def _on_several(summary: Summary) -> str:
    datasets_by_metric = defaultdict(list)
    for dataset in summary:
        known = {name for entry in dataset.contenders for name in entry.scores}
        if metric := next((name for name in RANKED_BY if name in known), None):
            datasets_by_metric[metric].append(dataset)
    if not datasets_by_metric or len(method_names(summary)) == 1:
        return "there is nothing to rank"
    return "; ".join(verdict_by(name, datasets) for name, datasets in datasets_by_metric.items())


def _too_close(ranking: Ranking, metric: str) -> str | None:
    close = [contender for contender in ranking.contenders if contender.is_too_close(metric)]
    verb = "are" if len(close) > 1 else "is"
    return f"{_names(close)} {verb} closer than the reference resolves" if close else None


def _why_no_lead(ranking: Ranking, metric: str) -> str:
    ranked = [contender for contender in ranking.contenders if contender.is_ranked_by(metric)]
    if not are_comparable(ranked, metric):
        return "the methods have different folds"
    if len(ranked) > 1 and any(contender.run_count == 1 for contender in ranked):
        return "it takes more than one seed to show a lead"
    return "no two methods can be ranked"


def _caveat(leaders: Sequence[Contender], metric: str) -> str:
    runs = [run for leader in leaders for run in leader.runs]
    is_poor = any("poor_reference" in dict(run.remarks("warning")) for run in runs)
    return ", though the reference is rough" if is_poor and metric not in _CLAIMS else ""


def _names(contenders: Sequence[Contender]) -> str:
    *others, last = (contender.name for contender in contenders)
    return f"{', '.join(others)} and {last}" if others else last
