"""Finds the inputs whose values decide a shape or an axis, and so have to be known to compile."""

import onnx

from crosstune.frontend.walks import VALUES_READ

_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
_SECOND = """AffineGrid CenterCropPad CumProd CumSum Expand OneHot Reshape Split Squeeze Tile TopK
    Unpack Unsqueeze Upsample"""
_TABLES = "BlackmanWindow ConstantOfShape HammingWindow HannWindow MelWeightMatrix Range"
_DECIDING_SLOTS: dict[str, tuple[int, ...]] = {
    **{f"Reduce{name}": (1,) for name in _REDUCTIONS.split()},
    **dict.fromkeys(_SECOND.split(), (1,)),
    **dict.fromkeys(_TABLES.split(), (0, 1, 2, 3, 4)),
    **dict.fromkeys(("Col2Im", "DFT", "Resize", "Slice"), (1, 2, 3, 4)),
    **dict.fromkeys(("Pad", "STFT"), (1, 3)),
    "MaxUnpool": (2,),
}


def deciding_inputs(graph: onnx.GraphProto) -> dict[str, onnx.NodeProto]:
    """Each with a node that needs its value."""
    needed: dict[str, onnx.NodeProto] = {}
    for node in reversed(graph.node):
        slots = _DECIDING_SLOTS.get(node.op_type, ())
        if node.op_type == "Dropout" and any(node.input[2:]):  # It may be in training mode.
            slots = (1, 2)
        needed |= {name: node for slot, name in enumerate(node.input) if name and slot in slots}
        if reader := next((needed[name] for name in node.output if name in needed), None):
            read = node.input[: VALUES_READ.get(node.op_type)]
            needed |= dict.fromkeys(filter(None, read), reader)
    return {value.name: needed[value.name] for value in graph.input if value.name in needed}
