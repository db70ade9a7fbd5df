"""A user's own pictures: a folder with a subfolder for each class."""

import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from bdlrun.core.wording import counted, listed
from bdlrun.data.dataset import Dataset, RawDataset, Split
from bdlrun.data.deep_pictures import (
    is_deep,
    read_deep_picture,
    require_all_sixteen_bits,
    white_level,
)
from bdlrun.data.pictures import SUFFIXES, pixels_of, read_picture
from bdlrun.data.provenance import identify
from bdlrun.data.reading import files_below
from bdlrun.errors import UsageError
from bdlrun.preprocessing.framing import Framing
from bdlrun.preprocessing.preprocessor import Preprocessor
from bdlrun.preprocessing.scaling import Scaling
from bdlrun.settings import ImagesSettings

# Pictures are cut to squares of this side, unless the user or the model asks for another.
_SIDE = 64
# This many threads read pictures. Each holds one at full size, so more would cost memory.
_READERS = 4
_DEPTH_NOTE = "The pictures have more than 8 bits, and keep their values. White is {:.0f}."
_NAMES_OF_PARTS = {"train", "training", "test", "testing", "val", "valid", "validation"}


def read(settings: ImagesSettings, data_dir: Path, eight_bits: bool = False) -> RawDataset:
    size = settings.size or settings.resize or _SIDE
    interpolation = settings.interpolation.replace("auto", "bilinear")
    framing = Framing(size, settings.resize or size, interpolation)
    folders = [Path(path).expanduser() for path in (settings.path, settings.test_path) if path]
    listings = [files_by_class(folder) for folder in folders]
    names = tuple(listings[0])
    _check_classes(folders, names, listings[-1])
    files = [_labelled(listing, names) for listing in listings]
    changes: Counter[str] = Counter()
    paths = [path for part in files for path in part.inputs[:]]
    are_deep = not eight_bits and _are_deep(paths)
    splits = [
        replace(part, inputs=_pixels(part.inputs[:], framing, are_deep, changes)) for part in files
    ]
    # The folder has no checksum, so this stands for its content. It is the same for every split.
    listing = "\n".join(
        sorted(
            f"{part if settings.test_path else ''} {path.parent.name}/{path.name} {zlib.crc32(row)}"
            for part, (named, split) in enumerate(zip(files, splits, strict=True))
            for path, row in zip(named.inputs[:], split.inputs[:], strict=True)
        )
    )
    train, test = splits if len(splits) == 2 else (splits[0], splits[0].take(slice(0)))
    dataset = Dataset(
        name="images",
        task="classification",
        train=train,
        test=test,
        preprocessor=Preprocessor(class_names=names, framing=framing),
        files=(identify(str(folders[0].absolute()), listing.encode(errors="surrogateescape")),),
    )

    def describe(prepared: Dataset) -> Dataset:
        white = white_level(prepared.train.inputs.max())
        if settings.standardize in (False, "targets"):
            prepared = prepared.with_preprocessor(input_scaling=Scaling(std=np.array(white)))
        return prepared.with_notes(
            f"{len(prepared.train):,} pictures for training and {len(prepared.test):,} for "
            f"testing, of the classes {listed(map(repr, names))}. Each was scaled to "
            f"{framing.resize} pixels on its shorter side, and cut to {size} x {size}.",
            *([_DEPTH_NOTE.format(white)] if are_deep else []),
            *(f"{counted(count, 'picture')}: {change}." for change, count in changes.items()),
        )

    return RawDataset(dataset, settings.standardize, describe=describe)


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
    """Gives a split whose inputs are the pictures' paths."""
    paths = [path for files in listing.values() for path in files]
    labels = [names.index(name) for name, files in listing.items() for _ in files]
    return Split(np.array(paths, object), np.array(labels, np.int64))


def _are_deep(paths: list[Path]) -> bool:
    """Whether all have more than 8 bits. If only some have, those are reduced to 8."""
    if all(map(is_deep, paths)):
        return True
    require_all_sixteen_bits(paths, "other pictures", "Save all the pictures with one depth.")
    return False


def _pixels(
    paths: np.ndarray, framing: Framing, are_deep: bool, changes: Counter[str]
) -> np.ndarray:
    shape = len(paths), 3, framing.size, framing.size
    pixels = np.empty(shape, np.float32 if are_deep else np.uint8)

    def load(row: int) -> list[str]:
        if are_deep:
            pixels[row], picture_changes = read_deep_picture(paths[row], 3, framing.apply)
        else:
            image, picture_changes = read_picture(paths[row], "RGB")
            pixels[row] = pixels_of(framing.apply(image))
        return picture_changes

    with ThreadPoolExecutor(_READERS) as readers:
        changes.update(chain.from_iterable(readers.map(load, range(len(paths)))))
    return pixels
