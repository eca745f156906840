"""Runs a model whose graph is cut into native parts and parts for ONNX Runtime."""

from __future__ import annotations

from .model import Model
from .parted_model import PartedModel
from .parts import Pipeline


def pipeline_of(model: Model) -> Pipeline:
    """Returns the parts of a model whose `is_in_parts` is true."""
    assert isinstance(model, PartedModel)
    return model._pipeline
