"""`info`: what a tuned model is."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from crosstune.dtypes import itemsize
from crosstune.frontend.shapes import format_shape
from crosstune.kernel.labels import Layer, layer_list
from crosstune.kernel.types import Kernel
from crosstune.measure.host import target_of
from crosstune.records import codec
from crosstune.runtime.artifact import read_artifact
from crosstune.runtime.formulas import taken_shapes
from crosstune.runtime.handed_over import HandedOver, as_tuned
from crosstune.runtime.manifest import accuracy_of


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
    precision: str  # These five are as in a `TuneResult`.
    max_error: float | None
    error: float | None
    error_inputs: str | None
    layers: tuple[Layer, ...]
    targets: list[str]  # All that it holds. The rest is of `target`, which this CPU would load.
    ranges: dict[str, str]  # As in a `TuneResult`. `variants` are then at typical sizes.
    native_share: float  # These two are as in a `TuneResult`.
    handed_over: tuple[HandedOver, ...]
    needs_onnxruntime: bool
    context: int | None  # Of a language model, whose errors are divergences.
    cache_bytes: int  # Of each of its sequences, when that is full.


def info(path: Path) -> Info:
    """It loads none of the file's code, so it works for any target and on any file."""
    with read_artifact(path) as artifact:
        artifact.verify()
        manifest, natives = artifact.manifest, artifact.natives()
        device = codec.decode_device(manifest["device"])
        target = manifest["target"] if device.kind == "cpu" else target_of(device)
        taken = taken_shapes(artifact.stored) if artifact.stored.get("sizes") else {}
        decoder, inputs = manifest.get("decoder"), manifest["variants"][0]["inputs"]
        caches = [x for x in inputs if decoder and x["name"].startswith("cache.")]
        calls = [kernel for native in natives for kernel in _calls(native.manifest)]
        return Info(
            manifest["model"],
            target,
            device.name,
            manifest["threads"] if device.kind == "cpu" else None,
            manifest["checked_against"],
            [
                {side: list(map(_shown, x[side])) for side in ("inputs", "outputs")}
                for x in ([decoder] if decoder else manifest["variants"])
            ],
            sum(len(x.manifest["kernels"]) for x in natives),
            len(calls),
            sum(x.weight_bytes for x in natives),
            sum(x.manifest["arena_bytes"] for x in natives),
            sum(kernel["trials"] for x in natives for kernel in x.history().get("kernels", ())),
            manifest["crosstune"],
            manifest["version"],
            *accuracy_of(manifest),
            layer_list(calls),
            artifact.targets if len(artifact.targets) > 1 else [target],
            {name: format_shape(shape) for name, shape in taken.items() if not decoder},
            *as_tuned(artifact),
            bool(artifact.parts),
            decoder and decoder["context"],
            sum(math.prod(x["shape"]) * itemsize(x["dtype"]) for x in caches),
        )


def _calls(manifest: Mapping[str, Any]) -> list[Kernel]:
    kernels = [codec.decode_kernel(entry["kernel"]) for entry in manifest["kernels"]]
    return [kernels[call["kernel"]] for x in manifest["variants"] for call in x["calls"]]


def _shown(spec: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in spec.items() if name != "sample"}
