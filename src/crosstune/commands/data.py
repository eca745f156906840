"""`data`: logs into the store, and the store's contents out."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from crosstune.commands.validation import check_choice, check_share
from crosstune.errors import UsageError
from crosstune.records import parquet
from crosstune.records.devices import named_device
from crosstune.records.logs import autotvm
from crosstune.records.logs.reader import (
    Unreadable,
    is_autotvm_log,
    is_log,
    names_its_devices,
    read_log,
)
from crosstune.records.store import DeviceSummary, Store
from crosstune.records.types import Device, Record, Status
from crosstune.sites.stored_devices import stored_records
from crosstune.tuning.protected_files import open_destination

_BATCH = 500  # Other runs wait for the store while a batch is written.
_FORMATS = "an Ansor or TenSet log, a MetaSchedule database or crosstune's own records"


@dataclass
class ImportResult:
    records: int = 0  # New and valid.
    failed: int = 0  # New failed trials.
    skipped: int = 0  # Lines that cannot be read.
    duplicates: int = 0


@dataclass(frozen=True)
class PruneResult:
    path: Path
    records: int
    kept: int


def import_logs(
    paths: Sequence[Path],
    device_name: str | None,
    properties: Path | None,
    on_skip: Callable[[Path, Unreadable], None],
    on_batch: Callable[[Path, ImportResult], None],
) -> ImportResult:
    """Every path is recognised before anything is added. Our own formats keep their devices."""
    files = {file: ours for path in paths for file, ours in _recognised(path)}
    foreign = (file for file, ours in files.items() if not ours and not names_its_devices(file))
    if device_name is None and (log := next(foreign, None)):
        raise UsageError(f"{log}: a log does not say what it was measured on. Pass --device NAME.")
    result = ImportResult()

    def readable(file: Path, device: Device) -> Iterator[Record]:
        for entry in read_log(file, device):
            if isinstance(entry, Record):
                yield entry
            else:
                result.skipped += 1
                on_skip(file, entry)

    with Store() as store:
        stored = [summary.device for summary in store.summaries()]
        device = (
            Device("") if device_name is None else named_device(device_name, stored, properties)
        )
        for file, ours in files.items():
            records = parquet.read(file) if ours else readable(file, device)
            while batch := list(itertools.islice(records, _BATCH)):
                new = store.add(batch)
                valid = sum(record.status is Status.OK for record in new)
                result.records += valid
                result.failed += len(new) - valid
                result.duplicates += len(batch) - len(new)
                on_batch(file, result)
    return result


def _recognised(path: Path) -> list[tuple[Path, bool]]:
    """The files to read at or below a path, and whether each is Parquet."""
    try:
        folder = path.is_dir()
        if not folder and path.exists() and not path.is_file():
            raise UsageError(f"{path}: it is not a regular file. Save the log to one first.")
        candidates = sorted(f for f in path.rglob("*") if f.is_file()) if folder else [path]
        kinds = [(file, parquet.is_ours(file)) for file in candidates]
        found = [(file, ours) for file, ours in kinds if ours or is_log(file)]
        others = sorted(set(candidates) - {file for file, _ in found})
        autotvm_logs = [file for file in others if is_autotvm_log(file)]
    except OSError as error:
        raise UsageError(
            f"{error.filename or path}: it cannot be read ({error.strerror}). Check the path and "
            "its permissions."
        ) from None
    if autotvm_logs and not found:
        raise UsageError(f"{autotvm_logs[0]}: {autotvm.REASON}. Give {_FORMATS}.")
    for file in autotvm_logs:
        warnings.warn(f"{file} is skipped: {autotvm.REASON}.", stacklevel=1)
    if not found:
        what = "it holds no tuning log" if folder else "it is not a tuning log"
        raise UsageError(f"{path}: {what}. Give {_FORMATS}.")
    return found


def stats() -> list[DeviceSummary]:
    with Store() as store:
        return store.summaries()


def export(path: str) -> int:
    """Writes every record in the store, and returns how many there were."""
    destination = open_destination(path)
    with Store() as store, destination.draft() as draft:
        count = parquet.write(draft, store.all_records())
    return count


def prune(
    device_names: Sequence[str],
    path: str,
    keep: float,
    method: str,
    seed: int,
    on_progress: Callable[[float], None],
) -> PruneResult:
    """With no names, it prunes the whole store."""
    from crosstune.learn import pruning  # It loads torch, which the other commands do without.

    check_share("--keep", keep)
    check_choice("way to prune", method, pruning.METHODS)
    destination = open_destination(path)
    with Store() as store:
        records = stored_records(store, device_names) if device_names else list(store.all_records())
    if not (kept := pruning.prune(records, keep, method, seed, on_progress)):
        raise UsageError(
            f"Nothing would be left of {len(records)} records. Raise --keep, or add valid records."
        )
    with destination.draft() as draft:
        parquet.write(draft, kept)
    return PruneResult(destination.path, len(records), len(kept))
