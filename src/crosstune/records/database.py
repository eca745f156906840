"""The store's SQLite file: its format, how it is opened, and what its failures mean."""

import contextlib
import random
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path

from crosstune.errors import StoreError

FORMAT_VERSION = 1

_APPLICATION_ID = int.from_bytes(b"XTUN")
_LOCK_TIMEOUT_S = 60.0
_CONVERSION_ATTEMPTS, _LONGEST_PAUSE_S = 12, 0.08
_SCHEMA = (
    # `sample` is the kernel's first trial. Its later trials repeat most of that text, so it is
    # the preset dictionary with which they are deflated.
    """CREATE TABLE kernels (
        id INTEGER PRIMARY KEY, key TEXT NOT NULL UNIQUE, data TEXT NOT NULL, sample BLOB NOT NULL
    )""",
    "CREATE TABLE devices (id INTEGER PRIMARY KEY, key TEXT NOT NULL UNIQUE, data TEXT NOT NULL)",
    """CREATE TABLE records (
        id INTEGER PRIMARY KEY,
        kernel INTEGER NOT NULL REFERENCES kernels,
        device INTEGER NOT NULL REFERENCES devices,
        digest INTEGER NOT NULL,
        valid INTEGER NOT NULL,
        trial BLOB NOT NULL,
        UNIQUE (kernel, device, digest)
    )""",
    "CREATE INDEX records_by_device ON records (device)",
    """CREATE TABLE winners (
        kernel TEXT NOT NULL, device TEXT NOT NULL, candidate TEXT NOT NULL,
        best_cost REAL NOT NULL, PRIMARY KEY (kernel, device)
    )""",
)
# A store that lacks this table gets it when it is opened, and earlier releases pass it over.
_CHOICES = """CREATE TABLE IF NOT EXISTS graph_choices (
    model TEXT NOT NULL, device TEXT NOT NULL, choices TEXT NOT NULL, PRIMARY KEY (model, device)
)"""

_ELSEWHERE = "or set CROSSTUNE_HOME to another folder"
_DAMAGED = (
    "is damaged",
    "Move it aside, with any -journal, -wal and -shm files, to start a new one",
)
_UNWRITABLE = ("cannot be opened for writing", f"Make it and its folder writable, {_ELSEWHERE}")
_FAILURES = {
    sqlite3.SQLITE_CORRUPT: _DAMAGED,
    sqlite3.SQLITE_NOTADB: _DAMAGED,
    sqlite3.SQLITE_ERROR: _DAMAGED,  # The statements are fixed, so a table or column is missing.
    sqlite3.SQLITE_READONLY: ("is read-only", _UNWRITABLE[1]),
    sqlite3.SQLITE_FULL: ("is on a full disk", f"Free some space, {_ELSEWHERE}"),
    sqlite3.SQLITE_IOERR: (
        "is on a disk that is full or failing",
        f"Check the free space and your quota, {_ELSEWHERE}",
    ),
    sqlite3.SQLITE_BUSY: ("is locked by another process", f"Let that one finish, {_ELSEWHERE}"),
}


def connect(path: Path) -> sqlite3.Connection:
    """Open the file for writing, creating it if need be. One in another format is left as it is."""
    with explained(path), contextlib.ExitStack() as on_failure:
        path.parent.mkdir(parents=True, exist_ok=True)
        connection = _open(path)
        on_failure.callback(connection.close)
        with transaction(connection):
            # Another process may have created the tables since the first look.
            if _check_format(connection, path) == 0:
                for statement in _SCHEMA:
                    connection.execute(statement)
                connection.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
            connection.execute(_CHOICES)
            # Written on every opening, so that a read-only store fails before anything is timed.
            connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        on_failure.pop_all()
    return connection


@contextlib.contextmanager
def transaction(connection: sqlite3.Connection) -> Iterator[None]:
    """Commit on success and roll back on any exception."""
    with connection:
        # A deferred transaction that starts by reading fails, unwaited, if another writer is first.
        connection.execute("BEGIN IMMEDIATE")
        yield


@contextlib.contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turn the failures of SQLite and of the file system into a `StoreError`."""
    try:
        yield
    except sqlite3.ProgrammingError:
        raise  # The caller's bug, such as using a closed store, and no fault of the file.
    except sqlite3.DatabaseError as error:
        raise _refusal(path, error, *_FAILURES.get(_primary_code(error), _UNWRITABLE)) from error
    except OSError as error:
        raise _refusal(path, error, *_UNWRITABLE) from error


def damaged(path: Path, error: Exception) -> StoreError:
    return _refusal(path, error, *_DAMAGED)


def _refusal(path: Path, error: Exception, cause: str, remedy: str) -> StoreError:
    return StoreError(f"The record store {path} {cause} ({error}). {remedy}.")


def _primary_code(error: sqlite3.Error) -> int:
    # The module's own errors, such as for text that is not UTF-8, carry no code.
    return getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF


def _check_format(connection: sqlite3.Connection, path: Path) -> int:
    """The file's format version, which is 0 while it is empty."""
    application, version, tables = connection.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
        " FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if application != _APPLICATION_ID and (application or version or tables):
        raise StoreError(
            f"{path} is another program's database, not a record store."
            f" Move it aside, {_ELSEWHERE}."
        )
    if version > FORMAT_VERSION:
        raise StoreError(
            f"The record store {path} has format {version}, and this crosstune reads up to"
            f" {FORMAT_VERSION}. Upgrade crosstune, {_ELSEWHERE}."
        )
    return int(version)


def _open(path: Path) -> sqlite3.Connection:
    """Opens the file with a rollback journal, which needs only the file system's locks.

    Earlier releases left it with a write-ahead log, whose index is memory that all processes map.
    On NFS each machine has another copy of that memory, and the file gets damaged.

    Only a connection that is alone can end the log, so two that try together both let go and try
    again. If an earlier release has the file open for longer, this one shares its log.
    """
    for attempts_left in reversed(range(_CONVERSION_ATTEMPTS)):
        with contextlib.ExitStack() as on_failure:
            connection = sqlite3.connect(path, timeout=_LOCK_TIMEOUT_S, isolation_level=None)
            on_failure.callback(connection.close)
            _check_format(connection, path)
            if _end_write_ahead_log(connection) or not attempts_left:
                on_failure.pop_all()
                break
        time.sleep(random.SystemRandom().uniform(0, _LONGEST_PAUSE_S))
    return connection


def _end_write_ahead_log(connection: sqlite3.Connection) -> bool:
    """Moves any log's records into the file. Returns False if another connection prevents that."""
    try:
        connection.execute("PRAGMA journal_mode = DELETE")
    except sqlite3.OperationalError as error:
        if _primary_code(error) != sqlite3.SQLITE_BUSY:
            raise
        return False
    return True
