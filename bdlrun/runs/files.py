"""Writing a file so that it is either whole or untouched, and reading versioned JSON."""

import csv
import errno
import io
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from bdlrun.errors import StorageError, UsageError

# Raise this, and add a migration and a test fixture, with any change to what a run stores.
FORMAT_VERSION = 1

_RECORD_FIELDS = {"status": str, "id": str, "problem_id": str, "identity": dict, "attempts": list}
_FINISHED_FIELDS = {"dataset": str, "parameters": int, "notes": list, "warnings": list}


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only if the block succeeds."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise cannot_write(path, error) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def write_atomically(path: Path, content: bytes | str) -> None:
    with atomic_file(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def cannot_write(path: Path, error: OSError) -> StorageError:
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    remedy = "Free some space" if is_full else "Make the folder writable, or choose another,"
    return StorageError(
        f"Cannot write {path}: {error.strerror}. What was saved before is intact. "
        f"{remedy} and give the same command again."
    )


def write_json(path: Path, values: Any) -> None:
    write_atomically(path, json.dumps(values, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise damaged(path, getattr(error, "strerror", None) or str(error)) from error


def damaged(path: Path, cause: str) -> UsageError:
    return UsageError(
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
    record = read_versioned(path)
    needed = _RECORD_FIELDS | (_FINISHED_FIELDS if record.get("status") == "finished" else {})
    for name, kind in needed.items():
        if not isinstance(record.get(name), kind):
            raise damaged(path, f"it has no proper {name!r}")
    return record


def write_csv(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    rows, text = list(rows), io.StringIO()
    columns = list(dict.fromkeys(column for row in rows for column in row))
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    write_atomically(path, text.getvalue())


def read_csv(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))
