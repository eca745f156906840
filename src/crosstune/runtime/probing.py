"""Reads values from inside a run, for the check of a quantised model and for calibration."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..arrays import Array, array_type


def probed_values(
    manifest: Mapping[str, Any],
    variant: Mapping[str, Any],
    run: Callable[[range], Sequence[Array]],
) -> dict[str, Array]:
    """Copies each probed value out. `run` runs some launches and returns the memory regions."""
    counts = (len(manifest["kernels"][call["kernel"]]["phases"]) for call in variant["calls"])
    ends, done, values = list(itertools.accumulate(counts, initial=0)), 0, {}
    for probe in sorted(variant.get("probes", ()), key=lambda probe: probe["after"]):
        regions = run(range(done, done := ends[probe["after"]]))
        (region, offset), dtype = probe["address"], array_type(probe["stored"])
        strides = [stride * dtype.itemsize for stride in probe["strides"]]
        memory = regions[region].reshape(-1).view(np.uint8)
        array = np.ndarray(probe["shape"], dtype, memory, offset, strides).copy()
        if probe["dtype"] != probe["stored"] and dtype.itemsize == 1:
            array = (array.view(np.uint8) ^ 128).view(probe["dtype"])
        values[probe["name"]] = array
    return values
