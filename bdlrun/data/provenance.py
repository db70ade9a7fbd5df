"""Which bytes were read, and whether they are the ones that upstream publishes."""

import hashlib
import io
from collections.abc import Iterable
from functools import cache
from importlib import resources
from pathlib import Path

from bdlrun.data.dataset import SourceFile


@cache
def _checksums() -> dict[str, str]:
    lines = resources.files("bdlrun.data").joinpath("checksums.txt").read_text().splitlines()
    return dict(line.split() for line in lines if not line.startswith("#"))


def upstream_checksum(name: str) -> str | None:
    """`algorithm:digest` of a file named relative to the data folder, if one is known."""
    return _checksums().get(name)


def digest(content: Path | bytes, algorithm: str) -> str:
    """Hashes a file or its bytes by one of hashlib's algorithms, or by `git` as git does."""
    size = len(content) if isinstance(content, bytes) else content.stat().st_size
    name, header = ("sha1", b"blob %d\0" % size) if algorithm == "git" else (algorithm, b"")
    with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as stream:
        hasher = hashlib.file_digest(
            stream, lambda: hashlib.new(name, header, usedforsecurity=False)
        )
    return hasher.hexdigest()


def identify(name: str, content: Path | bytes) -> SourceFile:
    """The file's hash, and whether it is the upstream file, if a checksum of that is known."""
    sha256 = digest(content, "sha256")
    if (checksum := upstream_checksum(name)) is None:
        return SourceFile(name, sha256, None)
    algorithm, expected = checksum.split(":")
    found = sha256 if algorithm == "sha256" else digest(content, algorithm)
    return SourceFile(name, sha256, found == expected)


def provenance_notes(files: Iterable[SourceFile]) -> tuple[str, ...]:
    """A note that names the files which differ from upstream's, if there are any."""
    altered = ", ".join(file.name for file in files if file.upstream is False)
    if not altered:
        return ()
    return (f"Not the upstream file, going by its checksum, so results may differ: {altered}.",)
