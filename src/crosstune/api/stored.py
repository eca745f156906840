"""The store's records, by the device names that users give."""

from collections.abc import Sequence

from crosstune.errors import UsageError
from crosstune.records.store import Store
from crosstune.records.types import Device, Record


def stored_records(store: Store, names: Sequence[str]) -> list[Record]:
    """A CPU's name covers all the targets and thread counts that it was used with."""
    stored = [summary.device for summary in store.summaries()]
    devices: dict[Device, None] = {}
    for name in names:
        if not (matches := [d for d in stored if d.name.casefold() == name.strip().casefold()]):
            known = "; ".join(dict.fromkeys(device.name for device in stored)) or "none yet"
            raise UsageError(
                f"The store has no records of {name!r}. Add some with `crosstune data import`, or "
                f"name a device that it has: {known}."
            )
        devices |= dict.fromkeys(matches)
    return [record for device in devices for record in store.device_records(device)]
