"""Settles what to build for and where to measure, from `--target`, `--on` and `--device`."""

from __future__ import annotations

import importlib.util
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import NamedTuple

from crosstune.compiler.backends import BACKENDS
from crosstune.errors import UsageError
from crosstune.measure.host import (
    Absent,
    Machine,
    absent_device,
    check_target,
    full_target_of,
    is_gpu,
)
from crosstune.records.types import Device
from crosstune.sites.address import SiteAddress, parse_address
from crosstune.sites.kept_speeds import with_speeds
from crosstune.sites.local import LocalSite
from crosstune.sites.site import Site
from crosstune.sites.ssh import SshSite
from crosstune.sites.stored_devices import stored_device


class Placement(NamedTuple):
    site: Site
    device: Device
    machine: Machine | None  # One at the site that can run the device's code.
    real: bool  # That machine is the device, and neither an emulator nor another of its kind.

    @property
    def is_local(self) -> bool:
        return isinstance(self.site, LocalSite)


def open_site(address: SiteAddress, with_gpu: bool) -> Site:
    if address.scheme == "local":
        return LocalSite(with_gpu)
    if address.scheme == "ssh":
        return SshSite(address, with_gpu)
    if not all(map(importlib.util.find_spec, ("ray", "grpc"))):
        raise UsageError(f'{address}: it needs the `ray` extra. Run `pip install "ray[client]"`.')
    from crosstune.sites.cluster import RaySite

    return RaySite(address, with_gpu)


@contextmanager
def placed(
    on: str | None,
    target: str | None,
    threads: int | None,
    times: bool = True,
    stored: str | None = None,
) -> Iterator[Placement]:
    """Without `times`, the device need not be there. `stored` names one in the store."""
    check_target(target, threads)
    address = parse_address(on)
    if stored is not None and (times or address.scheme != "local"):
        raise UsageError("--device builds from stored records alone. Add --trials 0, and no --on.")
    wanted = None if stored is None else stored_device(stored, target, threads)
    if wanted:
        target, threads = full_target_of(wanted), None
    with closing(open_site(address, is_gpu(target))) as site:
        try:
            machine, device = _commonest(site.machines(), address, target, threads)
        except Absent:
            if times or not target:
                raise
            placement = Placement(
                LocalSite(), wanted or absent_device(target, threads), None, False
            )
        else:
            real = not machine.emulated and machine.has(wanted or device)
            if times and not real:
                raise UsageError(
                    f"{address}: it is {machine.processor}, whose timings would say nothing of a "
                    "real one. With --trials 0 it still checks a model."
                )
            placement = Placement(site, wanted or device, machine, real)
        driver = placement.machine.driver if placement.machine else None
        BACKENDS[placement.device.kind].check_tools(placement.device, driver)
        yield placement._replace(
            device=with_speeds(placement.device, placement.site if placement.real else None)
        )


def _commonest(
    machines: Sequence[Machine], address: SiteAddress, target: str | None, threads: int | None
) -> tuple[Machine, Device]:
    """Timings from unlike machines do not compare, so a run uses one kind."""
    where = "" if address.scheme == "local" else f"{address}: "
    found, refusals = [], []
    for machine in machines:
        try:
            found.append((machine, machine.device(target, threads, where)))
        except UsageError as error:
            refusals.append(error)
    if not found:
        raise refusals[0]
    part = address.options.get("device", "")
    if not (counts := Counter(x for _, x in found if part.casefold() in x.name.casefold())):
        names = "; ".join(dict.fromkeys(device.name for _, device in found))
        raise UsageError(f"{where}no device's name contains {part!r}. There are: {names}.")
    return max(found, key=lambda pair: (counts[pair[1]], pair[1].cores, pair[1].key))
