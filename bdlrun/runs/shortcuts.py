"""Finding a command's finished run without loading torch or the data.

A run's folder keeps a mark for each command that led to it, with the size and times of every file
that its identity was taken from. Commands whose identity needs code to be run leave none.
"""

import glob
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from bdlrun.errors import BdlrunError
from bdlrun.runs.files import read_json, write_json
from bdlrun.runs.identity import digest
from bdlrun.runs.result import Result
from bdlrun.settings import data_folder
from bdlrun.settings.schemas import GROUPS

# A command's composed settings, as plain values.
Command = dict[str, Any]


def known_result(command: Command) -> Result | None:
    if not _has_shortcut(command):
        return None
    if command["run_dir"]:
        marks = Path(command["run_dir"]).expanduser().glob(_mark(command))
    else:
        name = "-".join(command[group]["kind"] for group in ("dataset", "model", "method"))
        marks = Path(command["output_dir"]).expanduser().glob(f"{name}-*/{_mark(command)}")
    for mark in marks:
        with suppress(BdlrunError, OSError):
            result = Result.load(mark.parent)
            has_report = (result.folder / "report.html").exists() or not command["report"][
                "enabled"
            ]
            if has_report and read_json(mark) == _evidence(command, result):
                return result
    return None


def remember(command: Command, result: Result, started_ns: int) -> None:
    """Unless a file has changed since the command started, and so perhaps after it was read."""
    with suppress(BdlrunError, OSError):
        if _has_shortcut(command):
            evidence = _evidence(command, result)
            if all(changed < started_ns for *_, changed in evidence["files"]):
                write_json(result.folder / _mark(command), evidence)


def _has_shortcut(command: Command) -> bool:
    kinds = {command[group]["kind"] for group in GROUPS}
    return not (
        any(command[key] for key in ("restart", "continue_from", "ood", "shifts"))
        or command["report"]["along"] is not None
        or command["reference"] not in ("auto", "none", "hmc", "checked", "published")
        or kinds & {"custom", "torchvision", "transformers"}
        or isinstance(command["method"].get("proposal_variance"), str)
    )


def _mark(command: Command) -> str:
    places = [str(Path.cwd()), str(data_folder(command["data_dir"]))]
    return f".command-{digest(command | {'places': places})}"


def _evidence(command: Command, result: Result) -> dict[str, Any]:
    data = data_folder(command["data_dir"])
    paths = [*data.glob("hmc/*")]
    own = (command["dataset"].get(key) for key in ("path", "test_path"))
    for path in (Path(each).expanduser() for each in own if each):
        paths += _all_below(path, set())
    for file in (data / each["name"] for each in result.record["data_files"]):
        paths += file.parent.glob(f"{glob.escape(file.name)}*")  # it may be stored compressed
    paths += Path(__file__).parents[1].rglob("*.py")
    return {"id": result.record["id"], "files": _stamps(paths)}


def _all_below(path: Path, opened: set[Path]) -> Iterator[Path]:
    """The path and all that a reader could reach from it, through links too."""
    yield path
    if path.is_dir() and path.resolve() not in opened:
        opened.add(path.resolve())
        for each in sorted(path.iterdir()):
            yield from _all_below(each, opened)


def _stamps(paths: Iterable[Path]) -> list[list[Any]]:
    """Of the files that links lead to. Names would say where the user keeps their files."""
    stats = (path.stat() for path in sorted(set(paths)))
    return [[stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns] for stat in stats]
