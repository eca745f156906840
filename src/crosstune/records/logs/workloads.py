"""Kernels from the little that a log says about its workloads."""

from __future__ import annotations

import functools
import json
import math
from typing import Any

from crosstune.kernel.types import Attribute, Kernel, Operand, Shape
from crosstune.records.logs.values import whole, wholes

# The first of these words that occurs in a workload's names gives its operator.
_KINDS = (
    ("depthwise", "depthwise"),
    ("conv", "conv"),
    *((word, "matmul") for word in ("matmul", "dense", "gemm", "_mm")),
    ("pool", "pool"),
    ("softmax", "softmax"),
    *((word, "reduce") for word in ("reduc", "_red", "sum", "mean", "norm")),
    *((word, "elementwise") for word in ("relu", "t_add", "t_mul")),
)


def _kind(names: str) -> str:
    return next((kind for word, kind in _KINDS if word in names.lower()), "unknown")


def _kernel(op: str, shapes: list[Shape], depth: int = 0, **attrs: Attribute) -> Kernel:
    """`shapes` ends with the output's, and `depth` is the products in one of its elements."""
    if any(extent < 0 for shape in shapes for extent in shape):
        raise ValueError("its workload has a negative extent")
    *inputs, output = map(Operand.dense, shapes)
    flops = 2 * depth * math.prod(output.shape)
    return Kernel(op, tuple(inputs), output, tuple(sorted(attrs.items())), flops=flops)


def _conv(op: str, image: Shape, filters: int, window: Shape, stride: Any, pad: Any) -> Kernel:
    """An NCHW convolution. Logs of one layer give its padding as a number or as a word."""
    strides = wholes(stride if isinstance(stride, list) else [stride] * 2)
    if pad in ("SAME", "VALID"):
        pad = [(taps - 1) // 2 * (pad == "SAME") for taps in window]
    pads = wholes(pad if isinstance(pad, list) else [pad] * 2)[:2]
    images, channels, *sizes = image
    axes = zip(sizes, window, strides, pads, strict=True)
    outputs = [(size + 2 * before - taps) // step + 1 for size, taps, step, before in axes]
    depth, loops = (1, "ngyxrs") if op == "depthwise" else (channels, "nfyxcrs")
    shapes = [(images, *sizes, channels), (*window, depth, filters), (images, *outputs, filters)]
    settings = {"window": window, "strides": strides, "pads": pads}
    return _kernel(op, shapes, depth * math.prod(window), loops=loops, **settings)


def _numbers(value: Any) -> list[int]:
    if isinstance(value, list):
        return [number for item in value for number in _numbers(item)]
    return [whole(value)] if type(value) is int and value > 0 else []


@functools.lru_cache(maxsize=1 << 12)
def from_ansor_key(key: str) -> Kernel:
    """The key is a function's name or a hash, and then its arguments, as JSON."""
    name, *args = json.loads(key)
    match name, args:
        case "conv2d_layer", [n, c, h, w, f, r, s, int(stride), pad]:  # The Roller artifact's.
            return _conv("conv", wholes([n, c, h, w]), whole(f), wholes([r, s]), stride, pad)
        case "conv2d_layer", [n, h, w, f, c, r, s, list(stride), pad]:  # TVM's tutorial's.
            return _conv("conv", wholes([n, c, h, w]), whole(f), wholes([r, s]), stride, pad)
        case "depthwise_conv2d_layer", [n, c, h, w, r, s, stride, pad]:
            return _conv("depthwise", wholes([n, c, h, w]), whole(c), wholes([r, s]), stride, pad)
        case "matmul_layer", [int(m), int(k), int(n)]:
            return _kernel("matmul", [(m, k), (k, n), (m, n)], k, loops="nfc")
    return _kernel(_kind(name), [tuple(_numbers(args))], workload=json.dumps([name, *args]))


@functools.lru_cache(maxsize=1 << 12)
def from_metaschedule(blocks: tuple[str, ...], tensors: tuple[tuple[str, Shape], ...]) -> Kernel:
    """From a record alone: a workload's index means something only within its own database."""
    names, shapes = " ".join(blocks), [shape for _, shape in tensors] or [()]
    op, dtypes = _kind(names), " ".join(dtype for dtype, _ in tensors)
    attrs: dict[str, Attribute] = {"workload": f"{names}: {dtypes}"}
    depth = 0
    if op == "conv" and "nchw" in names and [len(s) for s in shapes[:2] + shapes[-1:]] == [4] * 3:
        (_, _, *sizes), weight, (_, _, *outputs) = *shapes[:2], shapes[-1]
        # Strides are not logged, but the sizes before and after give them away.
        strides = tuple(max(1, round(a / b)) for a, b in zip(sizes, outputs, strict=True))
        attrs |= {"loops": "nfyxcrs", "window": weight[2:], "strides": strides}
        depth = math.prod(weight[1:])
    elif op == "matmul" and len(shapes) > 2 and shapes[0] and len(shapes[-1]) in (2, 3):
        attrs["loops"], depth = "gnfc"[3 - len(shapes[-1]) :], shapes[0][-1]
    return _kernel(op, shapes, depth, **attrs)
