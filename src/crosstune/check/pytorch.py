"""Compares an ONNX export with the PyTorch model that it came from."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from crosstune.arrays import Array, resized
from crosstune.check.cases import GIVEN, Case, kind_of
from crosstune.check.inputs import sample_inputs
from crosstune.check.reference import Feed, Reference
from crosstune.check.verdict import require_faithful
from crosstune.errors import MismatchError, ModelError
from crosstune.frontend.pytorch.original import Original
from crosstune.frontend.skeleton import read_skeleton
from crosstune.frontend.source import Source
from crosstune.frontend.support import draws_random_numbers
from crosstune.kernel.types import Shape
from crosstune.runtime.cpu import usable_cores


class ExportComparison:
    """Runs the export in ONNX Runtime. A difference raises MismatchError."""

    def __init__(self, original: Original, export: Source) -> None:
        self._original = original
        self._export = export
        self._reference = Reference(export, usable_cores())
        self._is_random = draws_random_numbers(read_skeleton(export.path, export.name).graph.node)

    def on_examples(self) -> None:
        examples = self._original.examples
        outputs = self._original.run(examples)
        self._compare(Case(GIVEN, examples, self._reference(examples)), outputs)

    def at(self, shapes: Sequence[Shape]) -> bool:
        """Compares them on inputs of these shapes. Returns False if PyTorch cannot run any."""
        kind = kind_of(shapes)
        is_compared, failure = False, None
        for inputs in self._inputs(shapes):
            try:
                outputs = self._original.run(inputs)
            except ModelError:
                continue
            try:
                case = Case(kind, inputs, self._reference(inputs))
            except ModelError as error:
                failure = f"{error} PyTorch runs it on those {kind}."
                continue
            self._compare(case, outputs)
            is_compared = True
            if all(np.isfinite(x).all() for x in outputs):
                break
        if failure and not is_compared:
            raise MismatchError(failure)
        return is_compared

    def _inputs(self, shapes: Sequence[Shape]) -> Iterator[Feed]:
        """Noise comes first, as an example may be all zeros. The example is of the right kind."""
        source = self._at(shapes)
        yield sample_inputs(source, 0)
        yield {x.name: resized(self._original.examples[x.name], x.shape) for x in source.inputs}

    def _at(self, shapes: Sequence[Shape]) -> Source:
        pairs = zip(self._export.inputs, shapes, strict=True)
        inputs = tuple(replace(x, shape=shape) for x, shape in pairs)
        return replace(self._export, inputs=inputs, ranges=None)

    def _compare(self, case: Case, outputs: Sequence[Array]) -> None:
        source = self._at([case.inputs[x.name].shape for x in self._export.inputs])
        if len(outputs) != len(source.output_names):
            raise ModelError(
                f"{source.name}: some of its outputs are not tensors. Return tensors only."
            )
        if not self._is_random:
            whose = "PyTorch's" if case.kind == GIVEN else "in PyTorch,"
            require_faithful(source, case, outputs, whose)
