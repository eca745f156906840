"""`run` and `info`: a tuned model from the command line."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from crosstune.api.arrays import read_arrays, write_arrays
from crosstune.api.destination import Destination
from crosstune.measure.host import target_of
from crosstune.records import codec
from crosstune.runtime.artifact import read_artifact
from crosstune.runtime.model import load


@dataclass(frozen=True)
class Info:
    model: str
    target: str
    device: str
    threads: int | None  # None for a GPU.
    checked_against: str | None
    variants: list[dict[str, Any]]  # The `inputs` and `outputs` at each set of shapes.
    kernels: int
    calls: int
    weight_bytes: int
    activation_bytes: int
    trials: int
    crosstune: str
    format_version: int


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


def info(path: Path) -> Info:
    """It loads none of the file's code, so it works for any target and on any file."""
    with read_artifact(path) as artifact:
        manifest = artifact.manifest
        device = codec.decode_device(manifest["device"])
        return Info(
            manifest["model"],
            target_of(device),
            device.name,
            manifest["threads"] if device.kind == "cpu" else None,
            manifest["checked_against"],
            [{side: x[side] for side in ("inputs", "outputs")} for x in manifest["variants"]],
            len(manifest["kernels"]),
            sum(len(variant["calls"]) for variant in manifest["variants"]),
            artifact.weight_bytes,
            manifest["arena_bytes"],
            sum(kernel["trials"] for kernel in artifact.history().get("kernels", ())),
            manifest["crosstune"],
            manifest["version"],
        )
