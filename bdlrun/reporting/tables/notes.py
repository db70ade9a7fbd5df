"""The sentences under a comparison."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from bdlrun.core.remarks import Remark
from bdlrun.metrics.resolution import DISTANCES
from bdlrun.reporting.estimates import LEVEL
from bdlrun.reporting.tables.comparison import Comparison
from bdlrun.reporting.tables.ranking import Contender, Marks
from bdlrun.reporting.tables.settings import assignments, grouped, unusual_settings
from bdlrun.runs.result import Result

_BEST = (
    "A mean is marked as the best (*, or bold) if it leads every other by a paired t-test at "
    f"{LEVEL:.0%}, with the reference's error included."
)
_TIED = (
    "= marks a tie: the best mean, and those that it does not lead by a paired t-test at "
    f"{LEVEL:.0%} with Hochberg's correction. More seeds or folds may part them."
)
_BOUND = (
    "< marks a bound: the distance is under twice the reference's own error, which is added to it. "
    "It is not ranked, and may be the best."
)
_ONE_SEED = "One seed gives no error, so such a result neither wins nor loses. Add seeds."
# How a table is read, as a paper would print it.
_IN_PRINT = {
    _BEST: f"Bold: ahead of every other, by a paired t-test at {LEVEL:.0%}.",
    _TIED: f"†: the best mean, and those not behind it by a paired t-test at {LEVEL:.0%}.",
    _BOUND: "<: an upper bound, where the reference does not resolve the distance.",
}


def in_print(note: str) -> str | None:
    """None for what is meant for the author, and not for a paper's reader."""
    is_kept = note.startswith(("Mean ±", "Not ranked", "A cell is"))
    return _IN_PRINT.get(note, note if is_kept else None)


def limits_of(comparisons: Sequence[Comparison]) -> list[str]:
    """What a reader must know before trusting the ranking."""
    notes = [note for each in comparisons for note in _how_to_read(each)]
    limits = [note for note in notes if note in (_BOUND, _ONE_SEED) or note.startswith("Not rank")]
    warnings = [w for each in comparisons for run in each.runs for w in run.remarks("warning")]
    limits += [text for code, text in warnings if code == "poor_reference"][:1]
    limits += [note for note in notes if "NLL of the test rows" in note]
    return list(dict.fromkeys(limits))


def notes_on_ranking(
    contenders: Sequence[Contender], names: Sequence[str], marks: Sequence[Marks]
) -> Iterable[str]:
    """Who is left out of it, and what the marks mean. Each contender has one of the `names`."""
    if late := [n for n, each in zip(names, contenders, strict=True) if not each.has_arrived]:
        yield (
            "Not ranked, since a run did not arrive at the posterior within its budget: "
            f"{', '.join(late)}."
        )
    if any(each.bound(name) is not None for each in contenders for name in DISTANCES):
        yield _BOUND
    if any(each.best for each in marks):
        yield _BEST
    if any(each.tied for each in marks):
        yield _TIED
    ranked = [each for each in contenders if each.flaw is None]
    if len(grouped(ranked, lambda each: each.settings)) > 1 and any(e.is_single for e in ranked):
        yield _ONE_SEED


def notes_under(comparison: Comparison) -> list[str]:
    notes = [*_how_to_read(comparison), *_settings_without_a_column(comparison)]
    notes += _by_rows(comparison, _own_notes)
    if (name := comparison.distance) is not None:
        floor = comparison.runs[0].metrics.get(f"reference_floor_{name}")
        if floor is not None:
            notes.append(f"The reference's noise floor in {label(name)} is {floor:.4g}.")
    machines = {
        f"{attempt['hardware']} with threads={attempt['threads']}"
        for run in comparison.runs
        if not run.is_pool
        for attempt in run.record["attempts"]
    }
    if len(machines) > 1:
        notes.append(
            f"The seconds are not comparable: they are from {', '.join(sorted(machines))}."
        )
    return notes


def warnings_under(comparison: Comparison) -> list[str]:
    """Of the warnings with one code, the first stands for all."""
    warnings = _by_rows(comparison, lambda run: run.remarks("warning"))
    for number, row in enumerate(comparison.rows, 1):
        warnings += [
            f"Row {number}: {label(name)} is missing or not finite for a seed, so it has no mean."
            for name in comparison.metric_columns
            if name not in row.estimates and any(name in run.metrics for run in row.runs)
        ]
    return warnings


def label(metric: str) -> str:
    return metric.replace("_", " ")


def _how_to_read(comparison: Comparison) -> Iterable[str]:
    if any(len(row.runs) > 1 for row in comparison.rows):
        yield "Mean ± standard error over seeds."
    yield from notes_on_ranking(comparison.rows, comparison.row_names, [*comparison.marks.values()])
    if all(row.flaw for row in comparison.rows):
        return
    if comparison.ranked_by == "nll":
        yield "Ranked by the NLL of the test rows. To choose settings, use dataset.validation."
    elif comparison.ranked_by == "val_nll":
        yield "Ranked by the NLL of the validation rows. Scores on the test labels are not marked."
    elif comparison.ranked_by == "teacher_kl":
        yield "Ranked by the KL from the teacher. Only differences count: the best is not at 0."
    elif comparison.ranked_by:
        yield f"Ranked by {label(comparison.ranked_by)} to the reference."


def _settings_without_a_column(comparison: Comparison) -> Iterable[str]:
    methods = defaultdict(list)
    for method, row in {row.method: row for row in comparison.rows}.items():
        keys = [k for k in unusual_settings(row.runs[0]) if k not in comparison.setting_columns]
        methods[", ".join(assignments(row.settings, keys))].append(method)
    return (f"Every {', '.join(names)} row has {text}." for text, names in methods.items() if text)


def _own_notes(run: Result) -> list[Remark]:
    """Each text is a kind of its own. What was stored or tuned stays in the run's folder."""
    return [
        Remark(text, text) for code, text in run.remarks("note") if code not in ("thinned", "tuned")
    ]


def _by_rows(comparison: Comparison, remarks_of: Callable[[Result], list[Remark]]) -> list[str]:
    """Each kind of remark once, with the rows that it is about."""
    kinds: dict[str, list[tuple[int, str]]] = defaultdict(list)
    for number, row in enumerate(comparison.rows, 1):
        for code, text in (remark for run in row.runs for remark in remarks_of(run)):
            kinds[code].append((number, text))
    lines = []
    for cases in kinds.values():
        numbers, texts = zip(*cases, strict=True)
        is_same, rows = len(set(texts)) == 1, sorted(set(numbers))
        total = sum(len(comparison.rows[number - 1].runs) for number in rows)
        if is_same and len(cases) >= len(comparison.runs):
            lines.append(texts[0])
            continue
        subject = f"Row{'s' if len(rows) > 1 else ''} {', '.join(map(str, rows))}"
        subject += f" ({len(cases)} of {total} runs)" if len(cases) < total else ""
        lines.append(f"{subject}{'' if is_same else ', for example'}: {texts[0]}")
    return lines
