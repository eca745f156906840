"""`run`: a tuned model, from one file of arrays to another."""

from __future__ import annotations

from pathlib import Path

from crosstune.arrays import read_arrays, write_arrays
from crosstune.destination import Destination
from crosstune.runtime.model import load


def run(path: Path, inputs: Path, out: str, threads: int | None) -> list[str]:
    """Returns the outputs' names."""
    destination, arrays = Destination(out), read_arrays(inputs)
    model = load(path, threads=threads)
    destination.refuse_if_same(path, "the tuned model")
    destination.refuse_if_same(inputs, "the file of inputs")
    names = [spec.name for spec in model.get_outputs()]
    outputs = dict(zip(names, model.run(None, arrays), strict=True))
    with destination.draft() as draft:
        write_arrays(draft, outputs)
        destination.publish(draft)
    return names
