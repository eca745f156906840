"""Decides which nodes can be native, by converting each. It goes on past those that cannot."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import onnx

from crosstune.dtypes import NUMERIC
from crosstune.frontend.conversion import Conversion, NeedsFixedSizes, input_tensor, is_float64
from crosstune.frontend.operators.stretching import Stretcher
from crosstune.frontend.operators.tensor import Tensor
from crosstune.frontend.refusal import Refusal, Unsupported
from crosstune.frontend.support import operator_fault, refusal
from crosstune.frontend.walks import following
from crosstune.kernel.types import Shape
from crosstune.partition.extents import Extents, Seen
from crosstune.partition.graph_files import WholeGraph
from crosstune.partition.tracing import Trace
from crosstune.runtime.formulas import extent_of

_MOST_ATTEMPTS = 12
_OPAQUE = "it reads what is not a tensor of numbers with a steady rank"
_CANNOT_CROSS = "native code gives no sequence and no float64"


class Assignment(NamedTuple):
    reasons: dict[int, str]  # Why each node that cannot be native cannot.
    copied: set[int]  # Nodes that read only weights and shapes. Each part has its own.
    shapes: dict[str, Shape]  # Of the values that native code can read or write.


def assign(whole: WholeGraph, trace: Trace) -> Assignment:
    """It starts over when it learns of a size that the model needs narrower."""
    limits: dict[Seen, range] = {}
    barred: dict[int, str] = {}
    attempt = 0
    while True:
        attempt += 1
        walk = _Walk(whole, trace, limits)
        if narrower := walk.convert(barred, may_narrow=attempt < _MOST_ATTEMPTS):
            limits |= narrower
        elif stuck := walk.stuck():
            barred |= dict.fromkeys(stuck, _CANNOT_CROSS)
        else:
            return walk.assignment()


def dtype_of(trace: Trace, name: str) -> str | None:
    """None for what is no tensor."""
    if kind := trace.tensor_type(name):
        return str(onnx.helper.tensor_dtype_to_np_dtype(kind.tensor_type.elem_type).name)
    return None


class _Walk:
    def __init__(self, whole: WholeGraph, trace: Trace, limits: Mapping[Seen, range]) -> None:
        source, self._whole, self._trace = whole.source, whole, trace
        self._conversion = Conversion(whole.model, source.path.parent, source.name)
        self._extents, self._reasons, self._opaque = Extents(limits), dict[int, str](), set[str]()
        shapes = [x.shape for x in source.inputs]
        if ranges := source.ranges:
            seen = {
                dim: tuple(feed[x.name].shape[axis] for feed in trace.feeds)
                for x, dims in zip(source.inputs, ranges.dims, strict=True)
                for axis, dim in enumerate(dims)
            }
            pairs = zip(ranges.names, ranges.values, strict=True)
            sizes = {name: self._extents.declare(seen[name], values) for name, values in pairs}
            if ranges.broadcasts:
                self._conversion.stretcher = Stretcher(sizes, ranges.broadcasts)
            shapes = [tuple(extent_of(dim, sizes) for dim in dims) for dims in ranges.dims]
        for spec, shape in zip(source.inputs, shapes, strict=True):
            self._enter(spec.name, shape, spec.dtype)

    def _enter(self, name: str, shape: Shape | None, dtype: str | None) -> None:
        """A value that comes from outside the native code."""
        try:
            if shape is None or dtype not in NUMERIC:
                raise Refusal
            self._conversion.values[name] = input_tensor(0, shape, str(dtype))
        except Refusal:
            self._opaque.add(name)

    def convert(self, barred: Mapping[int, str], may_narrow: bool) -> dict[Seen, range]:
        """It stops at the first limit that would let a node be converted, and gives that."""
        for number, node in enumerate(self._whole.nodes):
            try:
                if number in barred:
                    raise Unsupported(barred[number])
                if self._opaque.intersection(self._whole.reads[number]):
                    fault = operator_fault(node)
                    raise refusal("", {fault: []}) if fault else Unsupported(_OPAQUE)
                self._conversion.add(node)
            except Unsupported as error:
                constraint = error.constraint if isinstance(error, NeedsFixedSizes) else None
                if may_narrow and constraint and (limit := self._extents.narrowed(constraint)):
                    return limit
                self._reasons[number] = error.reason
                for name in filter(None, node.output):
                    seen = self._trace.shapes.get(name)
                    shape = self._extents.shape(seen) if seen else None
                    self._enter(name, shape, dtype_of(self._trace, name))
            for name in node.output:
                if isinstance(value := self._conversion.values.get(name), Tensor):
                    self._extents.note(value.shape)
        return {}

    def _copied(self) -> set[int]:
        nodes = self._whole.nodes
        handed_over = (name for number in self._reasons for name in nodes[number].output)
        varying = following(nodes, [*(x.name for x in self._whole.source.inputs), *handed_over])
        return {n for n, node in enumerate(nodes) if varying.isdisjoint(filter(None, node.output))}

    def stuck(self) -> set[int]:
        """The native nodes whose results are needed outside, but cannot leave native code."""
        whole, copied = self._whole, self._copied()
        pending = [*whole.source.output_names, *(x for n in self._reasons for x in whole.reads[n])]
        found = set()
        while pending:
            number = whole.makers.get(name := pending.pop())
            if number is None or number in self._reasons or number in copied or number in found:
                continue
            if not isinstance(value := self._conversion[name], Tensor) or is_float64(value):
                found.add(number)
                pending += whole.reads[number]
        return found

    def assignment(self) -> Assignment:
        values = self._conversion.values.items()
        shapes = {name: x.shape for name, x in values if isinstance(x, Tensor)}
        return Assignment(self._reasons, self._copied(), shapes)
