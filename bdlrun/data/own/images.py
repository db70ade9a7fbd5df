"""A user's own pictures: a folder with a subfolder for each class."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from bdlrun.data.dataset import Dataset, RawDataset, Scaling, Split
from bdlrun.data.pictures import SUFFIXES, Framing, pixels_of, read_picture
from bdlrun.data.provenance import identify
from bdlrun.data.reading import files_below
from bdlrun.data.splitting import Purpose, generator, hold_out, rows_in_share
from bdlrun.errors import UsageError
from bdlrun.settings import ImagesSettings
from bdlrun.support.wording import counted, listed

_SIDE = 64
# Each holds one full-size picture.
_READERS = 4
_NAMES_OF_PARTS = {"train", "training", "test", "testing", "val", "valid", "validation"}


def read(settings: ImagesSettings, data_dir: Path) -> RawDataset:
    size = settings.size or settings.resize or _SIDE
    interpolation = settings.interpolation.replace("auto", "bilinear")
    framing = Framing(size, settings.resize or size, interpolation)
    folders = [Path(each).expanduser() for each in (settings.path, settings.test_path) if each]
    listings = [files_by_class(folder) for folder in folders]
    names = tuple(listings[0])
    _check_classes(folders, names, listings[-1])
    files = [_labelled(listing, names) for listing in listings]
    if len(files) == 1:
        count = rows_in_share("dataset.test_share", settings.test_share, len(files[0]))
        random = generator(settings.seed, Purpose.TEST)
        files = list(hold_out(files[0], count, "classification", random))
    changes: Counter[str] = Counter()
    train, test = (Split(_pixels(each.inputs, framing, changes), each.targets) for each in files)
    listing = "\n".join(f"{p.parent.name}/{p.name}" for each in files for p in each.inputs)
    dataset = Dataset(
        name="images",
        task="classification",
        train=train,
        test=test,
        class_names=names,
        framing=framing,
        input_scaling=Scaling(std=np.array(255.0)),
        files=(identify(str(folders[0].absolute()), listing.encode(errors="surrogateescape")),),
        notes=(
            f"{len(train):,} pictures for training and {len(test):,} for testing, of the classes "
            f"{listed(map(repr, names))}. Each was scaled to {framing.resize} pixels on its "
            f"shorter side, and cut to {size} x {size}.",
            *(f"{counted(count, 'picture')}: {change}." for change, count in changes.items()),
        ),
    )
    return RawDataset(dataset, standardize=settings.standardize)


def files_by_class(folder: Path) -> dict[str, list[Path]]:
    if not folder.is_dir():
        raise UsageError(
            f"{folder.absolute()} is not a folder. Name one with a subfolder for each class."
        )
    visible = sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__")))
    if loose := [p.name for p in visible if p.is_file() and p.suffix.lower() in SUFFIXES]:
        raise UsageError(
            f"{folder} has pictures outside any subfolder, so they have no class: {listed(loose)}. "
            "Move each into the subfolder of its class, or out of the folder."
        )
    classes = {path.name: files_below(path, SUFFIXES) for path in visible if path.is_dir()}
    if not classes or not all(classes.values()):
        empty = next((folder / name for name, files in classes.items() if not files), folder)
        raise UsageError(
            f"{empty} has no pictures that end in {', '.join(SUFFIXES)}. Give each class a "
            "subfolder with its pictures, and remove other subfolders."
        )
    if {name.lower() for name in classes} <= _NAMES_OF_PARTS:
        raise UsageError(
            f"The subfolders of {folder} are parts of a dataset, not classes: {listed(classes)}. "
            "Name one of them as dataset.path, and another as dataset.test_path."
        )
    return classes


def _check_classes(
    folders: list[Path], names: tuple[str, ...], test: dict[str, list[Path]]
) -> None:
    if len(names) < 2:
        raise UsageError(f"{folders[0]} has only the class {names[0]!r}. Give two or more.")
    if unseen := [repr(name) for name in test if name not in names]:
        raise UsageError(
            f"{folders[-1]} has classes that {folders[0]} lacks: {listed(unseen)}. Give the "
            "subfolders the same names in both."
        )
    if len(folders) > 1 and folders[0].samefile(folders[1]):
        raise UsageError(
            "dataset.test_path is the folder of the training pictures. Leave it out to hold some "
            "of them out, or name another."
        )


def _labelled(listing: dict[str, list[Path]], names: tuple[str, ...]) -> Split:
    """With the paths as inputs, so that splitting copies no pixels."""
    paths = [path for files in listing.values() for path in files]
    labels = [names.index(name) for name, files in listing.items() for _ in files]
    return Split(np.array(paths, object), np.array(labels, np.int64))


def _pixels(paths: np.ndarray, framing: Framing, changes: Counter[str]) -> np.ndarray:
    pixels = np.empty((len(paths), 3, framing.size, framing.size), np.uint8)

    def load(row: int) -> list[str]:
        image, own_changes = read_picture(paths[row], "RGB")
        pixels[row] = pixels_of(framing.apply(image))
        return own_changes

    with ThreadPoolExecutor(_READERS) as readers:
        changes.update(each for found in readers.map(load, range(len(paths))) for each in found)
    return pixels
