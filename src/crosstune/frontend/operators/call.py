"""An ONNX node as a converter sees it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from crosstune.frontend.operators.tensor import Tensor
from crosstune.frontend.refusal import Refusal

_WRITTEN_IN = 21  # The opset of the nodes that converters ask for.


@dataclass(frozen=True)
class Call:
    node: onnx.NodeProto
    inputs: Sequence[Tensor | None]
    opset: int
    convert: Callable[[Call], Sequence[Tensor]]

    def __getitem__(self, number: int) -> Tensor:
        if (tensor := self.optional(number)) is None:
            raise Refusal(f"it lacks its input {number}")
        return tensor

    def optional(self, number: int) -> Tensor | None:
        return self.inputs[number] if number < len(self.inputs) else None

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in self.inputs if tensor is not None]

    def wants(self, output: int) -> bool:
        return any(self.node.output[output:])

    def attr(self, name: str, default: Any = None) -> Any:
        for attribute in self.node.attribute:
            if attribute.name == name:
                value = onnx.helper.get_attribute_value(attribute)
                return value.decode() if isinstance(value, bytes) else value
        return default

    def setting(self, name: str, number: int, default: Any = None) -> Any:
        """What is an attribute in older opsets, and a constant input in newer ones."""
        tensor = self.optional(number)
        return tensor.value.tolist() if tensor and tensor.size else self.attr(name, default)

    def number(self, name: str, number: int, default: Any = None) -> Any:
        """A `setting` of one value, which exporters give with or without an axis."""
        value = self.setting(name, number, default)
        return value[0] if isinstance(value, list) else value

    def axis(self, axis: int, rank: int | None = None) -> int:
        """Counted from the start, in the first input unless `rank` is given."""
        rank = self[0].rank if rank is None else rank
        if not -rank <= axis < rank:
            raise Refusal(f"it names axis {axis} of a tensor that has {rank}")
        return axis % rank

    def onnx(self, op: str, *inputs: Tensor | None, **attributes: Any) -> Tensor:
        """The result of another ONNX operator."""
        names = [f"x{n}" if tensor else "" for n, tensor in enumerate(inputs)]
        node = onnx.helper.make_node(op, names, ["y"], **attributes)
        return self.convert(Call(node, inputs, _WRITTEN_IN, self.convert))[0]


Converter = Callable[[Call], Tensor | Sequence[Tensor]]
