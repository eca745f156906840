"""Times CPU candidates on many threads, which a GPU's machine has and the others lack."""

import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from crosstune.records.logs.reader import read_log
from crosstune.records.store import Store
from crosstune.records.types import Device, Record
from crosstune.runtime.cpu import usable_cores

THREADS = 16, 4, 8


def bundle_name(threads: int) -> str:
    return f"threads-{threads}.pyz"


def rows(folder: Path, seconds: float) -> Iterator[tuple[str, dict]]:
    counts = [count for count in THREADS if count <= usable_cores()]
    for count in counts:
        with tempfile.TemporaryDirectory() as scratch:
            log = Path(scratch, "records.log.gz")
            command = [sys.executable, folder / bundle_name(count), log]
            with contextlib.suppress(subprocess.TimeoutExpired):  # It saves after each batch.
                subprocess.run(
                    command, stderr=subprocess.DEVNULL, check=True, timeout=seconds / len(counts)
                )
            entries = read_log(log, Device("")) if log.exists() else ()
            records = [entry for entry in entries if isinstance(entry, Record)]
        with Store() as store:
            store.add(records)
        yield f"{count} threads", {"trials": len(records)}
