"""Writes an ONNX graph node by node, in the forms that PyTorch's exporter uses.

ONNX Runtime and OpenVINO recognise those forms and apply their own fusions to them, which keeps a
comparison with them fair.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray
from onnx import TensorProto, helper, numpy_helper

OPSET = 17
_IR_VERSION = 8

Floats = NDArray[np.float32]


class GraphBuilder:
    """A model under construction. Values are referred to by name."""

    def __init__(self, name: str, seed: int = 0) -> None:
        self._rng = np.random.default_rng(seed)
        # Filled in place, because `make_graph` and `make_model` each copy every weight.
        self._model = onnx.ModelProto(
            ir_version=_IR_VERSION,
            producer_name="crosstune",
            opset_import=[helper.make_opsetid("", OPSET)],
        )
        self._graph = self._model.graph
        self._graph.name = name

    def input(self, name: str, shape: Sequence[int], dtype: int = TensorProto.FLOAT) -> str:
        self._graph.input.append(helper.make_tensor_value_info(name, dtype, shape))
        return name

    def node(self, op: str, *inputs: str, **attributes: Any) -> str:
        (output,) = self.node_with_outputs(op, 1, *inputs, **attributes)
        return output

    def node_with_outputs(self, op: str, count: int, *inputs: str, **attributes: Any) -> list[str]:
        name = f"{op}_{len(self._graph.node)}"
        outputs = [f"{name}_output_{index}" for index in range(count)]
        self._graph.node.append(helper.make_node(op, inputs, outputs, name, **attributes))
        return outputs

    def weight(self, array: NDArray[Any]) -> str:
        name = f"weight_{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def scalar(self, value: float) -> str:
        return self.node("Constant", value=numpy_helper.from_array(np.array(value, np.float32)))

    def integers(self, values: ArrayLike) -> str:
        return self.node("Constant", value=numpy_helper.from_array(np.array(values, np.int64)))

    def random(self, shape: Sequence[int], std: float, mean: float = 0.0) -> Floats:
        """Uniform values, which are several times quicker to draw than normal ones."""
        values = self._rng.random(tuple(shape), dtype=np.float32)
        span = std * math.sqrt(12)
        values *= span
        values += mean - span / 2
        return values

    def linear(self, x: str, inputs: int, outputs: int, gain: float = 1.0) -> str:
        """`nn.Linear` on three or more dimensions."""
        matrix = self.weight(self.random((inputs, outputs), gain / math.sqrt(inputs)))
        bias = self.weight(self.random((outputs,), 0.1))
        return self.node("Add", bias, self.node("MatMul", x, matrix))

    def gemm(self, x: str, inputs: int, outputs: int) -> str:
        """`nn.Linear` on two dimensions."""
        matrix = self.weight(self.random((outputs, inputs), 1 / math.sqrt(inputs)))
        bias = self.weight(self.random((outputs,), 0.1))
        return self.node("Gemm", x, matrix, bias, alpha=1.0, beta=1.0, transB=1)

    def layer_norm(self, x: str, width: int, epsilon: float) -> str:
        scale = self.weight(self.random((width,), 0.1, mean=1.0))
        bias = self.weight(self.random((width,), 0.1))
        return self.node("LayerNormalization", x, scale, bias, axis=-1, epsilon=epsilon)

    def gelu(self, x: str) -> str:
        erf = self.node("Erf", self.node("Div", x, self.scalar(math.sqrt(2))))
        doubled = self.node("Mul", x, self.node("Add", erf, self.scalar(1.0)))
        return self.node("Mul", doubled, self.scalar(0.5))

    def reshape(self, x: str, shape: Sequence[int]) -> str:
        return self.node("Reshape", x, self.integers(shape))

    def finish(
        self,
        outputs: Mapping[str, tuple[str, Sequence[int]]],
        types: Mapping[str, int] | None = None,
    ) -> onnx.ModelProto:
        """The model. `outputs` maps each public name to its value and shape."""
        public = {value: name for name, (value, _) in outputs.items()}
        for node in self._graph.node:
            node.input[:] = [public.get(value, value) for value in node.input]
            node.output[:] = [public.get(value, value) for value in node.output]
        for name, (_, shape) in outputs.items():
            dtype = (types or {}).get(name, TensorProto.FLOAT)
            self._graph.output.append(helper.make_tensor_value_info(name, dtype, shape))
        return self._model
