"""Finding a command's finished run without loading torch or the data.

A run's folder keeps a mark for each command that led to it, with the size and times of every file
that its identity was taken from. Commands whose identity needs code to be run leave none.
"""

import glob
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from bdlrun.errors import BdlrunError
from bdlrun.runs.files import read_json, write_json
from bdlrun.runs.identity import digest
from bdlrun.runs.result import Result
from bdlrun.settings import Config, GivenModelSettings, data_folder, method_class


def known_result(config: Config) -> Result | None:
    if not _has_shortcut(config):
        return None
    if config.run_dir:
        marks = Path(config.run_dir).expanduser().glob(_mark(config))
    else:
        name = f"{config.dataset.kind}-{config.model.kind}-{config.method.kind}-*"
        marks = Path(config.output_dir).expanduser().glob(f"{name}/{_mark(config)}")
    for mark in marks:
        with suppress(BdlrunError, OSError):
            result = Result.load(mark.parent)
            has_report = not config.report.enabled or (result.folder / "report.html").exists()
            if has_report and read_json(mark) == _evidence(config, result):
                return result
    return None


def remember(config: Config, result: Result, started_ns: int) -> None:
    """Unless a file has changed since the command started, and so perhaps after it was read."""
    with suppress(BdlrunError, OSError):
        if _has_shortcut(config):
            evidence = _evidence(config, result)
            if all(changed < started_ns for *_, changed in evidence["files"]):
                write_json(result.folder / _mark(config), evidence)


def _has_shortcut(config: Config) -> bool:
    return not (
        config.restart
        or config.continue_from
        or config.ood
        or config.shifts
        or config.report.along is not None
        or config.reference not in ("auto", "none", "hmc", "checked", "published")
        or "custom" in (config.prior.kind, config.likelihood.kind)
        or isinstance(config.model, GivenModelSettings)
        or method_class(config.method.kind).resolve(config.method) != (config.method, {})
    )


def _mark(config: Config) -> str:
    versions = [method_class(kind).version for kind in (config.method.kind, "hmc")]
    places = [str(Path.cwd()), str(data_folder(config.data_dir))]
    return f".command-{digest(asdict(config) | {'versions': versions, 'places': places})}"


def _evidence(config: Config, result: Result) -> dict[str, Any]:
    data, paths = data_folder(config.data_dir), [*data_folder(config.data_dir).glob("hmc/*")]
    own = (getattr(config.dataset, key, None) for key in ("path", "test_path"))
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
