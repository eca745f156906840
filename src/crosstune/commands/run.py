"""`run`: a tuned model, from one file of arrays to another."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from crosstune.arrays import read_arrays, write_arrays
from crosstune.errors import UsageError
from crosstune.runtime.loading import load
from crosstune.tuning.protected_files import open_destination


def run(path: Path, inputs: Path, out: str, threads: int | None) -> list[str]:
    """Returns the outputs' names."""
    destination, arrays = open_destination(out), read_arrays(inputs)
    model = load(path, threads=threads)
    destination.refuse_if_same(path, "the tuned model")
    destination.refuse_if_same(inputs, "the file of inputs")
    names = [spec.name for spec in model.get_outputs()]
    outputs = dict(zip(names, model.run(None, arrays), strict=True))
    for name, value in outputs.items():
        if not isinstance(value, np.ndarray):
            raise UsageError(f"Output {name!r} is no tensor, so only Python's `run` can give it.")
        outputs[name] = value.astype(str) if value.dtype.kind == "O" else value
    with destination.draft() as draft:
        write_arrays(draft, outputs)
    return names
