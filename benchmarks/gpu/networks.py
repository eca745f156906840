"""Imported networks as small data, so that a machine without TVM or ONNX can build them.

A large weight travels as its mean and spread, and is drawn anew from a seed.
"""

from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from crosstune.graph.network import KernelCall, Network
from crosstune.graph.views import Buffer, View
from crosstune.kernel import reference
from crosstune.records import codec

_MOST_KEPT = 256  # Floats of one weight.


class Portable(NamedTuple):
    source: SimpleNamespace  # What an artifact needs of a `Source`.
    network: Network
    inputs: dict[str, np.ndarray]


def _encode_array(value: np.ndarray | None) -> dict | None:
    if value is None:
        return None
    about = {"shape": value.shape, "dtype": value.dtype.name}
    if value.size <= _MOST_KEPT or value.dtype != np.float32:
        return about | {"values": value.ravel().tolist()}
    return about | {"mean": float(value.mean()), "spread": float(value.std())}


def _decode_array(data: dict | None, rng: np.random.Generator) -> np.ndarray | None:
    if data is None:
        return None
    if "values" in data:
        return np.array(data["values"], data["dtype"]).reshape(data["shape"])
    return data["mean"] + data["spread"] * rng.standard_normal(data["shape"], np.float32)


def encode(source, network: Network, inputs: dict[str, np.ndarray]) -> dict:
    views = [view for call in network.calls for view in (call.output, *call.inputs)]
    buffers = {buffer: n for n, buffer in enumerate(dict.fromkeys(x.buffer for x in views))}
    kernels = list(network.kernels)
    return {
        "name": source.name,
        "inputs": {name: _encode_array(value) for name, value in inputs.items()},
        "outputs": dict(zip(source.output_names, network.outputs, strict=True)),
        "buffers": [(x.kind, x.size_bytes, x.number, _encode_array(x.value)) for x in buffers],
        "kernels": list(map(codec.encode_kernel, kernels)),
        "calls": [
            (
                kernels.index(call.kernel),
                [
                    (buffers[x.buffer], x.shape, x.strides, x.dtype, x.offset)
                    for x in (call.output, *call.inputs)
                ],
                call.index_sources,
            )
            for call in network.calls
        ],
    }


def decode(data: dict) -> Portable:
    rng = np.random.default_rng(0)
    inputs = {name: _decode_array(value, rng) for name, value in data["inputs"].items()}
    buffers = [Buffer(*about, _decode_array(value, rng)) for *about, value in data["buffers"]]
    kernels, calls = list(map(codec.decode_kernel, data["kernels"])), []
    for number, views, sources in data["calls"]:
        output, *operands = (
            View(buffers[buffer], tuple(shape), tuple(strides), dtype, offset)
            for buffer, shape, strides, dtype, offset in views
        )
        calls.append(KernelCall(kernels[number], tuple(operands), output, tuple(sources)))
    outputs = tuple((tuple(shape), dtype) for shape, dtype in data["outputs"].values())
    specs = [
        SimpleNamespace(name=name, shape=value.shape, dtype=value.dtype.name, fixed=None)
        for name, value in inputs.items()
    ]
    source = SimpleNamespace(name=data["name"], inputs=specs, output_names=list(data["outputs"]))
    return Portable(source, Network(tuple(calls), outputs), inputs)


def outputs_by_numpy(model: Portable) -> list[np.ndarray]:
    results = [np.empty(shape, dtype) for shape, dtype in model.network.outputs]
    given = {"input": list(model.inputs.values()), "output": results}
    memory: dict[Buffer, np.ndarray] = {}

    def array(view: View) -> np.ndarray:
        if (buffer := view.buffer) not in memory:
            whole = given[buffer.kind][buffer.number] if buffer.kind in given else buffer.value
            memory[buffer] = np.empty(buffer.size_bytes, np.uint8) if whole is None else whole
        flat = memory[buffer].reshape(-1).view(view.dtype)[view.offset :]
        return as_strided(flat, view.shape, [stride * flat.itemsize for stride in view.strides])

    for call in model.network.calls:
        array(call.output)[...] = reference.compute(call.kernel, list(map(array, call.inputs)))
    return results
