"""Gives a network's layers their precisions, and its tensors the types that follow from those.

A layer is a call that multiplies matrices. A tensor is stored in a half type if the layers that
multiply it all have that type. Any other stays float32, such as the sum that goes into a norm.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from crosstune.arithmetic import round_up
from crosstune.arrays import Array
from crosstune.dtypes import HALVES, storage_of
from crosstune.graph.network import KernelCall, Network, misalignment
from crosstune.graph.ops import inverse
from crosstune.graph.views import Buffer, View, collapse
from crosstune.kernel.geometry import factors, is_window
from crosstune.kernel.types import Kernel, Step
from crosstune.rounding import stored

Precisions = Mapping[int, str]  # By the number of a layer's call. Any other is float32.

_LINE = 8  # Elements that are copied together.
_DEPTH_AXES = {"matmul": 1, "conv": 3, "attention": 0}  # Before the columns of the second factor.


def layers_of(network: Network) -> list[int]:
    """Those that may be narrowed."""
    kernels = (call.kernel for call in network.calls)
    return [n for n, k in enumerate(kernels) if factors(k) and "exact" not in dict(k.attrs)]


def narrowed(network: Network, precision: str) -> Network:
    """With every layer in that precision."""
    return Narrower(network)(dict.fromkeys(layers_of(network), precision))


class Narrower:
    """It converts each weight once, however many mixes it is asked for."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._weights: dict[tuple[View, str, int], View] = {}

    def __call__(self, precisions: Precisions) -> Network:
        if all(precision == "float32" for precision in precisions.values()):
            return self._network
        buffers = {
            buffer: (replace(buffer, size_bytes=buffer.size_bytes // 2), dtype)
            for buffer, dtype in self._half_types(precisions).items()
        }

        def retyped(view: View) -> View:
            buffer, dtype = buffers.get(view.buffer, (view.buffer, view.dtype))
            return replace(view, buffer=buffer, dtype=dtype)

        calls: list[KernelCall] = []
        copies: dict[tuple[View, str], View] = {}
        for number, call in enumerate(self._network.calls):
            inputs, precision = list(map(retyped, call.inputs)), precisions.get(number, "float32")
            dtype = storage_of(precision)
            for n, x in enumerate(inputs[: factors(call.kernel) * (precision != "float32")]):
                if x.buffer.kind == "constant":
                    inputs[n] = self._weight(x, dtype, _DEPTH_AXES[call.kernel.op] * (n == 1))
                elif x.dtype != dtype and x.shape[-1] % _LINE == 0:
                    # With shorter lines a layer reads single elements anyway, and converts those.
                    if (x, dtype) not in copies:
                        copies[x, dtype] = _copy(x, dtype, calls)
                    inputs[n] = copies[x, dtype]
            calls.append(_with_views(call, inputs, retyped(call.output), precision))
        return replace(self._network, calls=tuple(calls))

    def _half_types(self, precisions: Precisions) -> dict[Buffer, str]:
        """A pooling or a depthwise convolution asks for its input in its output's type."""
        wanted: dict[Buffer, set[str]] = defaultdict(set)
        for number, call in reversed(list(enumerate(self._network.calls))):
            for x in call.inputs[: factors(call.kernel)]:
                wanted[x.buffer].add(storage_of(precisions.get(number, "float32")))
            if is_window(call.kernel):
                exact = "exact" in dict(call.kernel.attrs)
                wanted[call.inputs[0].buffer] |= (
                    {"float32"} if exact else wanted[call.output.buffer]
                )
            if call.kernel.op == "generic":
                for x in (call.output, *call.inputs):
                    wanted[x.buffer].add("float32")
        return {
            buffer: dtype
            for buffer, types in wanted.items()
            if buffer.kind == "arena" and len(types) == 1 and (dtype := min(types)) in HALVES
        }

    def _weight(self, view: View, dtype: str, depth_axes: int) -> View:
        """Each column's depth goes into one line, which is how tensor cores read it best."""
        if (key := (view, dtype, depth_axes)) not in self._weights:
            *order, last = range(len(view.shape))
            order.insert(last - depth_axes, last)
            values = stored(view.distinct().transposed(order).constant_values(), dtype)
            lines = _in_lines(values, len(order) - max(depth_axes, 1), dtype)
            self._weights[key] = lines.transposed(inverse(order)).broadcast(view.shape)
        return self._weights[key]


def _in_lines(values: Array, first_axis: int, dtype: str) -> View:
    """A constant whose axes from `first_axis` on are one line, padded to whole copies."""
    lead, length = values.shape[:first_axis], math.prod(values.shape[first_axis:])
    lines = np.zeros((*lead, round_up(length, _LINE)), values.dtype)
    lines[..., :length] = values.reshape(*lead, length)
    whole = View.whole("constant", lines.shape, dtype, value=lines)
    view = whole.sliced(len(lead), range(length)).reshaped(values.shape)
    assert view
    return view


def _copy(view: View, dtype: str, calls: list[KernelCall]) -> View:
    """Adds the call that makes a dense copy of that type."""
    source = view.distinct()
    copy = View.whole("arena", source.shape, dtype)
    (x, y), _ = collapse([source.squeezed(), copy.squeezed()], [range(len(copy.squeezed().shape))])
    attrs = ("axes", ()), ("shape", y.shape)
    kernel = Kernel("rows", (), y.operand, attrs, (Step("input"),))
    calls.append(_with_views(KernelCall(kernel, (), y), [x], y, "float32"))
    return copy.broadcast(view.shape)


def _with_views(
    call: KernelCall, inputs: Sequence[View], output: View, precision: str
) -> KernelCall:
    attrs = dict(call.kernel.attrs) | misalignment(inputs, output)
    attrs |= {} if precision == "float32" else {"precision": precision}
    kernel = replace(
        call.kernel,
        inputs=tuple(x.operand for x in inputs),
        output=output.operand,
        attrs=tuple(sorted(attrs.items())),
    )
    return replace(call, kernel=kernel, inputs=tuple(inputs), output=output)
