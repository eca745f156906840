"""The devices that other people's logs were measured on, by the names that users give them."""

from __future__ import annotations

import dataclasses
import tomllib
from collections.abc import Sequence
from pathlib import Path

from crosstune.errors import UsageError
from crosstune.records.types import Device


def _gpu(
    name: str, isa: str, cores: int, l1_kib: int, l2_kib: int, warp: int, shared_kib: int
) -> Device:
    return Device(
        name,
        "gpu",
        isa,
        registers=65536,
        cores=cores,
        threads=1024,
        l1_bytes=l1_kib << 10,
        l2_bytes=l2_kib << 10,
        warp_size=warp,
        shared_bytes=shared_kib << 10,
    )


KNOWN = (
    _gpu("V100", "sm_70", 80, 128, 6144, 32, 48),
    _gpu("K80", "sm_37", 13, 128, 1536, 32, 48),  # One of the board's two chips.
    _gpu("MI50", "gfx906", 60, 16, 4096, 64, 64),
    _gpu("A100", "sm_80", 108, 192, 40960, 32, 48),
)


def named_device(name: str, stored: Sequence[Device], properties: Path | None = None) -> Device:
    """A known or stored device of this name in any letter case, or else a new one."""
    if not (name := name.strip()) or not name.isprintable():
        raise UsageError(f"{name!r} cannot name a device. Use a name such as V100 or my-laptop.")
    matches = {d for d in (*KNOWN, *stored) if d.name.casefold() == name.casefold()}
    if len(matches) > 1:
        raise UsageError(f"Several devices in the store are called {name}. Use another name.")
    existing = next(iter(matches), None)
    if properties is None:
        return existing or Device(name, "unknown")
    described = _read_properties(existing.name if existing else name, properties)
    if existing and existing != described:
        raise UsageError(
            f"{properties}: {existing.name} already has other properties. Leave --properties out, "
            "or use another name."
        )
    return described


def _read_properties(name: str, path: Path) -> Device:
    try:
        values = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UsageError(
            f"{path}: it cannot be read as TOML ({error}). Write lines like cores = 8."
        ) from None
    defaults = dataclasses.asdict(Device(name))
    del defaults["name"]
    for key, value in values.items():
        if key not in defaults:
            raise UsageError(f"{path}: {key!r} is no property. Use any of {', '.join(defaults)}.")
        if key == "kind" and value not in ("cpu", "gpu"):
            raise UsageError(f'{path}: kind is {value!r}. Write "cpu" or "gpu".')
        if type(value) is not type(defaults[key]) or (isinstance(value, int) and value < 0):
            wanted = "text" if isinstance(defaults[key], str) else "a whole number, 0 or more"
            raise UsageError(f"{path}: {key} is {value!r}. Write {wanted}.")
    return Device(name, **{"kind": "unknown", **values})
