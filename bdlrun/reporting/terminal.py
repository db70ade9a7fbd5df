"""A run's tables in the terminal."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from bdlrun.core.wording import flaw_of, labelled
from bdlrun.metrics.resolution import DISTANCES, bounds
from bdlrun.reporting.titles import data_title
from bdlrun.runs.result import Result

_HEADLINE = (
    "accuracy",
    "rmse",
    "agreement",
    "total_variation",
    "w1",
    "w2",
    "teacher_kl",
    "joint_kl",
    "nll",
)
_DIAGNOSTICS = (
    "rhat_",
    "ess_",
    "floor_",
    "acceptance_",
    "divergences",
    "non_finite",
    "step_",
    "kinetic_",
    "configurational_",
    "energy_",
    "blow_ups",
    "std_over_",
    "anchor_",
    "ancestors",
    "stages",
    "arrived",
    "resolved",
    "leapfrog_",
    "prediction_change",
)
_COST = ("draws", "stored_draws", "epochs", "passes", "arrival_passes", "seconds")
_COST_OF_PRIOR = ("prior_passes", "prior_seconds")
_ALSO_SHOWN = (
    "ece",
    "coverage",
    "val_nll",
    "val_accuracy",
    "val_rmse",
    "ood_auroc",
    "log_evidence",
)
_CHECKS = (
    "prediction_change",
    "rhat_predictions",
    "ess_predictions",
    "acceptance_rate",
    "configurational_temperature",
    "anchor_span",
)
_COST_SHOWN = ("passes", "arrival_passes", "seconds", "draws")
_PIPE_WIDTH, _MOST_NOTES, _MOST_ROWS = 10_000, 4, 6


def console() -> Console:
    """Names and paths are never read as markup, and a pipe gets no wrapping."""
    width = None if sys.stdout.isatty() else _PIPE_WIDTH
    return Console(markup=False, highlight=False, emoji=False, width=width)


def number(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, int):
        return f"{value:,}"
    if value == 0 or _suits_four_decimals(value):
        return f"{value:.4f}"
    return f"{value:,.1f}" if abs(value) >= 100 else f"{value:.4g}"


def shown(metrics: Mapping[str, float], name: str) -> str:
    """A distance that the reference does not resolve is a bound."""
    bound = bounds(metrics).get(name)
    return number(metrics[name]) if bound is None else f"< {number(bound)}"


def _suits_four_decimals(value: float) -> bool:
    return 0.001 <= abs(value) < 10


def make_table(title: str, rows: Sequence[Mapping[str, Any]], is_tight: bool = False) -> Table:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    if "±" in columns:  # beside the value that it belongs to
        columns.insert(2, columns.pop(columns.index("±")))
    table = Table(
        title=Text(title, "bold"),
        title_justify="left",
        box=box.SIMPLE_HEAD,
        min_width=len(title),
        show_edge=not is_tight,
    )
    for position, column in enumerate(columns):
        # A number has a digit near its start. Words read better from the left.
        is_numeric = any(
            c.isdigit() for row in rows for c in number(row.get(column, "")).removeprefix("< ")[:2]
        )
        table.add_column(
            Text(column), justify="right" if position and is_numeric else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(number(row.get(column, ""))) for column in columns))
    return table


def print_remarks(out: Console, notes: Sequence[str], warnings: Sequence[str]) -> None:
    for note in notes:
        out.print(Text(f"Note: {note}"), soft_wrap=True)
    for warning in warnings:
        out.print(Text(f"Warning: {warning}", "yellow"), soft_wrap=True)


def arrival_warnings(result: Result) -> list[str]:
    """They come before all else, since no score of such a run is the method's."""
    return [text for code, text in result.remarks("warning") if code == "not_arrived"]


def other_warnings(result: Result) -> list[str]:
    return [text for text in result.record["warnings"] if text not in arrival_warnings(result)]


def score_rows(metrics: Mapping[str, float], reference: str | None) -> list[dict[str, Any]]:
    """Each score, beside the reference's own value or its floor where there is one."""
    names = [
        n
        for n in metrics
        if not n.startswith(("reference_", "valid_sampler", *_DIAGNOSTICS, *_COST, *_COST_OF_PRIOR))
        and not n.endswith(("_mcse", *(f"{distance}_bound" for distance in DISTANCES)))
    ]
    names.sort(key=lambda name: _HEADLINE.index(name) if name in _HEADLINE else len(_HEADLINE))
    beside = {"reference_": reference or "reference", "reference_floor_": "its noise floor"}
    return [
        {"metric": name.replace("_", " "), "value": shown(metrics, name)}
        | (
            {"±": _error(metrics[f"{name}_mcse"], metrics[name])}
            if f"{name}_mcse" in metrics and name not in bounds(metrics)
            else {}
        )
        | {
            column: metrics[prefix + name]
            for prefix, column in beside.items()
            if prefix + name in metrics
        }
        for name in names
    ]


def _error(error: float, value: float) -> str:
    """With the decimals of the value beside it."""
    return f"{error:.4f}" if _suits_four_decimals(value) else number(error)


def print_result(result: Result) -> None:
    """One screen, with the scores last. The run's folder and report have all the rest."""
    out, metrics, record = console(), result.metrics, result.record
    flaw = flaw_of(metrics)
    print_remarks(out, [], arrival_warnings(result))
    # What was decided about a user's own data and network was said before the run.
    remarks = [each for each in record["remarks"] if each["level"] == "note"]
    notes = [
        each["text"] for each in sorted(remarks, key=lambda r: r["source"] in ("data", "model"))
    ]
    if len(notes) > _MOST_NOTES + 1:
        notes[_MOST_NOTES:] = [
            f"{len(notes) - _MOST_NOTES} more notes are in the report and run.json."
        ]
    print_remarks(out, notes, other_warnings(result))
    for title, rows in _details(result).items():
        if rows:
            cut = f", {_MOST_ROWS} of {len(rows)}" if len(rows) > _MOST_ROWS else ""
            out.print(make_table(labelled(title + cut, flaw), rows[:_MOST_ROWS], is_tight=True))
    for title, names in (("Diagnostics", _CHECKS), ("Cost", _COST_SHOWN + _COST_OF_PRIOR)):
        if known := [f"{n.replace('_', ' ')} {number(metrics[n])}" for n in names if n in metrics]:
            out.print(f"{title}: {', '.join(known)}")
    settings, reference = record["identity"], record["reference"]
    title = f"{settings['method.kind']} on {data_title(record)}, {settings['model.kind']}"
    title += f" with {record['parameters']:,} parameters"
    title += f", against {reference}" if reference else ""
    chosen = {name.replace("_", " ") for name in (*_HEADLINE, *_ALSO_SHOWN)}
    rows = score_rows(metrics, reference)
    rows = [row for row in rows if row["metric"] in chosen] or rows
    out.print(make_table(labelled(title, flaw), rows, is_tight=True))
    out.print(f"Run folder: {result.folder}", soft_wrap=True)


def _details(result: Result) -> dict[str, list[dict[str, Any]]]:
    def headline(values: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
        names = [n for n in (*_HEADLINE, "ece", "coverage") if values.get(prefix + n, "") != ""]
        metrics = result.metrics | {prefix + name: float(values[prefix + name]) for name in names}
        return {name.replace("_", " "): shown(metrics, prefix + name) for name in names}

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
            {"last": int(row["chain_length"])} | headline(row)
            for row in result.table("chain_length")
        ],
        "By target or set of rows": [
            {"name": name} | scores
            for name in parts
            if (scores := headline(result.metrics, f"{name}_"))
        ],
    }
