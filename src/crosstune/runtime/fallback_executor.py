"""Runs a whole model in ONNX Runtime, where that was faster than its native code."""

from __future__ import annotations

from .model import Model
from .parted_model import OutrunModel


def without_fallback(model: Model) -> Model:
    """Returns a model that runs the native code even if ONNX Runtime would run in its place."""
    if not isinstance(model, OutrunModel):
        return model
    native = object.__new__(Model)
    vars(native).update(vars(model))
    return native
