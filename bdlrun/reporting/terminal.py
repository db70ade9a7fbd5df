"""A run's results in the terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

from bdlrun.core.wording import flaw_of, labelled
from bdlrun.metrics.resolution import bounds
from bdlrun.reporting.known_metrics import METRICS, Kind, Prominence, label, score_in
from bdlrun.reporting.tables.settings import all_keys, data_title
from bdlrun.reporting.tables.table import Cell, Note, Table, console, print_notes, print_tables
from bdlrun.runs.result import Result

# These limits keep a run's results within one screen. Its report has everything.
_MOST_NOTES = 4
_MOST_ROWS = 6

_MAIN = [name for name, metric in METRICS.items() if metric.prominence >= Prominence.MAIN]


def number(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, int):
        return f"{value:,}"
    if value == 0 or _suits_four_decimals(value):
        return f"{value:.4f}"
    return f"{value:,.1f}" if abs(value) >= 100 else f"{value:.4g}"


def shown(metrics: Mapping[str, float], name: str) -> str:
    """Rounds a metric. A distance that the reference does not resolve is shown as a bound."""
    bound = bounds(metrics).get(name)
    return number(metrics[name]) if bound is None else f"< {number(bound)}"


def _suits_four_decimals(value: float) -> bool:
    return 0.001 <= abs(value) < 10


def print_records(title: str, records: Sequence[Mapping[str, Any]]) -> None:
    """Prints a table with a row for each record, and a column for each key."""
    header = all_keys(records)
    rows = [[Cell(number(record.get(key, ""))) for key in header] for record in records]

    def side(column: int) -> str:
        # A number has a digit near its start. Words read better from the left.
        starts = "".join(row[column].text.removeprefix("< ")[:2] for row in rows)
        return "r" if column > 0 and any(map(str.isdigit, starts)) else "l"

    print_tables(Table(title, header, rows, "".join(map(side, range(len(header))))))


def _print_remarks(notes: Sequence[str] = (), warnings: Sequence[str] = ()) -> None:
    print_notes([*map(Note, notes), *(Note(text, is_warning=True) for text in warnings)])


def print_scores(
    title: str,
    metrics: Mapping[str, float],
    reference: str | None = None,
    notes: Sequence[str] = (),
    warnings: Sequence[str] = (),
) -> None:
    """Prints each score beside its error, the reference's own value and its noise floor."""
    names = [name for name in metrics if not name.startswith(("reference_", "floor_"))]
    scores = [name for name in METRICS if name in names and METRICS[name].is_score]
    scores += [name for name in names if name not in METRICS and score_in(name)]
    _print_scores(title, metrics, reference, scores)
    _print_remarks(notes, warnings)


def _print_scores(
    title: str, metrics: Mapping[str, float], reference: str | None, names: Sequence[str]
) -> None:
    def error(name: str) -> str:
        if f"{name}_mcse" not in metrics or name in bounds(metrics):
            return ""
        value = metrics[f"{name}_mcse"]
        return f"{value:.4f}" if _suits_four_decimals(metrics[name]) else number(value)

    columns: dict[str, list[Any]] = {
        "metric": [label(name) for name in names],
        "value": [shown(metrics, name) for name in names],
        "±": [error(name) for name in names],
        reference or "reference": [metrics.get(f"reference_{name}", "") for name in names],
        "its noise floor": [metrics.get(f"reference_floor_{name}", "") for name in names],
    }
    filled = {key: cells for key, cells in columns.items() if any(cell != "" for cell in cells)}
    records = [dict(zip(filled, row, strict=True)) for row in zip(*filled.values(), strict=True)]
    print_records(labelled(title, flaw_of(metrics)), records)


def split_warnings(result: Result) -> tuple[list[str], list[str]]:
    """Separates the warning that a run did not arrive from the others.

    That one is shown before all else, since no score of such a run is the method's.
    """
    urgent = [text for code, text in result.remarks("warning") if code == "not_arrived"]
    return urgent, [text for text in result.record["warnings"] if text not in urgent]


def print_result(result: Result) -> None:
    """Prints one screen, with the scores last. The run's folder and report have all the rest."""
    metrics, record = result.metrics, result.record
    urgent, warnings = split_warnings(result)
    _print_remarks(warnings=urgent)
    _print_remarks(_first_notes(result), warnings)
    for title, rows in _details(result).items():
        if rows:
            cut = f", {_MOST_ROWS} of {len(rows)}" if len(rows) > _MOST_ROWS else ""
            print_records(labelled(title + cut, flaw_of(metrics)), rows[:_MOST_ROWS])
    main = [name for name in _MAIN if name in metrics]
    for title, kind in (("Diagnostics", Kind.DIAGNOSTIC), ("Cost", Kind.COST)):
        if names := [name for name in main if METRICS[name].kind == kind]:
            values = (f"{label(name)} {number(metrics[name])}" for name in names)
            console().print(f"{title}: {', '.join(values)}")
    identity, reference = record["identity"], record["reference"]
    title = f"{identity['method.kind']} on {data_title(record)}, {identity['model.kind']}"
    title += f" with {record['parameters']:,} parameters"
    title += f", against {reference}" if reference else ""
    if scores := [name for name in main if METRICS[name].is_score]:
        _print_scores(title, metrics, reference, scores)
    else:
        print_scores(title, metrics, reference)
    print(f"Run folder: {result.folder}")


def _first_notes(result: Result) -> list[str]:
    """Puts last the notes on the data and the network, which were printed before the run."""
    notes = [remark for remark in result.record["remarks"] if remark["level"] == "note"]
    notes.sort(key=lambda remark: remark["source"] in ("data", "model"))
    texts = [remark["text"] for remark in notes]
    if len(texts) > _MOST_NOTES + 1:
        more = len(texts) - _MOST_NOTES
        return [*texts[:_MOST_NOTES], f"{more} more notes are in the report and run.json."]
    return texts


def _details(result: Result) -> dict[str, list[dict[str, Any]]]:
    """Gives the rows of the smaller tables that a run may have, by title."""

    def main_scores(values: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
        names = [n for n in _MAIN if METRICS[n].is_score and values.get(prefix + n, "") != ""]
        metrics = result.metrics | {prefix + name: float(values[prefix + name]) for name in names}
        return {label(name): shown(metrics, prefix + name) for name in names}

    parts = (*result.shifts, *result.record.get("target_names", ()), "first_half", "second_half")
    return {
        "Acceptance after burn-in": [
            {
                "layer": f"{row['layer']} {row['name']}",
                "blocks": int(row["blocks"]),
                "proposal variance": f"{float(row['proposal_variance']):.3g}",
                "acceptance rate": float(row["acceptance_rate"]),
            }
            for row in result.table("acceptance")
        ],
        "By chain length": [
            {"last": int(row["chain_length"])} | main_scores(row)
            for row in result.table("chain_length")
        ],
        "By target or set of rows": [
            {"name": name} | scores
            for name in parts
            if (scores := main_scores(result.metrics, f"{name}_"))
        ],
    }


def make_table(title: str, rows: Sequence[Mapping[str, Any]]) -> str:
    print_records(title, rows)
    return ""


def print_remarks(_: object, notes: Sequence[str], warnings: Sequence[str]) -> None:
    _print_remarks(notes, warnings)


def score_rows(metrics: Mapping[str, float], _: str | None) -> list[dict[str, Any]]:
    return [{"metric": label(name), "value": shown(metrics, name)} for name in metrics]
