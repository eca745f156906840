"""What `devices` and `bundle` show."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from crosstune.report.results import plain_table, print_table
from crosstune.report.text import print_line

if TYPE_CHECKING:
    from crosstune.commands.bundle import BundleResult
    from crosstune.commands.devices import DeviceRow


def _size(count: int) -> str:
    return f"{count / 2**20:g} MiB" if count >= 2**20 else f"{count >> 10} KiB" if count else "-"


def print_devices(rows: Sequence[DeviceRow]) -> None:
    table = plain_table("Device", "Targets", "Count", "Cores", "L1", "L2", "L3", left=2)
    table.columns[1].no_wrap = False
    for row in rows:
        caches = map(_size, (row.l1_bytes, row.l2_bytes, row.l3_bytes))
        table.add_row(row.name, " ".join(row.targets), str(len(row.hosts)), str(row.cores), *caches)
    print_table(table)


def print_bundle(result: BundleResult) -> None:
    threads = f" with --threads {result.threads}" if result.threads else ""
    print_line(
        f"Wrote {result.path}: {result.candidates:,} candidates for {result.target}{threads}, in "
        f"{result.size_bytes / 2**20:.1f} MiB. On that machine, run `python3 {result.path.name}`."
    )
