"""The Roller logs, and their division into folds."""

import sys
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from crosstune.learn.lists import grouped
from crosstune.records.devices import named_device
from crosstune.records.logs.reader import is_log, read_log
from crosstune.records.store import Store
from crosstune.records.types import Record, Status

DEVICES = ("V100", "K80", "MI50")
HOME, *LATER = DEVICES
KINDS = ("conv", "depthwise", "matmul")
FOLDS = 4

_LEAST_VALID = 100


@dataclass(frozen=True)
class Workloads:
    traces: dict[str, dict[str, list[Record]]]  # By device and kernel key, failures included.

    @property
    def shared(self) -> list[str]:
        """The keys of the kernels that every device has, by operator kind."""
        first, *others = self.traces.values()
        keys = [key for key in first if all(key in other for other in others)]
        return sorted(keys, key=lambda key: (self.kind(key), key))

    def kind(self, key: str) -> str:
        return self.traces[DEVICES[0]][key][0].kernel.op

    def split(self, fold: int) -> tuple[list[str], list[str]]:
        """The kernels to train on and to test on. Every fold tests a quarter of each kind."""
        test = self.shared[fold::FOLDS]
        return [key for key in self.shared if key not in test], test

    def records(self, device: str, keys: Collection[str]) -> list[Record]:
        return [record for key in keys for record in self.traces[device][key]]


def load(logs: Path, work: Path) -> Workloads:
    """`logs` has a folder for each device. They are imported into a store in `work`, once."""
    traces = {}
    for name in DEVICES:
        device, done = named_device(name, ()), work / f"{name}.imported"
        with Store(work / "records.sqlite") as store:
            if not done.exists():
                files = sorted(f for f in (logs / name.lower()).rglob("*") if f.is_file())
                if not files:
                    sys.exit(f"{logs / name.lower()} holds no logs. See docs/evaluation.md.")
                for file in filter(is_log, files):
                    rows = (row for row in read_log(file, device) if isinstance(row, Record))
                    store.add(row for row in rows if row.kernel.op in KINDS)
                done.touch()
            traces[name] = {
                trace[0].kernel.key: trace
                for trace in grouped(store.device_records(device))
                if sum(record.status is Status.OK for record in trace) >= _LEAST_VALID
            }
    return Workloads(traces)
