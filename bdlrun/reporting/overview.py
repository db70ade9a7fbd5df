"""What a reader should see first: whether a run's scores can be trusted, and what to check.

The terminal and the report both show this. Remarks are picked by their codes, never their wording.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from bdlrun.core.remarks import Remark
from bdlrun.core.wording import counted, listed, percent
from bdlrun.data.dataset import ColumnSummary
from bdlrun.metrics.diagnostics import at_worst, notes_on_unmixed_chains
from bdlrun.metrics.resolution import bounds, main_distance, reference_error
from bdlrun.reporting.known_metrics import inline_title
from bdlrun.runs.result import Result
from bdlrun.settings.dataset import OWN_KINDS

# Notes with these codes tell of something that bdlrun guessed or left out, and only the user can
# know whether that was right. A note with any other code is folded away in the report.
_DECISIONS = frozenset(
    (
        # These are about a table's file and rows.
        *("header", "decimal_mark", "dropped_rows", "guessed_split", "known_groups"),
        # These are about its columns.
        *("dropped_columns", "ambiguous_dates", "row_numbers", "filled_values", "merged_labels"),
        # These are about the targets.
        *("guessed_task", "untrained_class", "recorded_targets", "censored_targets"),
        # These are about the user's own network.
        *("unused_parameters", "held_values", "built_in_scale", "unscaled_columns"),
        *("random_layers", "replaced_head", "cut_texts"),
    )
)
# Notes with these codes limit what the scores mean, without being a reason for a warning.
_LIMITS = (
    "tempered",
    "target",
    "one_run",
    "caveat",
    "new_reference",
    "no_reference",
    "teacher",
    "no_test_rows",
    "scored_elements",
)
# After a warning with one of these codes, no score is the method's, so it comes before the scores.
_URGENT = ("not_arrived", "invalid_sampler")
# These warnings already say all that there is to say about R-hat and the effective sample size.
_ABOUT_CONVERGENCE = ("high_rhat", "low_ess", "no_rhat")

# A wide table can have dozens of decisions with one code, which would bury the others.
_MOST_DECISIONS_OF_A_KIND = 3
# A line of the terminal has room for about this many names of columns.
_NAMES_IN_A_LINE = 4
# Two NLLs that differ by less than this many nats are called about the same.
_LEAST_NLL_GAP = 0.01
# A coverage passes if it is within this of the intervals' probability,
_COVERAGE_TOLERANCE = 0.03
# or within this many of its standard errors.
_COVERAGE_ERRORS = 2


class Finding(NamedTuple):
    """The outcome of one check of a run. A `note` is neither a pass nor a reason to act."""

    status: Literal["passed", "note", "warning"]
    text: str


@dataclass(frozen=True)
class Overview:
    """A run's remarks, each in exactly one place, and what its metrics say beside them."""

    urgent_warnings: list[str]
    findings: list[Finding]
    decisions: list[str]
    data_notes: list[str]
    # These are about the model, the method and the run.
    other_notes: list[Remark]

    @property
    def verdict(self) -> str:
        statuses = [finding.status for finding in self.findings]
        if warnings := len(self.urgent_warnings) + statuses.count("warning"):
            return f"Read {counted(warnings, 'warning')} before you use the scores."
        return "No check gave a warning."


def overview_of(result: Result) -> Overview:
    notes, warnings = result.remarks("note"), result.remarks("warning")
    about_data = result.remarks("note", "data")
    warned = {warning.code for warning in warnings}
    findings = [Finding("warning", text) for code, text in warnings if code not in _URGENT]
    findings += _on_baseline(result)
    findings += _on_calibration(result) if "low_coverage" not in warned else ()
    findings += _on_censoring(result)
    findings += [Finding("passed", text) for code, text in notes if code == "stable"]
    findings += [Finding("note", text) for code, text in notes if code == "not_stable"]
    findings += _on_convergence(result) if warned.isdisjoint(_ABOUT_CONVERGENCE) else ()
    findings += _on_reference(result) if "poor_reference" not in warned else ()
    # Nothing is guessed about a built-in set. It has notes only where its scores need a caveat.
    caveats = [] if result.record["dataset"] in OWN_KINDS else about_data
    limits = [note for note in notes if note.code in _LIMITS or note in caveats]
    findings += [Finding("note", note.text) for note in limits]

    decisions = decisions_among(notes)
    in_sight = {*decisions, *(finding.text for finding in findings)}
    return Overview(
        urgent_warnings=[text for code, text in warnings if code in _URGENT],
        findings=findings,
        decisions=decisions,
        data_notes=[note.text for note in about_data if note.text not in in_sight],
        other_notes=[n for n in notes if n not in about_data and n.text not in in_sight],
    )


