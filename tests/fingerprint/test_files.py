import os
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest
from blake3 import blake3

from stepwell.fingerprint import files
from stepwell.fingerprint.files import FileDigests, digest_bytes, digest_file


@pytest.fixture
def reads(monkeypatch):
    """The files that were really read, on a clock by which every file has long been at rest."""
    paths, read = [], files._read
    monkeypatch.setattr(files, "_read", lambda path: paths.append(path) or read(path))
    monkeypatch.setattr(files, "time", SimpleNamespace(time_ns=lambda: time.time_ns() + 10**10))
    return paths


@pytest.fixture
def data(tmp_path):
    path = tmp_path / os.fsdecode("my 数据.csv".encode())
    path.write_bytes(b"one")
    return path


@pytest.fixture
def index(tmp_path):
    return tmp_path / "new folder" / "index.db"


def in_a_run(index, path):
    with closing(FileDigests(index)) as digests:
        return digests.digest(path)


def edit_in_secret(path, content):
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("size", [0, 1, 1 << 18, (1 << 20) + 1])
def test_digests_are_blake3(data, size):
    content = os.urandom(size)
    data.write_bytes(content)
    expected = blake3(content).hexdigest()
    assert digest_file(data) == digest_bytes(content) == expected
    assert digest_bytes(memoryview(content)) == expected


def test_any_view_is_digested_by_its_bytes():
    assert digest_bytes(memoryview(b"abcd").cast("i")) == digest_bytes(b"abcd")
    assert digest_bytes(memoryview(b"abcd")[::2]) == digest_bytes(b"ac")


def test_unchanged_data_is_read_once_by_any_name(index, data, reads):
    link = data.with_name("link")
    link.symlink_to(data)
    assert {in_a_run(index, path) for path in (link, data, link)} == {digest_bytes(b"one")}
    assert len(reads) == 1


def test_an_undecodable_name_is_remembered(index, tmp_path, reads):
    path = tmp_path / os.fsdecode(b"\xff.csv")
    try:
        path.write_bytes(b"one")
    except OSError:
        pytest.skip("this file system allows only UTF-8 names")
    assert in_a_run(index, path) == in_a_run(index, path) == digest_bytes(b"one")
    assert len(reads) == 1


def test_an_edit_with_the_same_size_and_mtime_is_caught(index, data, reads):
    in_a_run(index, data)
    edit_in_secret(data, b"two")
    assert in_a_run(index, data) == digest_bytes(b"two")


def test_an_edit_within_one_tick_is_caught(data, monkeypatch):
    now = data.stat().st_ctime_ns
    monkeypatch.setattr(files, "time", SimpleNamespace(time_ns=lambda: now))
    monkeypatch.setattr(files, "signature", lambda status: (status.st_size, now))
    digests = FileDigests(None)
    digests.remember(data, digests.digest(data))
    data.write_bytes(b"two")
    assert digests.digest(data) == digest_bytes(b"two")


def test_the_tick_is_waited_out_for_a_big_new_file(data, reads, monkeypatch):
    data.write_bytes(bytes(2 << 20))
    waits, now = [], data.stat().st_ctime_ns
    monkeypatch.setattr(files, "time", SimpleNamespace(time_ns=lambda: now, sleep=waits.append))
    digests = FileDigests(None)
    assert digests.digest(data) == digests.digest(data)
    assert (len(waits), len(reads)) == (1, 1)


def test_a_file_that_changes_under_the_hash_is_not_remembered(index, data, reads, monkeypatch):
    read = os.read

    def read_then_edit(descriptor, size):
        block = read(descriptor, size)
        if block == b"one":
            edit_in_secret(data, b"two")
        return block

    monkeypatch.setattr(os, "read", read_then_edit)
    assert in_a_run(index, data) == digest_bytes(b"one")
    assert in_a_run(index, data) == digest_bytes(b"two")


def test_a_file_just_written_needs_no_reading(index, data, reads):
    with closing(FileDigests(index)) as digests:
        digests.remember(data, digest_bytes(b"one"))
        digests.remember(data.with_name("gone"), digest_bytes(b"one"))
    assert in_a_run(index, data) == digest_bytes(b"one")
    assert reads == []


@pytest.mark.skipif(not os.path.exists("/proc/uptime"), reason="needs /proc")
def test_a_pseudo_file_is_read_every_time(reads):
    digests = FileDigests(None)
    digests.digest("/proc/uptime")
    digests.digest("/proc/uptime")
    assert len(reads) == 2


@pytest.mark.parametrize("digest", [digest_file, FileDigests(None).digest])
def test_only_regular_files_have_digests(tmp_path, digest):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path / "pipe", tmp_path / "absent", tmp_path, "/dev/zero"):
        with pytest.raises(OSError, match=r"regular file|No such file|directory"):
            digest(path)


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"junk" * 2000,
        lambda content: content[:4200],
        lambda content: content.replace(b"entry", b"other"),
        lambda content: content.replace(blake3(b"one").digest(), blake3(b"two").digest()),
    ],
)
def test_a_damaged_index_is_rebuilt(index, data, reads, damage):
    in_a_run(index, data)
    index.write_bytes(damage(index.read_bytes()))
    assert in_a_run(index, data) == in_a_run(index, data) == digest_bytes(b"one")
    assert len(reads) == 2


def test_an_index_deleted_during_a_run_comes_back(index, data, reads):
    with closing(FileDigests(index)) as digests:
        digests.digest(data)
        index.unlink()
    assert in_a_run(index, data) == digest_bytes(b"one")
    assert len(reads) == 1


def test_a_locked_index_is_done_without_and_kept(index, data, reads, monkeypatch):
    monkeypatch.setattr(files, "_LOCK_TIMEOUT", 0.01)
    in_a_run(index, data)
    with closing(sqlite3.connect(index)) as other:
        other.execute("BEGIN EXCLUSIVE")
        assert in_a_run(index, data) == digest_bytes(b"one")
    in_a_run(index, data)
    assert len(reads) == 2


def test_an_index_that_cannot_be_made_is_done_without(data, reads):
    assert in_a_run(data / "index.db", data) == in_a_run(data.parent, data) == digest_bytes(b"one")


def test_threads_share_one_memory(index, tmp_path, reads):
    paths = [tmp_path / str(number) for number in range(100)]
    for path in paths:
        path.write_text(path.name)
    for _ in range(2):
        with closing(FileDigests(index)) as digests, ThreadPoolExecutor(4) as pool:
            found = list(pool.map(digests.digest, paths))
        assert found == [digest_bytes(path.name.encode()) for path in paths]
    assert len(reads) == len(paths)
