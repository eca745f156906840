"""The check of a quantised model, one layer at a time.

One rounding that flips changes every layer after it, so two right programs drift apart. So the
reference is given our own bytes at each quantised tensor, and computes only the next one. A flip
is then one element that is one step off, and a wrong scale, zero point or sign is most of them.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper, numpy_helper

from crosstune.arrays import Array
from crosstune.check import accuracy, comparison
from crosstune.check.cases import Cases
from crosstune.check.reference import Feed, Run, open_part, part_of
from crosstune.check.widened import as_numbers
from crosstune.errors import MismatchError
from crosstune.frontend.operators.quantization import OUTPUT_SCALES
from crosstune.frontend.source import Source

_OURS = "{}:crosstune"
_NUDGE = 2e-4  # Of a scale. It moves a value that lies at a tie to either side.
_MEAN_SQUARE, _FEW_FLIPS = 0.01, 2  # In steps. They allow for roundings inside a fused kernel.
_FLOAT_ERROR, _FLOAT_SHARE = 5e-3, 0.01

Values = Mapping[str, Array]


def judge_all(
    source: Source, cases: Cases, runs: Iterable[tuple[Sequence[Array], Values] | str]
) -> None:
    """A run is its outputs and its quantised tensors, or why it failed. Raises MismatchError."""
    reference = None
    for case, run in zip(cases.cases, runs, strict=True):
        if isinstance(run, str):
            raise MismatchError(f"it fails on inputs that {cases.by} accepts ({run})")
        outputs, inner = run
        reference = reference or _Reference(source, inner, cases.by)
        ours = {**inner, **dict(zip(source.output_names, outputs, strict=True))}
        feed = {**case.inputs, **{_OURS.format(name): x for name, x in inner.items()}}
        opinions = [reference.values(feed, ours, 0)]
        if any(_faults(ours, opinions)):
            opinions += [reference.values(feed, ours, nudge) for nudge in (-_NUDGE, _NUDGE)]
        if fault := next(_faults(ours, opinions), None):
            raise MismatchError(f"on {case.kind}, {fault} of {cases.by}, from the same bytes")


def _faults(ours: Values, opinions: Sequence[Values]) -> Iterator[str]:
    for name, actual in ours.items():
        first, *_ = own = [opinion[name] for opinion in opinions]
        actual = as_numbers(actual)
        if (actual.shape, actual.dtype) != (first.shape, first.dtype):
            yield f"{name!r} is {actual.dtype} {actual.shape}, unlike that"
            continue
        with np.errstate(invalid="ignore"):
            nearest = np.clip(actual, np.min(own, axis=0), np.max(own, axis=0))
        nearest = np.asarray(np.where(np.isfinite(actual), nearest, first))
        if actual.dtype.kind == "f":
            share = comparison.outside(actual, nearest).sum() / max(actual.size, 1)
            error = accuracy.relative_error([actual], [nearest])
            if share > _FLOAT_SHARE and error > _FLOAT_ERROR:
                yield f"{name!r} has a relative error of {error:.2g} against that"
        else:
            squares = comparison.distance(actual, nearest) ** 2
            flips = _MEAN_SQUARE * actual.size + _FEW_FLIPS if actual.itemsize <= 2 else 0
            if squares.sum() > flips:
                wrong = np.count_nonzero(squares)
                yield f"{wrong} of {actual.size} values of {name!r} differ from those"


class _Reference:
    def __init__(self, source: Source, inner: Values, by: str) -> None:
        self._source = replace(
            source, output_names=tuple(dict.fromkeys([*inner, *source.output_names]))
        )
        self._inner, self._by, self._open = inner, by, functools.cache(self._opened)
        dynamic = (x for x in part_of(source).graph.node if x.op_type == "DynamicQuantizeLinear")
        self._zero_points = {
            x.output[0]: x.output[2] for x in dynamic if {*x.output[::2]} <= {*inner}
        }

    def values(self, feed: Feed, ours: Values, nudge: float) -> Values:
        found = dict(zip(self._source.output_names, self._open(nudge)(feed), strict=True))
        for name, zero in self._zero_points.items():  # If that one flips, all the bytes move.
            shifted = found[name].astype(int) + (int(ours[zero]) - int(found[zero]))
            found[name] = np.clip(shifted, 0, 255).astype(np.uint8)
        return found

    def _opened(self, nudge: float) -> Run:
        model = part_of(self._source)
        graph, nodes = model.graph, []
        for node in graph.node:
            node.input[:] = [_OURS.format(x) if x in self._inner else x for x in node.input]
            place = OUTPUT_SCALES.get(node.op_type, len(node.input))
            if nudge and any(node.input[place : place + 1]):
                scale, name = node.input[place], _OURS.format(f"{node.output[0]}:scale")
                factor = numpy_helper.from_array(np.array(1 + nudge, np.float32))
                nodes.append(helper.make_node("Constant", [], [f"{name}:by"], value=factor))
                nodes.append(helper.make_node("Mul", [scale, f"{name}:by"], [name]))
                node.input[place] = name
            nodes.append(node)
        inputs = [
            helper.make_tensor_value_info(
                _OURS.format(name), helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim
            )
            for name, x in self._inner.items()
        ]
        forced = helper.make_graph(
            nodes, "forced", [*graph.input, *inputs], graph.output, graph.initializer
        )
        model = onnx.helper.make_model(
            forced,
            opset_imports=model.opset_import,
            ir_version=model.ir_version,
            functions=model.functions,
        )
        return open_part(self._source, model, self._by)
