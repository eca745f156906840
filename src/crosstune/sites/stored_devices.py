"""The store's devices and records, by the names that users give."""

from collections.abc import Sequence
from dataclasses import replace

from crosstune.errors import UsageError
from crosstune.measure.host import is_gpu, target_of
from crosstune.records.store import DeviceSummary, Store
from crosstune.records.types import Device, Record
from crosstune.runtime.cpu import INSTRUCTION_SETS, split_target


def _named(stored: Sequence[DeviceSummary], name: str) -> list[DeviceSummary]:
    """A CPU's name covers all the targets and thread counts that it was used with."""
    if matches := [x for x in stored if x.device.name.casefold() == name.strip().casefold()]:
        return matches
    known = "; ".join(dict.fromkeys(summary.device.name for summary in stored)) or "none yet"
    raise UsageError(
        f"The store has no records of {name!r}. Add some with `crosstune data import`, or name a "
        f"device that it has: {known}."
    )


def stored_records(store: Store, names: Sequence[str]) -> list[Record]:
    stored = store.summaries()
    devices = dict.fromkeys(summary.device for name in names for summary in _named(stored, name))
    return [record for device in devices for record in store.device_records(device)]


def _fits(device: Device, target: str | None, threads: int | None) -> bool:
    own = target_of(device)
    if is_gpu(own):
        limits = device.registers, device.cores, device.threads, device.shared_bytes
        fits = target in (None, "cuda", own) and threads is None
    else:
        limits = device.registers, device.lanes, device.threads, own in INSTRUCTION_SETS
        fits = target in (None, own) and threads in (None, device.threads)
    return fits and all((*limits, device.l1_bytes, device.l2_bytes))


def stored_device(name: str, target: str | None, threads: int | None) -> Device:
    """Of those that fit, the one with the most records."""
    target, extensions = split_target(target) if target else (None, ())
    with Store() as store:
        for summary in sorted(_named(store.summaries(), name), key=lambda x: -x.records):
            if _fits(device := summary.device, target, threads):
                probed = (record.device.speeds for record in store.device_records(device))
                speeds = next(filter(None, probed), None)
                return replace(device, extensions=extensions, speeds=speeds)
    raise UsageError(
        f"crosstune has not measured {name!r} with this target and these threads. "
        "`crosstune data stats` lists what it has, and `crosstune bundle --target` starts anew."
    )
