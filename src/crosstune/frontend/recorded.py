"""Runs of the PyTorch model that an export came from, which are kept beside that export."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from crosstune.arrays import Array, read_arrays

RECORDED = "pytorch-0.npz", "pytorch-1.npz"


def recorded_runs(
    export: Path, output_names: Sequence[str]
) -> Iterator[tuple[dict[str, Array], list[Array]]]:
    """The inputs and the outputs of each. A file that we did not export has none."""
    for path in filter(Path.exists, map(export.with_name, RECORDED)):
        arrays = read_arrays(path)
        outputs = [arrays.pop(name) for name in output_names]
        yield arrays, outputs
