"""Small ONNX models for the frontend's tests, written in ONNX's text syntax."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
import onnx.parser
import onnxruntime
from numpy.typing import NDArray

Arrays = Mapping[str, NDArray[Any]]


def parse(graph: str, weights: Arrays | None = None, opset: int = 17) -> onnx.ModelProto:
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": {opset}, "com.microsoft": 1]> model {graph}'
    )
    for name, array in (weights or {}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def write(folder: Path, graph: str, weights: Arrays | None = None, opset: int = 17) -> Path:
    path = folder / "model.onnx"
    onnx.save(parse(graph, weights, opset), path)
    return path


def run_reference(model: Path | onnx.ModelProto, inputs: Arrays) -> list[NDArray[Any]]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    content = model if isinstance(model, Path) else model.SerializeToString()
    return list(onnxruntime.InferenceSession(content, options).run(None, dict(inputs)))
