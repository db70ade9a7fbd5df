"""Finding the runs below some folders."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from bdlrun.errors import UsageError
from bdlrun.runs.jobs import sweep_jobs
from bdlrun.runs.result import Result

_PARTS_OF_A_RUN = {"checkpoint", "posterior", "metrics.json", "predictions.npz", "run.log"}
_NEEDED_IDENTITY = ("dataset.kind", "model.kind", "method.kind", "seed", "data")


@dataclass
class Findings:
    results: list[Result] = field(default_factory=list)
    # A sentence for each run or job that has no result to show.
    left_out: list[str] = field(default_factory=list)


def find_runs(folders: Iterable[Path]) -> Findings:
    """A sweep's own folder stands for the runs of its jobs."""
    found, seen = Findings(), set[Path]()
    for folder in folders:
        if not folder.is_dir():
            raise UsageError(f"{folder} is not a folder. Name runs, or folders that hold runs.")
        jobs = sweep_jobs(folder) if (folder / "multirun.yaml").exists() else []
        found.left_out += [f"{job.path.parent}: {job.error}" for job in jobs if job.run is None]
        for root in (folder, *(job.run for job in jobs if job.run)):
            for run_folder in _run_folders(root, seen, found.left_out):
                try:
                    found.results.append(_load(run_folder))
                except UsageError as error:
                    found.left_out.append(str(error))
    return found


def _run_folders(root: Path, seen: set[Path], faults: list[str]) -> Iterator[Path]:
    def note(error: OSError) -> None:
        faults.append(f"Cannot look into {error.filename}: {error.strerror}.")

    for name, folders, files in os.walk(root, onerror=note, followlinks=True):
        if (real := Path(name).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        if "run.json" in files or len(_PARTS_OF_A_RUN.intersection(files + folders)) > 1:
            folders[:] = set(folders) - _PARTS_OF_A_RUN
            yield Path(name)
        folders.sort()


def _load(folder: Path) -> Result:
    result = Result.load(folder)
    if missing := [key for key in _NEEDED_IDENTITY if key not in result.record["identity"]]:
        raise UsageError(f"{folder / 'run.json'} has lost its {missing[0]}. Restore the file.")
    return result
