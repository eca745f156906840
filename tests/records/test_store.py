import contextlib
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from crosstune.errors import StoreError
from crosstune.records.database import FORMAT_VERSION
from crosstune.records.store import DeviceSummary, Store
from crosstune.records.types import Status
from tests.records.samples import DEVICE, kernel, record

PRELUDE = """
import itertools, sys
from crosstune.errors import StoreError
from crosstune.records.store import Store
from tests.records.samples import record
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "records.sqlite"


@pytest.fixture
def filled(path):
    with Store(path) as store:
        store.add(record(tile) for tile in range(200))
    return path


@contextlib.contextmanager
def writer(script, *arguments):
    with subprocess.Popen(
        [sys.executable, "-u", "-c", PRELUDE + script, *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        bufsize=1,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def execute(path, statement):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


def test_records_come_back_equal_and_in_order(path):
    failed = replace(record(5), status=Status.CRASH, times_s=(), detail="signal 11 ✗")
    records = [record(99), failed, *map(record, range(20, 0, -1))]
    with Store(path) as store:
        store.add(records)
    with Store(path) as store:
        assert store.records(kernel(), DEVICE) == records


def test_an_open_store_has_no_shared_memory_which_nfs_could_not_keep_coherent(path):
    with Store(path) as store:
        store.add([record(1)])
        assert list(path.parent.iterdir()) == [path]
    assert execute(path, "PRAGMA journal_mode") == [("delete",)]


@contextlib.contextmanager
def earlier_release(path):
    """A run that has added a record to a write-ahead log, and adds another for each line."""
    script = """
store = Store(sys.argv[1])
store._connection.execute("PRAGMA journal_mode = WAL")
for tile in itertools.count(1000):
    print(len(store.add([record(tile)])))
    sys.stdin.readline()
"""
    with writer(script, path) as process:
        assert process.stdout.readline() == "1\n"
        yield process


def test_a_write_ahead_log_is_shared_while_it_is_in_use_and_then_taken_in_whole(filled):
    with earlier_release(filled) as process:
        with Store(filled) as store:
            assert store.count() == 201 and store.add([record(-1)])
        process.stdin.write("\n")
        assert process.stdout.readline() == "1\n"
    assert filled.with_name("records.sqlite-wal").stat().st_size
    with Store(filled) as store:
        assert store.records(kernel(), DEVICE) == list(map(record, [*range(200), 1000, -1, 1001]))
        assert list(filled.parent.iterdir()) == [filled]


def test_an_earlier_release_may_start_while_the_store_is_open(filled):
    with Store(filled) as store, earlier_release(filled):
        assert store.add([record(-1)]) and store.count() == 202


def test_runs_that_start_together_end_a_write_ahead_log(filled):
    together = threading.Barrier(4)

    def run(tile):
        together.wait(60)
        with Store(filled) as store:
            store.add([record(tile)])
            together.wait(60)

    for first in range(1000, 1020, 4):
        execute(filled, "PRAGMA journal_mode = WAL")
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(run, range(first, first + 4)))
        assert execute(filled, "PRAGMA journal_mode") == [("delete",)]
    assert execute(filled, "SELECT count(*) FROM records") == [(220,)]


def test_summaries_add_up_across_queries(path, monkeypatch):
    monkeypatch.setattr("crosstune.records.store._COUNTED_ROWS", 2)
    other, failed = replace(DEVICE, threads=1), replace(record(5), status=Status.CRASH, times_s=())
    with Store(path) as store:
        assert store.summaries() == []
        store.add([record(1), record(1, device=other), record(1, size=16), failed, record(2)])
        assert store.summaries() == [DeviceSummary(DEVICE, 2, 3, 1), DeviceSummary(other, 1, 1, 0)]


def test_queries_keep_kernels_and_devices_apart(path):
    other = replace(DEVICE, threads=1)
    records = [record(1), record(1, size=16), record(2), record(1, device=other)]
    with Store(path) as store:
        for one in records:
            store.add([one])
        assert store.records(kernel(), DEVICE) == [records[0], records[2]]
        assert store.records(kernel(), other) == [records[3]]
        assert store.records(kernel(99), DEVICE) == []
        assert list(store.device_records(DEVICE)) == records[:3]
    assert execute(path, "SELECT count(*) FROM kernels") == [(2,)]
    assert execute(path, "SELECT count(*) FROM devices") == [(2,)]


def test_a_duplicate_adds_nothing_and_a_new_timing_adds_a_row(path):
    first = record(1)
    reordered = replace(first, versions=dict(reversed(first.versions.items())))
    with Store(path) as store:
        assert store.add([first, first]) == [first]
        assert store.add([reordered, *store.records(kernel(), DEVICE)]) == []
        assert store.add([record(1, time_s=0.5)])
        assert store.count() == 2


def test_a_record_takes_little_room(path):
    with Store(path) as store:
        store.add(record(tile) for tile in range(2000))
    assert path.stat().st_size / 2000 < 150


def test_two_processes_create_and_fill_one_store_together(tmp_path):
    script = """
