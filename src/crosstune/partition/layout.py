"""The files of a model's pieces, and what reaches each of them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import onnx

from crosstune.errors import ArtifactError, UsageError
from crosstune.frontend.importer import within_its_limits
from crosstune.frontend.skeleton import read_skeleton
from crosstune.frontend.source import Source, TensorSpec
from crosstune.frontend.support import is_growing_cache, precision_of
from crosstune.partition.assignment import Assignment, dtype_of
from crosstune.partition.extents import ranges_of
from crosstune.partition.feeds import Feed
from crosstune.partition.graph_files import GraphFile, WholeGraph
from crosstune.partition.pieces import Piece, crossings, handed_over
from crosstune.partition.tracing import Trace
from crosstune.runtime.parts import Part, Pipeline

# Below this, waking ONNX Runtime's threads takes longer than they save.
_LEAST_PARALLEL_S = 5e-4


class Layout:
    def __init__(
        self, whole: WholeGraph, trace: Trace, assignment: Assignment, folder: Path, threads: int
    ) -> None:
        self.whole, self.trace, self._shapes = whole, trace, assignment.shapes
        self._folders, self.threads = (folder / str(n) for n in itertools.count()), threads
        self._files: dict[tuple[tuple[int, ...], tuple[str, ...]], GraphFile] = {}
        self.unchecked = {x.name for x in whole.model.graph.input if is_growing_cache(x)}
        self.unchecked.update(x.name for x in whole.source.inputs if not x.is_numeric)

    def passable(self, pieces: list[Piece]) -> list[Piece]:
        """Only tensors pass between pieces, so what lies in the way of others is handed over."""
        for number, names in enumerate(crossings(self.whole, pieces)):
            nodes = (node for piece in pieces[number + 1 :] for node in piece.nodes)
            later = {name for node in nodes for name in self.whole.reads[node]}
            if any(name in later and not self.trace.tensor_type(name) for name in names):
                blocking = next(x for x in pieces[number:] if x.is_native)
                reason = "a sequence, a map or an optional has to pass it"
                return self.passable(handed_over(pieces, blocking, reason))
        return pieces

    def files(self, pieces: Sequence[Piece]) -> list[GraphFile]:
        given, files = dict[str, onnx.TypeProto](), []
        for piece, outputs in zip(pieces, crossings(self.whole, pieces), strict=True):
            outputs = outputs or list(self.whole.source.output_names)  # They are all inputs.
            types = {x: kind for x in outputs if (kind := self._type(x))}
            if (key := (piece.nodes, tuple(outputs))) not in self._files:
                self._files[key] = self.whole.write(next(self._folders), outputs, given, types)
            files.append(self._files[key])
            given |= types
        return files

    @functools.cached_property
    def _inferred(self) -> dict[str, onnx.TypeProto]:
        graph = onnx.shape_inference.infer_shapes(self.whole.model).graph
        return {x.name: x.type for x in (*graph.value_info, *graph.output)}

    def _type(self, name: str) -> onnx.TypeProto | None:
        """With what the whole graph says of its shape, which a Scan or an optimiser may need."""
        if (kind := self.trace.tensor_type(name)) and (known := self._inferred.get(name)):
            is_same = known.tensor_type.elem_type == kind.tensor_type.elem_type
            return known if is_same else kind
        return kind

    def time_s(self, piece: Piece) -> float:
        """In ONNX Runtime, without its optimiser."""
        return sum(self.trace.times_s[number] for number in piece.nodes)

    def threads_for(self, piece: Piece, is_alone: bool) -> int:
        return self.threads if is_alone or self.time_s(piece) > _LEAST_PARALLEL_S else 1

    def reached(self, pieces: Sequence[Piece], feeds: Iterable[Feed]) -> Iterator[Feed]:
        """For each feed, the values on their way to the native pieces, by ONNX Runtime."""
        count = max(number for number, piece in enumerate(pieces) if piece.is_native)
        return map(self._in_onnxruntime(pieces, count).run, feeds)

    def runnable(self, pieces: list[Piece]) -> list[Piece]:
        """All is handed over if ONNX Runtime cannot run its own pieces apart from the others."""
        try:
            if len(pieces) > 1:
                last = max(number for number, piece in enumerate(pieces) if not piece.is_native)
                self._in_onnxruntime(pieces, last + 1).run(self.trace.feeds[0])
        except (ArtifactError, UsageError):
            for piece in [x for x in pieces if x.is_native]:
                pieces = handed_over(pieces, piece, "ONNX Runtime cannot run the rest without it")
        return pieces

    def _in_onnxruntime(self, pieces: Sequence[Piece], count: int) -> Pipeline:
        """Of the first ones."""
        files = self.files(pieces)[:count]
        parts = (Part(x.inputs, x.outputs, None, x.runner(self.threads, False)) for x in files)
        return Pipeline(list(parts))

    def source(self, file: GraphFile) -> Source:
        """A native piece as a model of its own."""
        name, shapes = self.whole.source.name, [self._shapes[x] for x in file.inputs]
        specs = (TensorSpec(x, self._shapes[x], str(dtype_of(self.trace, x))) for x in file.inputs)
        precision = precision_of(read_skeleton(file.path, name).graph)
        source = Source(name, file.path, tuple(specs), tuple(file.outputs), precision)
        if ranges := ranges_of(shapes):
            source = within_its_limits(source.with_ranges(ranges))
        if source.refusal:
            raise source.refusal
        return source

    def takes_every_call(self, part: Source) -> bool:
        """Whether a native piece reads only the model's inputs, at all of their sizes."""

        def taken(source: Source) -> dict[str, object]:
            shapes = source.ranges.taken if source.ranges else [x.shape for x in source.inputs]
            return {x.name: shape for x, shape in zip(source.inputs, shapes, strict=True)}

        own = taken(part)
        return own.items() <= taken(self.whole.source).items() and self.unchecked.isdisjoint(own)
