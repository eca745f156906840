"""What each input and output of a language model's ONNX file is for."""

from __future__ import annotations

from typing import NamedTuple

import onnx

from crosstune.frontend.support import is_growing_cache

TOKENS, MASK, POSITIONS, LOGITS = "input_ids", "attention_mask", "position_ids", "logits"


class Interface(NamedTuple):
    inputs: dict[str, onnx.ValueInfoProto]
    outputs: dict[str, onnx.ValueInfoProto]

    @property
    def pasts(self) -> list[str]:
        return [name for name in self.inputs if name not in (TOKENS, MASK, POSITIONS)]

    @property
    def presents(self) -> list[str]:
        """In the order of the pasts that they carry on."""
        return [name for name in self.outputs if name != LOGITS]


def interface_of(graph: onnx.GraphProto) -> Interface | None:
    """None unless it takes tokens and their past, and gives just logits and the longer past."""
    weights = {tensor.name for tensor in graph.initializer}
    inputs = {x.name: x for x in graph.input if x.name not in weights}
    found = Interface(inputs, {x.name: x for x in graph.output})
    pasts = [inputs[name] for name in found.pasts]
    has_pasts = all(is_growing_cache(x) and len(x.type.tensor_type.shape.dim) == 4 for x in pasts)
    has_ends = TOKENS in inputs and LOGITS in found.outputs
    return found if has_ends and has_pasts and len(pasts) == len(found.presents) > 0 else None
