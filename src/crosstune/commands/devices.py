"""`devices`: what there is to tune for at a site."""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass, field

from crosstune.measure.host import target_of
from crosstune.records.types import Device
from crosstune.sites.address import parse_address
from crosstune.sites.placement import open_site


@dataclass(frozen=True)
class DeviceRow:
    name: str
    kind: str
    targets: list[str]  # The first is the default.
    cores: int
    l1_bytes: int
    l2_bytes: int
    l3_bytes: int
    emulated: bool
    hosts: list[str] = field(default_factory=list)  # A host stands once for each of its GPUs.


def devices(on: str | None) -> list[DeviceRow]:
    rows: dict[Device, DeviceRow] = {}
    with closing(open_site(parse_address(on), with_gpu=True)) as site:
        machines = site.machines()
    for machine in machines:
        found = [(machine.device(None, None), machine.cpu_targets[::-1])]
        found += [(machine.gpu, [target_of(machine.gpu)])] if machine.gpu else []
        for x, targets in found:
            sizes = x.cores, x.l1_bytes, x.l2_bytes, x.l3_bytes
            row = rows.setdefault(x, DeviceRow(x.name, x.kind, targets, *sizes, machine.emulated))
            if x.kind == "gpu" or machine.host not in row.hosts:
                row.hosts.append(machine.host)
    return list(rows.values())
