"""One plain sentence on which method did best. It names only methods that are ranked."""

from collections.abc import Sequence

from bdlrun.core.wording import counted
from bdlrun.reporting.known_metrics import label
from bdlrun.reporting.tables.comparison import RANKED_BY
from bdlrun.reporting.tables.ranking import Contender, Ranking, are_comparable
from bdlrun.reporting.tables.scores import score_text

# What the leader has, by each score that needs no reference.
_CLAIMS = {
    "teacher_kl": "the least KL from the teacher",
    "val_nll": "the lowest validation NLL",
    "nll": "the lowest test NLL",
}


def verdict(rankings: Sequence[Ranking]) -> str:
    """Says who leads in each ranking, and names the rankings if there are several."""
    contenders = [contender for ranking in rankings for contender in ranking.contenders]
    if not any(contender.has_arrived for contender in contenders):
        return (
            "no method arrived at the posterior in all its runs, so none is ranked: raise --budget"
        )
    clauses = [
        f"on {ranking.title}, {_outcome(ranking)}" if len(rankings) > 1 else _outcome(ranking)
        for ranking in rankings
    ]
    if late := {contender.name for contender in contenders if not contender.has_arrived}:
        clauses.append(f"{counted(len(late), 'method')} did not arrive within it and went unranked")
    return "; ".join(clauses)


def _outcome(ranking: Ranking) -> str:
    contenders = ranking.contenders
    known = {name for contender in contenders for name in contender.scores} & set(ranking.metrics)
    metric = next((name for name in RANKED_BY if name in known), None)
    if metric is None:
        return "nothing ranks the methods: add a reference, or dataset.validation=0.1"
    if close := [contender for contender in contenders if contender.is_too_close(metric)]:
        verb = "are" if len(close) > 1 else "is"
        return f"{_names(close)} {verb} closer than the reference resolves"
    ranked = [contender for contender in contenders if contender.is_ranked_by(metric)]
    ranked.sort(key=lambda contender: contender.scores[metric].mean)
    if len(ranked) == 1:
        only = "ran" if len(contenders) == 1 else "can be ranked"
        score = score_text(metric, ranked[0].scores[metric])
        return f"{ranked[0].name} is the only method that {only}, with {label(metric)} {score}"
    leaders, mark = ranking.leads[metric]
    if mark is None:
        return _why_no_lead(ranked, metric)
    if mark == "tied":
        rivals = f"but ties with {_names(leaders[1:])}"
    else:
        rivals = f"ahead of {next(rival.name for rival in ranked if rival not in leaders)}"
    claim = _CLAIMS.get(metric, f"the least {label(metric)} to the reference")
    score = score_text(metric, leaders[0].scores[metric])
    return f"{leaders[0].name} has {claim} ({score}), {rivals}{_caveat(leaders, metric)}"


def _why_no_lead(ranked: Sequence[Contender], metric: str) -> str:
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
