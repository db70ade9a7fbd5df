"""A comparison as a table with its notes, and as the rows of table.csv."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from bdlrun.core.remarks import Remark
from bdlrun.core.wording import labelled
from bdlrun.reporting.known_metrics import label
from bdlrun.reporting.tables.comparison import Comparison
from bdlrun.reporting.tables.ranking import ranking_notes
from bdlrun.reporting.tables.scores import score_columns, score_text
from bdlrun.reporting.tables.settings import all_keys, assignments, setting_text
from bdlrun.reporting.tables.table import Cell, Note, Table
from bdlrun.runs.result import Result

_MEANS = "Mean ± standard error over seeds."
_RANKED_BY = {
    "nll": "Ranked by the NLL of the test rows. To choose settings, use dataset.validation.",
    "val_nll": (
        "Ranked by the NLL of the validation rows. Scores on the test labels are not marked."
    ),
    "teacher_kl": (
        "Ranked by the KL from the teacher. Only differences count: the best is not at 0."
    ),
    "w1": "Ranked by w1 to the reference.",
    "total_variation": "Ranked by total variation to the reference.",
}
# A run's notes with these codes say what it stored or tuned, which matters only in its own report.
_NOTES_LEFT_OUT = ("thinned", "tuned")


def comparison_table(comparison: Comparison) -> Table:
    keys, metrics = comparison.setting_columns, comparison.metrics + comparison.cost_columns
    header = ["row", "method", *map(_heading, keys), "seeds", *map(label, metrics)]
    # A method's keys go without their prefix, unless that would repeat another heading.
    shortened = [heading.removeprefix("method.") for heading in header]
    header = [
        full if short in header else short for full, short in zip(header, shortened, strict=True)
    ]
    rows = []
    for number, row in enumerate(comparison.contenders, 1):
        labels = [
            str(number),
            labelled(row.method, row.flaw),
            *(setting_text(row.settings.get(key, "")) for key in keys),
            "pooled" if row.runs[0].is_pool else str(len(row.runs)),
        ]
        scores = [
            comparison.cell(row, name, score_text(name, row.scores.get(name))) for name in metrics
        ]
        rows.append([*map(Cell, labels), *scores])
    alignment = "rl" + "l" * len(keys) + "r" * (1 + len(metrics))
    return Table(comparison.title, header, rows, alignment, list(_notes(comparison)))


def comparison_records(comparisons: Sequence[Comparison]) -> list[dict[str, Any]]:
    """Gives every setting and metric at full precision, with each row of runs exactly once."""
    labels, scores, remarks = [], [], []
    for comparison in comparisons:
        if comparison.spans_problems:
            continue
        notes = " ".join(map(str, _notes(comparison)))
        for number, row in enumerate(comparison.contenders, 1):
            place = {"table": comparison.title, "row": number, "seeds": len(row.runs)}
            settings = {_heading(key): setting_text(value) for key, value in row.settings.items()}
            folders = "; ".join(str(run.folder) for run in row.runs)
            labels.append(place | settings | {"method": row.method})
            scores.append(score_columns(row.scores))
            remarks.append(comparison.mark_columns(row) | {"table_notes": notes, "runs": folders})
    # All settings come before all scores, whichever row is the first to have them.
    blank = dict.fromkeys(all_keys([*labels, *scores, *remarks]))
    return [
        blank | first | second | third
        for first, second, third in zip(labels, scores, remarks, strict=True)
    ]


def _heading(key: str) -> str:
    return key.removesuffix(".kind")


def _notes(comparison: Comparison) -> Iterator[Note]:
    rows, ranked_by = comparison.contenders, comparison.ranked_by
    if any(len(row.runs) > 1 for row in rows):
        yield Note(_MEANS, in_print=_MEANS)
    yield from ranking_notes([comparison], [comparison])
    if ranked_by and not all(row.flaw for row in rows):
        yield Note(_RANKED_BY[ranked_by], code=f"ranked_by_{ranked_by}")
    yield from map(Note, _settings_without_a_column(comparison))
    yield from map(Note, _by_rows(comparison, _notes_of_run))
    if comparison.distance and (floor := comparison.noise_floor) is not None:
        yield Note(f"The reference's noise floor in {label(comparison.distance)} is {floor:.4g}.")
    machines = {
        f"{attempt['hardware']} with threads={attempt['threads']}"
        for run in comparison.runs
        if not run.is_pool
        for attempt in run.record["attempts"]
    }
    if len(machines) > 1:
        yield Note(f"The seconds are not comparable: they are from {', '.join(sorted(machines))}.")
    warnings = [*_by_rows(comparison, lambda run: run.remarks("warning")), *_gaps(comparison)]
    warnings += _judged_before_mending(comparison)
    yield from (Note(text, is_warning=True) for text in warnings)


def _judged_before_mending(comparison: Comparison) -> Iterator[str]:
    """A method's draws may show a missed mode only after other runs have been judged."""
    if any(run.metrics.get("reference_mended") for run in comparison.runs):
        for number, row in enumerate(comparison.contenders, 1):
            if any(not run.metrics.get("reference_mended") for run in row.runs):
                yield (
                    f"Row {number} was judged before the reference was found to miss a mode, so "
                    "its distances are wrong. Make its runs again, with restart=true."
                )


def _gaps(comparison: Comparison) -> Iterator[str]:
    for number, row in enumerate(comparison.contenders, 1):
        for name in comparison.metrics + comparison.cost_columns:
            if name not in row.scores and any(name in run.metrics for run in row.runs):
                yield (
                    f"Row {number}: {label(name)} is missing or not finite for a seed, so it has "
                    "no mean."
                )


def _settings_without_a_column(comparison: Comparison) -> Iterator[str]:
    """Tells of the settings that were chosen for all rows of a method, so that none is hidden."""
    methods_with = defaultdict(list)
    for method, row in {row.method: row for row in comparison.contenders}.items():
        chosen = row.runs[0].record["unusual_keys"]
        if keys := [key for key in chosen if key not in comparison.setting_columns]:
            methods_with[", ".join(assignments(row.settings, keys))].append(method)
    for text, methods in methods_with.items():
        yield f"Every {', '.join(methods)} row has {text}."


def _notes_of_run(run: Result) -> list[Remark]:
    """Notes with one code may say different things, so each text counts as a kind of its own."""
    return [Remark(text, text) for code, text in run.remarks("note") if code not in _NOTES_LEFT_OUT]


def _by_rows(comparison: Comparison, remarks_of: Callable[[Result], list[Remark]]) -> Iterator[str]:
    """Gives the first remark with each code, after the rows that it is about."""
    cases_by_code = defaultdict(list)
    for number, row in enumerate(comparison.contenders, 1):
        for code, text in (remark for run in row.runs for remark in remarks_of(run)):
            cases_by_code[code].append((number, text))
    for cases in cases_by_code.values():
        numbers = sorted({number for number, _ in cases})
        text, *other_texts = dict.fromkeys(text for _, text in cases)
        if not other_texts and len(cases) >= len(comparison.runs):
            yield text
            continue
        subject = f"Row{'s' if len(numbers) > 1 else ''} {', '.join(map(str, numbers))}"
        run_count = sum(len(comparison.contenders[number - 1].runs) for number in numbers)
        if len(cases) < run_count:
            subject += f" ({len(cases)} of {run_count} runs)"
        yield f"{subject}, in the words of one run: {text}" if other_texts else f"{subject}: {text}"
