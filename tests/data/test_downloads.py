import hashlib
import io
import socket
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from bdlrun.cli import fetch
from bdlrun.data import MissingDataError, downloads, load_dataset, provenance
from bdlrun.data.builtin import cifar
from bdlrun.data.downloads import RemoteFile
from bdlrun.errors import UsageError
from bdlrun.settings import DatasetSettings

CONTENT = bytes(range(256)) * 1000


@pytest.fixture
def publish(server, monkeypatch):
    def with_checksum(name, content):
        server.files["/" + name.split("/")[-1]] = content
        checksum = f"sha256:{hashlib.sha256(content).hexdigest()}"
        monkeypatch.setitem(provenance._checksums(), name, checksum)

    return with_checksum


@pytest.fixture
def remote(server, publish):
    publish("toy/file.bin", CONTENT)
    return RemoteFile("toy/file.bin", (f"{server.url}/file.bin",))


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock")
    return sorted(path.name for path in paths)


def test_a_file_is_downloaded_once_and_quietly(server, remote, tmp_path, capsys):
    assert remote.path(tmp_path).read_bytes() == remote.path(tmp_path).read_bytes() == CONTENT
    assert server.requests.total() == 1
    assert capsys.readouterr() == ("", "")


def test_a_terminal_gets_a_progress_bar(remote, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert remote.path(tmp_path).read_bytes() == CONTENT
    assert "file.bin: " in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("busy", "503"), ("truncate", "broke off"), ("stall", "stalled"), ("wrong", "wrong checksum")],
)
def test_a_fault_is_retried_and_leaves_nothing(server, remote, tmp_path, monkeypatch, fault, cause):
    if fault == "stall":
        monkeypatch.setattr(downloads, "STALL_SECONDS", 0.25)
    server.faults[:] = [fault] * (downloads.ATTEMPTS + 1)
    with pytest.raises(MissingDataError, match=cause):
        remote.path(tmp_path)
    assert files_in(tmp_path) == []
    assert remote.path(tmp_path).read_bytes() == CONTENT
    assert files_in(tmp_path) == ["file.bin"]


def test_dead_mirrors_are_passed_over_without_retries(server, remote, tmp_path, monkeypatch):
    monkeypatch.delattr("pooch.core.time")
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        dead = (f"http://127.0.0.1:{not_listening.getsockname()[1]}/a", f"{server.url}/moved")
        with pytest.raises(MissingDataError, match="no connection; HTTP status 404"):
            RemoteFile(remote.name, dead).path(tmp_path)
        assert RemoteFile(remote.name, dead + remote.mirrors).path(tmp_path).read_bytes() == CONTENT
    assert server.requests["/moved"] == 2


@pytest.mark.parametrize("fault", ["truncate", "page"])
def test_a_file_with_no_checksum_is_still_checked(server, tmp_path, fault):
    server.files["/rows.csv"] = b"0.5 0.5\n" * 100
    server.faults.append(fault)
    path = RemoteFile("rows.csv", (f"{server.url}/rows.csv",)).path(tmp_path)
    assert path.read_bytes() == server.files["/rows.csv"]


def test_a_file_is_checked_by_the_hash_that_git_gives_it(server, tmp_path, monkeypatch):
    # From `echo hello | git hash-object --stdin`.
    monkeypatch.setitem(
        provenance._checksums(), "a", "git:ce013625030ba8dba906f756967f9e9ca394464a"
    )
    server.files["/a"], remote = b"hello\n", RemoteFile("a", (f"{server.url}/a",))
    server.faults.append("wrong")
    assert provenance.identify("a", remote.path(tmp_path)).upstream
    assert (server.requests["/a"], provenance.identify("a", b"hullo\n").upstream) == (2, False)


def test_jobs_that_want_one_file_share_one_download(server, remote, tmp_path):
    server.faults.append("slow")
    with ThreadPoolExecutor(4) as pool:
        contents = list(pool.map(lambda _: remote.path(tmp_path).read_bytes(), range(4)))
    assert contents == [CONTENT] * 4
    assert server.requests.total() == 1


