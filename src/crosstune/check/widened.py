"""A bfloat16 model in float32, since ONNX Runtime has few operators for that type on a CPU."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from crosstune.arrays import Array
from crosstune.frontend.weights import load_tensor, stored_tensors


def as_numbers(array: Array) -> Array:
    """NumPy does not take bfloat16 for a float."""
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def widen(model: onnx.ModelProto, folder: Path) -> None:
    """In place. `folder` holds its external data."""
    graph = model.graph
    for tensor in stored_tensors(graph):
        if tensor.data_type == TensorProto.BFLOAT16:
            values = load_tensor(tensor, folder).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for value in (*graph.input, *graph.output):
        if value.type.tensor_type.elem_type == TensorProto.BFLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    for attribute in (x for node in graph.node for x in node.attribute):
        if attribute.name in ("to", "dtype") and attribute.i == TensorProto.BFLOAT16:
            attribute.i = TensorProto.FLOAT
