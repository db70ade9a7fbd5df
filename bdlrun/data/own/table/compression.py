"""The bytes of a table's file, whether it is plain, compressed or alone in an archive."""

import bz2
import gzip
import lzma
import re
import tarfile
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any

from bdlrun.core.wording import listed
from bdlrun.data.reading import decoding, expect
from bdlrun.errors import UsageError

REMEDY = "Save it as CSV in UTF-8, or as .xlsx."
_CODECS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
_TAR_SIGNATURE = re.compile(rb".{257}ustar(\x00|  \x00)", re.DOTALL)
# Excel's and OpenDocument's workbooks are zip archives with one of these.
_IN_A_WORKBOOK = {"[Content_Types].xml", "mimetype"}
# As in .csv.gz.tar.gz. An archive can be made to hold itself, so there has to be an end.
_MOST_LAYERS = 3


@contextmanager
def unpacked(path: Path, remedy: str = REMEDY) -> Iterator[IO[bytes]]:
    """Nothing is written to disk. The block is within `decoding`."""
    with decoding(path, remedy), ExitStack() as opened:
        stream: IO[bytes] = opened.enter_context(path.open("rb"))
        for _ in range(_MOST_LAYERS):
            if (inner := _inside(stream, path, opened)) is None:
                break
            stream = opened.enter_context(inner)
        stream.seek(0)
        yield stream


def _inside(stream: IO[bytes], path: Path, opened: ExitStack) -> IO[bytes] | None:
    start = stream.read(tarfile.BLOCKSIZE)
    stream.seek(0)
    for signature, decompressed in _CODECS.items():
        if re.match(signature, start):
            return decompressed(stream)
    if _TAR_SIGNATURE.match(start):
        tar = opened.enter_context(tarfile.TarFile(fileobj=stream))
        return tar.extractfile(_only_file((each.name for each in tar if each.isfile()), path))
    if start.startswith(b"PK\x03\x04"):
        archive = opened.enter_context(zipfile.ZipFile(stream))
        names = [each.filename for each in archive.infolist() if not each.is_dir()]
        if _IN_A_WORKBOOK.isdisjoint(names):
            return archive.open(_only_file(names, path))
    return None


def _only_file(names: Iterable[str], path: Path) -> str:
    # macOS adds hidden files to the archives that it makes.
    visible = [name for name in names if not PurePosixPath(name).name.startswith(".")]
    expect(visible, "it is an archive without files")
    if len(visible) > 1:
        raise UsageError(
            f"{path} holds several files: {listed(visible, 10)}. Unpack it, and name the table."
        )
    return visible[0]
