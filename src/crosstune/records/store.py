"""The record store: every trial ever made, in one file that concurrent runs share."""

import hashlib
import json
import os
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from crosstune.kernel.types import Kernel
from crosstune.records import codec, database
from crosstune.records.home import store_path
from crosstune.records.types import Device, Record, Status, Winner

# Writers wait while a query runs, so each one reads a bounded number of rows.
_PAGE_ROWS, _COUNTED_ROWS = 2000, 100_000


@dataclass(frozen=True)
class DeviceSummary:
    device: Device
    kernels: int
    records: int  # The valid ones.
    failed: int


class Store:
    """Records by kernel and device. Use an instance only in the thread that opened it.

    A file that is read-only, damaged, full or in a newer format raises `StoreError`.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.path = store_path() if path is None else Path(path)
        self._connection = database.connect(self.path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    def add(self, records: Iterable[Record]) -> list[Record]:
        """Commit all of these or none, and return those that were new.

        A record equal to a stored one is passed over. Other writers wait while this runs, so
        add a large import in batches.
        """
        trials = [(record, _dump(codec.encode_trial(record)).encode()) for record in records]
        # Row ids are remembered for this transaction only, since a rollback would void them.
        kernels: dict[str, tuple[int, bytes]] = {}
        devices: dict[str, int] = {}
        added = []
        with database.explained(self.path), database.transaction(self._connection):
            for record, trial in trials:
                kernel, device = record.kernel, record.device
                if kernel.key not in kernels:
                    kernels[kernel.key] = self._add_kernel(kernel, trial)
                if device.key not in devices:
                    devices[device.key] = self._add_device(device)
                kernel_id, sample = kernels[kernel.key]
                identity = kernel_id, devices[device.key], _digest(trial)
                if self._connection.execute(
                    "INSERT OR IGNORE INTO records (kernel, device, digest, valid, trial)"
                    " VALUES (?, ?, ?, ?, ?)",
                    (*identity, record.status is Status.OK, _deflate(trial, sample)),
                ).rowcount:
                    added.append(record)
        return added

    def records(self, kernel: Kernel, device: Device) -> list[Record]:
        """One kernel's trials on one device, oldest first."""
        with database.explained(self.path):
            # The unary plus keeps SQLite from walking all of the device's rows to spare a sort.
            rows = self._connection.execute(
                "SELECT kernel, trial FROM records"
                " WHERE kernel = (SELECT id FROM kernels WHERE key = ?)"
                " AND device = (SELECT id FROM devices WHERE key = ?) ORDER BY +id",
                (kernel.key, device.key),
            ).fetchall()
            return self._decode(rows, device)

    def device_records(self, device: Device) -> Iterator[Record]:
        """Streams a device's trials of any kernel, oldest first."""
        last = 0
        while True:
            with database.explained(self.path):
                rows = self._connection.execute(
                    "SELECT id, kernel, trial FROM records WHERE id > ?"
                    " AND device = (SELECT id FROM devices WHERE key = ?) ORDER BY id LIMIT ?",
                    (last, device.key, _PAGE_ROWS),
                ).fetchall()
                page = self._decode([row[1:] for row in rows], device)
            if not page:
                return
            yield from page
            last = rows[-1][0]

    def all_records(self) -> Iterator[Record]:
        for summary in self.summaries():
            yield from self.device_records(summary.device)

    def summaries(self) -> list[DeviceSummary]:
        kernels, counts = defaultdict[int, set[int]](set), Counter[tuple[int, bool]]()
        with database.explained(self.path):
            (last,) = self._connection.execute("SELECT max(id) FROM records").fetchone()
            for start in range(0, last or 0, _COUNTED_ROWS):
                for device, kernel, is_valid, count in self._connection.execute(
                    "SELECT device, kernel, valid, count(*) FROM records WHERE id > ? AND id <= ?"
                    " GROUP BY +device, +kernel, valid",
                    (start, start + _COUNTED_ROWS),
                ).fetchall():
                    kernels[device].add(kernel)
                    counts[device, bool(is_valid)] += count
            devices = self._connection.execute("SELECT id, data FROM devices ORDER BY id")
            rows = [
                (data, len(kernels[device]), counts[device, True], counts[device, False])
                for device, data in devices.fetchall()
                if device in kernels
            ]
        try:
            return [
                DeviceSummary(codec.decode_device(json.loads(row[0])), *row[1:]) for row in rows
            ]
        except (TypeError, ValueError) as error:
            raise database.damaged(self.path, error) from error

    def count(self) -> int:
        with database.explained(self.path):
            return int(self._connection.execute("SELECT count(*) FROM records").fetchone()[0])

    def set_winner(self, kernel: Kernel, device: Device, winner: Winner) -> None:
        candidate = _dump(codec.encode_candidate(winner.candidate))
        with database.explained(self.path), database.transaction(self._connection):
            self._connection.execute(
                "INSERT OR REPLACE INTO winners VALUES (?, ?, ?, ?)",
                (kernel.key, device.key, candidate, winner.best_cost),
            )

    def winner(self, kernel: Kernel, device: Device) -> Winner | None:
        query = "SELECT candidate, best_cost FROM winners WHERE kernel = ? AND device = ?"
        with database.explained(self.path):
            row = self._connection.execute(query, (kernel.key, device.key)).fetchone()
        try:
            return row and Winner(codec.decode_candidate(json.loads(row[0])), float(row[1]))
        except (KeyError, TypeError, ValueError) as error:
            raise database.damaged(self.path, error) from error

    def set_graph_choices(self, model_key: str, device: Device, choices: codec.Json) -> None:
        with database.explained(self.path), database.transaction(self._connection):
            self._connection.execute(
                "INSERT OR REPLACE INTO graph_choices VALUES (?, ?, ?)",
                (model_key, device.key, _dump(choices)),
            )

    def graph_choices(self, model_key: str, device: Device) -> codec.Json:
        """Returns what earlier runs have settled for that model as a whole, if anything."""
        query = "SELECT choices FROM graph_choices WHERE model = ? AND device = ?"
        with database.explained(self.path):
            row = self._connection.execute(query, (model_key, device.key)).fetchone()
        try:
            return dict(json.loads(row[0])) if row else {}
        except (TypeError, ValueError) as error:
            raise database.damaged(self.path, error) from error

    def _add_kernel(self, kernel: Kernel, trial: bytes) -> tuple[int, bytes]:
        self._connection.execute(
            "INSERT OR IGNORE INTO kernels (key, data, sample) VALUES (?, ?, ?)",
            (kernel.key, _dump(codec.encode_kernel(kernel)), trial),
        )
        query = "SELECT id, sample FROM kernels WHERE key = ?"
        kernel_id, sample = self._connection.execute(query, (kernel.key,)).fetchone()
        return kernel_id, sample

    def _add_device(self, device: Device) -> int:
        self._connection.execute(
            "INSERT OR IGNORE INTO devices (key, data) VALUES (?, ?)",
            (device.key, _dump(codec.encode_device(device))),
        )
        query = "SELECT id FROM devices WHERE key = ?"
        return int(self._connection.execute(query, (device.key,)).fetchone()[0])

    def _decode(self, rows: list[tuple[int, bytes]], device: Device) -> list[Record]:
        kernels: dict[int, tuple[Kernel, bytes]] = {}
        records = []
        # SQLite checks a page's structure but not its content: that damage shows up here.
        try:
            for kernel_id, deflated in rows:
                if kernel_id not in kernels:
                    kernels[kernel_id] = self._read_kernel(kernel_id)
                kernel, sample = kernels[kernel_id]
                trial = json.loads(_inflate(deflated, sample))
                records.append(codec.decode_trial(trial, kernel, device))
        except (zlib.error, KeyError, TypeError, ValueError) as error:
            raise database.damaged(self.path, error) from error
        return records

    def _read_kernel(self, kernel_id: int) -> tuple[Kernel, bytes]:
        query = "SELECT key, data, sample FROM kernels WHERE id = ?"
        key, data, sample = self._connection.execute(query, (kernel_id,)).fetchone()
        kernel = codec.decode_kernel(json.loads(data))
        if kernel.key != key:
            raise ValueError(f"kernel {key} does not match its key")
        return kernel, sample


def _dump(data: codec.Json) -> str:
    return json.dumps(data, separators=(",", ":"), allow_nan=False)


def _digest(trial: bytes) -> int:
    # 64 bits are plenty: a digest is compared only within one kernel and device.
    return int.from_bytes(hashlib.blake2b(trial, digest_size=8).digest(), signed=True)


def _deflate(trial: bytes, sample: bytes) -> bytes:
    deflater = zlib.compressobj(zdict=sample)
    return deflater.compress(trial) + deflater.flush()


def _inflate(deflated: bytes, sample: bytes) -> bytes:
    return zlib.decompressobj(zdict=sample).decompress(deflated)
