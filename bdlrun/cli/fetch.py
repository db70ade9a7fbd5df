"""`bdlrun fetch`: download datasets and their published references ahead of a run."""

import argparse

from bdlrun import checks
from bdlrun.data.catalogue import DATASET_KINDS, fetch_dataset
from bdlrun.errors import UsageError
from bdlrun.settings import data_folder
from bdlrun.settings.dataset import OWN_KINDS

_FOLDER_KEY = "data_dir="
_BUILT_IN = [kind for kind in DATASET_KINDS if kind not in OWN_KINDS]


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="bdlrun fetch",
        usage="%(prog)s DATASET... [data_dir=DIR]",
        description="Download datasets and their published HMC references, for example before a "
        "sweep on machines that have no network. Files that are in place are left alone.",
        epilog="data_dir defaults to $BDLRUN_DATA, else ~/.cache/bdlrun.",
    )
    parser.add_argument("words", nargs="+", metavar="DATASET", help=", ".join(_BUILT_IN))
    words = parser.parse_args(arguments).words
    folders = [word.removeprefix(_FOLDER_KEY) for word in words if word.startswith(_FOLDER_KEY)]
    kinds = [word.removeprefix("dataset=") for word in words if not word.startswith(_FOLDER_KEY)]
    if not kinds:
        raise UsageError(f"No dataset is named. Give one or more of {', '.join(_BUILT_IN)}.")
    for kind in kinds:
        checks.one_of("dataset", kind, _BUILT_IN)

    data_dir = data_folder(folders[-1] if folders else None)
    for kind in dict.fromkeys(kinds):
        count = len(fetch_dataset(kind, data_dir))
        print(f"{kind}: {count} files in {data_dir}" if count else f"{kind}: needs no files")
    return 0