for line in sys.stdin:
    with Store(line.strip()) as store:
        for tile in range(10):
            store.add([record(tile, size=int(sys.argv[1])), record(tile)])
    print("done")
"""
    with writer(script, 16) as first, writer(script, 32) as second:
        for attempt in range(15):
            path = tmp_path / str(attempt) / "records.sqlite"
            for process in (first, second):
                process.stdin.write(f"{path}\n")
            assert [first.stdout.readline(), second.stdout.readline()] == ["done\n"] * 2
            with Store(path) as store:
                assert store.count() == 30
                assert store.records(kernel(32), DEVICE) == [record(t, 32) for t in range(10)]


def test_a_killed_writer_loses_nothing_that_it_had_added(path):
    script = """
store = Store(sys.argv[1])
for tile in itertools.count():
    print(len(store.add([record(tile)])))
"""
    with writer(script, path) as process:
        added = sum(int(process.stdout.readline()) for _ in range(50))
        process.kill()
        added += process.stdout.read().count("1")
    with Store(path) as store:
        assert store.records(kernel(), DEVICE)[:added] == [record(tile) for tile in range(added)]
        assert store.add([record(-1)]) == [record(-1)]


def test_a_full_disk_is_explained_and_earlier_batches_survive_whole(path):
    script = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
store, added = Store(sys.argv[1]), 0
try:
    while True:
        added += len(store.add(map(record, range(added, added + 10))))
except StoreError as error:
    print(added, error)
"""
    with writer(script, path) as process:
        added, message = process.stdout.readline().split(" ", 1)
    assert str(path) in message and "full" in message and "free space" in message
    with Store(path) as store:
        assert store.count() == int(added) > 0


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        (f"PRAGMA user_version = {FORMAT_VERSION + 1}", "Upgrade crosstune"),
        ("PRAGMA application_id = 7", "another program's database"),
    ],
)
def test_another_format_is_refused_untouched(filled, statement, message):
    execute(filled, statement)
    before = filled.read_bytes()
    with pytest.raises(StoreError, match=message):
        Store(filled)
    assert filled.read_bytes() == before
    assert list(filled.parent.iterdir()) == [filled]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: b"not a database" * 100,
        lambda data: data[: len(data) // 2],
        lambda data: data[:4096] + b"\xff" * (len(data) - 4096),
        lambda data: data.replace(b'"direct"', b'"dirent"'),
        lambda data: data.replace(b'"conv"', b'"cone"'),
    ],
    ids=["text", "truncated", "pages", "trial", "kernel"],
)
def test_a_damaged_file_is_named_with_the_remedy(filled, spoil):
    filled.write_bytes(spoil(filled.read_bytes()))
    with pytest.raises(StoreError, match=r"is damaged.*Move it aside") as caught:  # noqa: SIM117
        with Store(filled) as store:
            store.records(kernel(), DEVICE)
    assert str(filled) in str(caught.value)


def test_a_read_only_store_is_refused_on_opening(filled):
    # Permissions do not bind root, but SQLite also obeys the header's write version.
    data = bytearray(filled.read_bytes())
    data[18] = 3
    filled.write_bytes(data)
    with pytest.raises(StoreError, match=r"read-only.*writable"):
        Store(filled)


def test_a_path_that_cannot_be_a_file_is_refused(filled):
    for impossible in (filled.parent, filled / "records.sqlite"):
        with pytest.raises(StoreError, match=r"cannot be opened.*CROSSTUNE_HOME"):
            Store(impossible)
