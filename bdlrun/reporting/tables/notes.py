"""The sentences under a comparison."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from bdlrun.reporting.tables.comparison import Comparison, setting_text, unusual_settings
from bdlrun.runs.result import Result
from bdlrun.support.remarks import Remark

BEST = "* marks a mean whose lead is over twice the error from seeds and reference together."
ONE_SEED = "The error over seeds is unknown where there is one seed, so a lead may be chance."
TIED = "= marks a tie for the best: these differ by less than twice their error."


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
    if any(comparison.tied.values()):
        yield TIED
    if any(comparison.best.values()) and any(len(row.runs) == 1 for row in comparison.rows):
        yield ONE_SEED
    if comparison.ranked_by == "nll":
        yield "Ranked by the NLL of the test rows. To choose settings, use dataset.validation."
    elif comparison.ranked_by == "val_nll":
        yield "Ranked by the NLL of the validation rows. Scores on the test labels are not marked."
    elif comparison.ranked_by:
        yield f"Ranked by {label(comparison.ranked_by)} to the reference."


def _settings_without_a_column(comparison: Comparison) -> Iterable[str]:
    methods = defaultdict(list)
    for method, row in {row.method: row for row in comparison.rows}.items():
        settings = [
            f"{key.removeprefix('method.')}={setting_text(value)}"
            for key, value in unusual_settings(row).items()
            if key not in comparison.setting_columns
        ]
        methods[", ".join(settings)].append(method)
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
