"""A run's tables in the terminal."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from bdlrun.runs.result import Result
from bdlrun.support.wording import NOT_VALID, is_valid_sampler

_HEADLINE = ("accuracy", "rmse", "agreement", "total_variation", "w1", "w2", "nll")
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
)
_COST = ("draws", "stored_draws", "epochs", "passes", "seconds")
_PIPE_WIDTH = 10_000


def console() -> Console:
    """Names and paths are never read as markup, and a pipe gets no wrapping."""
    width = None if sys.stdout.isatty() else _PIPE_WIDTH
    return Console(markup=False, highlight=False, emoji=False, width=width)


def number(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, int):
        return f"{value:,}"
    if value == 0 or 0.001 <= abs(value) < 10:
        return f"{value:.4f}"
    return f"{value:,.1f}" if abs(value) >= 100 else f"{value:.4g}"


def make_table(title: str, rows: Sequence[Mapping[str, Any]]) -> Table:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    table = Table(
        title=Text(title, "bold"), title_justify="left", box=box.SIMPLE_HEAD, min_width=len(title)
    )
    for position, column in enumerate(columns):
        # A number has a digit near its start. Words read better from the left.
        is_numeric = any(c.isdigit() for row in rows for c in number(row.get(column, ""))[:2])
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


def score_rows(metrics: Mapping[str, float], reference: str | None) -> list[dict[str, Any]]:
    """Each score, beside the reference's own value or its floor where there is one."""
    names = [
        n
        for n in metrics
        if not n.startswith(("reference_", "valid_sampler", *_DIAGNOSTICS, *_COST))
        and not n.endswith("_mcse")
    ]
    names.sort(key=lambda name: _HEADLINE.index(name) if name in _HEADLINE else len(_HEADLINE))
    beside = {"reference_": reference or "reference", "reference_floor_": "its noise floor"}
    return [
        {"metric": name.replace("_", " "), "value": metrics[name]}
        | ({"±": metrics[f"{name}_mcse"]} if f"{name}_mcse" in metrics else {})
        | {
            column: metrics[prefix + name]
            for prefix, column in beside.items()
            if prefix + name in metrics
        }
        for name in names
    ]


def print_result(result: Result) -> None:
    out, metrics, record = console(), result.metrics, result.record
    settings, reference = record["identity"], record["reference"]
    title = f"{settings['method.kind']} on {record['dataset']}, {settings['model.kind']}"
    title += f" with {record['parameters']:,} parameters" + (
        f", against {reference}" if reference else ""
    )
    invalid = "" if is_valid_sampler(metrics) else f" ({NOT_VALID})"
    out.print(make_table(title + invalid, score_rows(metrics, reference)))

    if layers := result.table("acceptance"):
        rows = [
            {
                "layer": f"{row['layer']} {row['name']}",
                "blocks": int(row["blocks"]),
                "proposal variance": f"{float(row['proposal_variance']):.3g}",
                "acceptance rate": float(row["acceptance_rate"]),
            }
            for row in layers
        ]
        out.print(make_table("Acceptance after burn-in" + invalid, rows))
    if lengths := result.table("chain_length"):
        rows = [
            {"last": int(row["chain_length"])}
            | {name.replace("_", " "): float(row[name]) for name in _HEADLINE if row.get(name)}
            for row in lengths
        ]
        out.print(make_table("By chain length" + invalid, rows))
    about = [
        name
        for name in metrics
        if name.startswith((*_DIAGNOSTICS, "reference_rhat", "reference_ess", "reference_error"))
    ]
    about += [name for name in _COST if name in metrics]
    rows = [{"measure": name.replace("_", " "), "value": metrics[name]} for name in about]
    out.print(make_table("Diagnostics and cost", rows))
    print_remarks(out, record["notes"], record["warnings"])
    out.print(f"Run folder: {result.folder}", soft_wrap=True)
