"""The JSON and CSV files of a run."""

import csv
import io
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from bdlrun.core.atomic_files import write_atomically
from bdlrun.core.escaping import for_csv
from bdlrun.errors import DamagedError, UsageError
from bdlrun.runs.formats import (
    FORMAT_VERSION,
    upgraded_record,
    upgraded_settings,
    without_deleted_settings,
)

_RECORD_FIELDS = {"status": str, "id": str, "problem_id": str, "identity": dict, "attempts": list}
_FINISHED_FIELDS = {"dataset": str, "parameters": int, "notes": list, "warnings": list}


def write_json(path: Path, values: Any) -> None:
    write_atomically(path, json.dumps(values, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise damaged(path, getattr(error, "strerror", None) or str(error)) from error


def damaged(path: Path, cause: str) -> DamagedError:
    return DamagedError(
        f"Cannot read {path}: {cause}. Restore the file, or make the run again with restart=true."
    )


def read_versioned(path: Path) -> dict[str, Any]:
    values = read_json(path)
    version = values.get("format_version") if isinstance(values, dict) else None
    if not isinstance(version, int):
        raise UsageError(f"{path} was not written by bdlrun. Name the folder of a run.")
    if version > FORMAT_VERSION:
        raise UsageError(
            f"{path} has format version {version}, and this bdlrun reads up to {FORMAT_VERSION}. "
            "Upgrade bdlrun to open it."
        )
    return values


def read_record(run_folder: Path) -> dict[str, Any]:
    path = run_folder / "run.json"
    if not path.exists():
        raise UsageError(f"{run_folder} is not a run: it has no run.json. Name a run's folder.")
    record = read_versioned(path)
    needed = _RECORD_FIELDS | (_FINISHED_FIELDS if record.get("status") == "finished" else {})
    if record["format_version"] > 1 and "notes" in needed:
        needed["remarks"] = list
    for name, kind in needed.items():
        if not isinstance(record.get(name), kind):
            raise damaged(path, f"it has no proper {name!r}")
    if record["format_version"] == FORMAT_VERSION:
        return record
    settings = None
    with suppress(DamagedError):
        settings = read_settings(run_folder)
    return upgraded_record(record, settings)


def read_settings(run_folder: Path) -> dict[str, Any]:
    path = run_folder / "config.yaml"
    try:
        settings = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise damaged(path, "it is missing, or is not YAML") from error
    if not isinstance(settings, dict):
        raise damaged(path, "it holds no settings")
    return without_deleted_settings(upgraded_settings(settings))


def write_csv(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    """No text is left in a form that a spreadsheet would run."""
    rows, text = [{for_csv(k): for_csv(v) for k, v in row.items()} for row in rows], io.StringIO()
    columns = list(dict.fromkeys(column for row in rows for column in row))
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    write_atomically(path, text.getvalue())


def read_csv(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))
