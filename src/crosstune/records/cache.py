"""The build cache: results that are slow to make, kept on disk under a hash of what shapes them.

Every key covers the generator, which is crosstune's own source and the versions of the libraries
that it computes with. An entry is one file, which holds a checksum and then the content. It is
written under another name and renamed, so concurrent runs need no lock. An entry that is missing,
damaged or unreadable is a miss, and one that cannot be written is left out.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import sys
import uuid
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

from crosstune.records.home import build_cache_folder

MAX_BYTES = 1 << 30
_MIN_ENTRY_BYTES = 1 << 16  # A smaller entry counts as this much, which bounds their number too.
_TRIMS_PER_FILL = 16  # A run trims at its first write, and again after each such share of the room.
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{32}\.partial)?")
_CHECKSUM_BYTES = 32
_LIBRARIES = "apache-tvm", "apache-tvm-ffi", "ml_dtypes", "numpy", "onnx", "torch"
_PACKAGE = Path(__file__).parents[1]
_SOURCES = sorted(path for path in _PACKAGE.rglob("*") if path.suffix in (".py", ".c", ".h"))

_bytes_until_trim: dict[Path, int] = {}


def _source_stamps() -> list[tuple[int, int]] | None:
    try:
        return [(status.st_size, status.st_mtime_ns) for status in map(os.stat, _SOURCES)]
    except OSError:
        return None


_STAMPS_AT_IMPORT = _source_stamps()


@functools.cache
def _generator() -> str:
    """Returns the hash of the source and of the libraries' versions."""
    digest = hashlib.sha256(sys.version.encode())
    for name in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            digest.update(f"{name} {metadata.version(name)}".encode())
    for path in _SOURCES:
        with contextlib.suppress(OSError):  # Then the stamps differ, and nothing is written.
            digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def key_for(*parts: object) -> str:
    """Returns the key of a result that only `parts` and the generator shape.

    Each part is bytes, or has a `repr` that shows all of its value.
    """
    digest = hashlib.sha256(_generator().encode())
    for part in parts:
        content = part if isinstance(part, bytes) else repr(part).encode()
        digest.update(hashlib.sha256(content).digest())
    return digest.hexdigest()


def _checksum(key: str, content: bytes) -> bytes:
    digest = hashlib.sha256(key.encode())
    digest.update(content)
    return digest.digest()


def read(key: str) -> bytes | None:
    """Returns the content that was written under `key`, or None."""
    path = build_cache_folder() / key
    try:
        with path.open("rb") as file:
            checksum, content = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    if checksum != _checksum(key, content):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # Trimming goes by the time of the last use.
    return content


def write(key: str, content: bytes) -> None:
    """Stores `content` under `key`, if it can."""
    # After an upgrade or an edit, this process may be running a mix of old and new code.
    if len(content) > MAX_BYTES // _TRIMS_PER_FILL or _source_stamps() != _STAMPS_AT_IMPORT:
        return
    folder = build_cache_folder()
    partial = folder / f"{key}.{uuid.uuid4().hex}.partial"
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # Its code is run, so it is private.
        _make_room(folder, max(_CHECKSUM_BYTES + len(content), _MIN_ENTRY_BYTES))
        try:
            # With no fsync, since the checksum shows what a power cut has left incomplete.
            partial.write_bytes(_checksum(key, content) + content)
            partial.replace(folder / key)
        finally:
            partial.unlink(missing_ok=True)


def read_or_make(key: str, make: Callable[[], bytes]) -> bytes:
    """Returns the content under `key`. On a miss, it calls `make` and stores the result."""
    if (content := read(key)) is None:
        write(key, content := make())
    return content


def _make_room(folder: Path, size_bytes: int) -> None:
    """Removes the entries that were used longest ago, with any that a killed run left partial."""
    if _bytes_until_trim.get(folder, 0) < size_bytes:
        _bytes_until_trim[folder] = MAX_BYTES // _TRIMS_PER_FILL
        entries = []
        for path in folder.iterdir():
            with contextlib.suppress(FileNotFoundError):  # Another run is trimming too.
                if _ENTRY_NAME.fullmatch(path.name):
                    status = path.stat()
                    entries.append((status.st_mtime_ns, status.st_size, path))
        total_bytes = _bytes_until_trim[folder]
        for _, entry_bytes, path in sorted(entries, reverse=True):
            total_bytes += max(entry_bytes, _MIN_ENTRY_BYTES)
            if total_bytes > MAX_BYTES:
                path.unlink(missing_ok=True)
    _bytes_until_trim[folder] -= size_bytes