def decisions_among(notes: Iterable[Remark]) -> list[str]:
    """Gives the decisions that the user should check. Many of one kind are cut to the first few."""
    texts_by_code = defaultdict(list)
    for code, text in notes:
        if code in _DECISIONS:
            texts_by_code[code].append(text)
    decisions = []
    for texts in texts_by_code.values():
        decisions += texts[:_MOST_DECISIONS_OF_A_KIND]
        if more := len(texts[_MOST_DECISIONS_OF_A_KIND:]):
            decisions[-1] += f" The report's notes have {more:,} more like this."
    return decisions


def reading_in_brief(columns: Sequence[ColumnSummary], notes: Sequence[Remark]) -> list[str]:
    """Says in a few lines how the data and the network were taken, before a run begins."""
    descriptions = [text for code, text in notes if code not in _DECISIONS]
    checks = [f"Check: {text}" for text in decisions_among(notes)]
    return [*descriptions, *_lines_by_kind(columns), *checks]


def _lines_by_kind(columns: Sequence[ColumnSummary]) -> Iterator[str]:
    for kind, count in Counter(column.read_as for column in columns).items():
        of_kind = [column for column in columns if column.read_as == kind]
        names = listed((column.column for column in of_kind), _NAMES_IN_A_LINE)
        values = f" ({of_kind[0].values})" if kind == "target" and count == 1 else ""
        yield f"  {kind:<12} {count:>5,}  {names}{values}"


def _on_baseline(result: Result) -> Iterator[Finding]:
    metrics = result.metrics
    if not {"nll", "baseline_nll", "baseline_linear"} <= metrics.keys():
        return
    if "behind_baseline" in dict(result.remarks("warning", "run")):
        return
    baseline = "a linear model" if metrics["baseline_linear"] else "a constant"
    gain = metrics["baseline_nll"] - metrics["nll"]
    if abs(gain) < _LEAST_NLL_GAP:
        yield Finding("note", f"The test NLL is about the same as that of {baseline}.")
    elif gain > 0:
        yield Finding("passed", f"The test NLL is {gain:.2f} lower than that of {baseline}.")
    else:
        text = f"The test NLL is {-gain:.2f} higher than that of {baseline}, so it is worse."
        yield Finding("note", text)


def _on_calibration(result: Result) -> Iterator[Finding]:
    metrics = result.metrics
    if "ece" in metrics:
        text = f"Confidence and accuracy differ by {metrics['ece']:.3f} on average (the ECE)."
        if "reference_ece" in metrics:
            text += f" For the reference, that is {metrics['reference_ece']:.3f}."
        yield Finding("note", text)
    if "coverage" not in metrics:
        return
    claimed, covered = result.config.evaluation.interval, metrics["coverage"]
    error = (claimed * (1 - claimed) / result.record["test_rows"]) ** 0.5
    text = f"The {percent(claimed)} intervals cover {covered:.1%} of the test targets"
    if abs(covered - claimed) <= max(_COVERAGE_TOLERANCE, _COVERAGE_ERRORS * error):
        yield Finding("passed", f"{text}.")
    else:
        width = "wider than they need to be" if covered > claimed else "somewhat too narrow"
        yield Finding("note", f"{text}, so they are {width}.")


def _on_censoring(result: Result) -> Iterator[Finding]:
    if (horizon := result.metrics.get("horizon")) is not None:
        text = (
            f"Few test rows were followed beyond {horizon:,.6g}, so RMSE and CRPS count only the "
            "time up to then. Means and quantiles that reach further rest on the likelihood's "
            "shape, so ask for the probability above an earlier time."
        )
        yield Finding("note", text)


def _on_convergence(result: Result) -> Iterator[Finding]:
    """`method=auto` is judged by its predictions, so its chains may disagree without a warning."""
    metrics = result.metrics
    if "rhat_log_likelihood" not in metrics:
        return
    if notes := notes_on_unmixed_chains(metrics, result.record["chains"]):
        yield Finding("note", notes[0].text)
    else:
        yield Finding("passed", f"The chains agree: {at_worst(metrics)}.")


def _on_reference(result: Result) -> Iterator[Finding]:
    metrics, name = result.metrics, main_distance(result.metrics)
    if name is None or not (error := reference_error(metrics, name)):
        return
    distance = f"The {inline_title(name)}"
    if name in bounds(metrics):
        text = f"{distance} is under twice the reference's own error, so it is only a bound."
        yield Finding("note", text)
    else:
        times = metrics[name] / error
        text = f"{distance} is {times:.1f} times the reference's own error, so it is resolved."
        yield Finding("passed", text)