def test_offline_names_the_file_its_address_and_the_folder(server, remote, tmp_path, monkeypatch):
    monkeypatch.setenv("BDLRUN_OFFLINE", "1")
    with pytest.raises(MissingDataError) as raised:
        remote.path(tmp_path)
    assert f"file.bin is not in {tmp_path / 'toy'}" in str(raised.value)
    assert remote.mirrors[0] in str(raised.value)
    assert (server.requests.total(), list(tmp_path.iterdir())) == (0, [])


def test_a_file_in_place_needs_no_writing(remote, tmp_path):
    (tmp_path / "toy").mkdir()
    (tmp_path / remote.name).write_bytes(b"mine")
    assert remote.path(tmp_path).read_bytes() == b"mine"
    assert [path.name for path in tmp_path.rglob("*")] == ["toy", "file.bin"]


def test_a_folder_that_cannot_be_written(remote, tmp_path):
    (tmp_path / "toy").touch()
    with pytest.raises(MissingDataError, match="cannot be written"):
        remote.path(tmp_path)


def test_mnist_is_downloaded_on_first_use(server, real_data, tmp_path):
    folder = real_data("MNIST/raw/train-images-idx3-ubyte.gz")
    server.files |= {f"/{path.name}": path.read_bytes() for path in folder.glob("MNIST/raw/*.gz")}
    downloaded = load_dataset(DatasetSettings(kind="mnist"), tmp_path)
    assert server.requests.total() == 4
    assert [file.upstream for file in downloaded.files] == [True] * 4


def cifar_archive(batches, extra_names=()):
    record = bytes([7]) + bytes(3072)
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w:gz") as archive:
        for name in [*extra_names, *(f"cifar-10-batches-bin/{batch}.bin" for batch in batches)]:
            member = tarfile.TarInfo(name)
            member.size = len(record)
            archive.addfile(member, io.BytesIO(record))
    return stream.getvalue()


def test_only_the_batches_are_unpacked(publish, tmp_path):
    strays = ["../escaped", str(tmp_path / "absolute"), "cifar-10-batches-bin/readme.html"]
    publish(cifar.ARCHIVE.name, cifar_archive(cifar._BATCHES, strays))
    dataset = load_dataset(DatasetSettings(kind="cifar10"), tmp_path / "data")
    np.testing.assert_array_equal(dataset.train.targets, [7] * 5)
    assert files_in(tmp_path) == [cifar.ARCHIVE.name, *(f"{name}.bin" for name in cifar._BATCHES)]


@pytest.mark.parametrize(
    "content", [cifar_archive(cifar._BATCHES[:5]), b"not an archive"], ids=["incomplete", "junk"]
)
def test_a_bad_archive_in_place(tmp_path, content):
    (tmp_path / cifar.ARCHIVE.name).write_bytes(content)
    with pytest.raises(UsageError, match=r"tar\.gz is damaged"):
        cifar.fetch(tmp_path)


def test_fetch_gets_a_dataset_with_its_reference(server, publish, tmp_path, capsys):
    publish("imdb/imdb.npz", b"reviews")
    publish("imdb/imdb_word_index.json", b"words")
    publish("hmc/imdb_probs.csv", b"probabilities")
    server.files["/probs.csv"] = b"probabilities"
    assert fetch.main(["imdb", "digits", f"data_dir={tmp_path}"]) == 0
    assert files_in(tmp_path) == ["imdb.npz", "imdb_probs.csv", "imdb_word_index.json"]
    assert capsys.readouterr().out == f"imdb: 3 files in {tmp_path}\ndigits: needs no files\n"


def test_fetch_finds_every_uci_file_in_place(real_data, capsys):
    fetch.main(["uci", f"data_dir={real_data('uci')}"])
    assert "uci: 523 files" in capsys.readouterr().out


@pytest.mark.parametrize(("words", "message"), [(["mnist", "mnst"], "=mnst"), ([], "No dataset")])
def test_fetch_checks_all_names_first(tmp_path, words, message):
    with pytest.raises(UsageError, match=message):
        fetch.main([*words, f"data_dir={tmp_path}"])
