"""Valid inputs for a model in parts, as its manifest keeps them. They may be of any ONNX type."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..arrays import array_type, resized
from ..errors import UsageError
from . import formulas

_MOST_KEPT = 4096  # Elements of a float tensor. Noise stands in for a larger one.


def encode(value: Any, whole: bool = False) -> dict[str, Any]:
    if isinstance(value, list):
        return {"sequence": [encode(item) for item in value]}
    if not isinstance(value, np.ndarray):
        return {"map": None if value is None else [list(pair) for pair in value.items()]}
    array = value.astype(object) if value.dtype.kind == "U" else value
    is_noise = array.dtype.kind == "f" and array.size > _MOST_KEPT and not whole
    values = None if is_noise else array.ravel().tolist()
    return {"dtype": array.dtype.name, "shape": array.shape, "values": values}


def decode(kept: Mapping[str, Any]) -> Any:
    if "sequence" in kept:
        return list(map(decode, kept["sequence"]))
    if "map" in kept:
        return None if kept["map"] is None else dict(kept["map"])
    if (values := kept["values"]) is None:
        values = np.random.default_rng(0).standard_normal(kept["shape"])
    return np.array(values, array_type(kept["dtype"])).reshape(kept["shape"])


def sample_feed(manifest: Mapping[str, Any], at: Mapping[str, Sequence[int]]) -> dict[str, Any]:
    """Returns the stored sample inputs, cut or repeated to any shapes in `at`."""
    specs = manifest["variants"][0]["inputs"]
    feed = {x["name"]: decode(x["sample"]) for x in specs}
    if not at:
        return feed
    if (shapes := formulas.shapes_for(manifest, at)) is None:
        raise UsageError(f"--shape does not fit the model. It takes {formulas.describe(manifest)}.")
    pairs = zip(feed.items(), shapes, strict=True)
    return {name: resized(x, shape) if shape else x for (name, x), shape in pairs}
