"""Reading and writing the JSON, YAML and CSV files of a run."""

import csv
import io
import json
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from bdlrun.core.atomic_files import write_atomically
from bdlrun.core.escaping import for_csv
from bdlrun.errors import DamagedError, UsageError
from bdlrun.runs.formats import (
    FORMAT_VERSION,
    deleted_settings,
    upgraded_record,
    upgraded_settings,
    without_deleted_settings,
)

# Every record has these fields, with these types.
_RECORD_FIELDS = {"status": str, "id": str, "problem_id": str, "identity": dict, "attempts": list}
# The record of a finished run has these too.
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
    """Reads a JSON file that must have been written by this release, or by an earlier one."""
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
    """Returns the content of a run's `run.json`, in today's format."""
    path = run_folder / "run.json"
    if not path.exists():
        raise UsageError(f"{run_folder} is not a run: it has no run.json. Name a run's folder.")
    record = read_versioned(path)
    is_finished = record.get("status") == "finished"
    _require_fields(record, _RECORD_FIELDS | (_FINISHED_FIELDS if is_finished else {}), path)
    if record["format_version"] < FORMAT_VERSION:
        record = upgraded_record(record, partial(read_settings, run_folder))
    _require_fields(record, {"remarks": list} if is_finished else {}, path)
    return record


def _require_fields(record: dict[str, Any], types: Mapping[str, type], path: Path) -> None:
    for name, expected in types.items():
        if not isinstance(record.get(name), expected):
            raise damaged(path, f"it has no proper {name!r}")


def read_settings(run_folder: Path) -> dict[str, Any]:
    """Returns the settings that describe the stored run today."""
    return without_deleted_settings(upgraded_settings(_settings_as_written(run_folder)))


def read_deleted_settings(run_folder: Path) -> dict[str, Any]:
    """Returns the values that the run had for keys that no longer exist, by dotted key."""
    return deleted_settings(_settings_as_written(run_folder))


def _settings_as_written(run_folder: Path) -> dict[str, Any]:
    path = run_folder / "config.yaml"
    try:
        settings = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise damaged(path, "it is missing, or is not YAML") from error
    if not isinstance(settings, dict):
        raise damaged(path, "it holds no settings")
    return settings


def write_csv(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    """Writes a column for every key. Text that a spreadsheet would run as a formula is escaped."""
    rows = [{for_csv(column): for_csv(cell) for column, cell in row.items()} for row in rows]
    text = io.StringIO()
    columns = list(dict.fromkeys(column for row in rows for column in row))
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    write_atomically(path, text.getvalue())


def read_csv(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))
