"""Runs a whole model in ONNX Runtime, where that was faster than its native code."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..arrays import Array
from . import dlpack
from .artifact import ArtifactReader
from .model import Executor, Model
from .native_executor import NativeExecutor
from .parts import stored_graph


class FallbackExecutor(Executor):
    """It keeps the native code open too, so that both runtimes take the same calls."""

    def __init__(
        self, artifact: ArtifactReader, threads: int | None, streams: int, shared: bool | None
    ) -> None:
        self.native = NativeExecutor(artifact, threads, streams, shared)
        super().__init__(self.native.signature, self.native.threads)
        self._graph = stored_graph(artifact, "", self.threads, shared, is_alone=True)
        read = {x.name for x in self._graph.open().get_inputs()}
        self._places = {x.name: n for n, x in enumerate(self.signature.inputs) if x.name in read}

    def run(self, values: Sequence[Any], wanted: Sequence[int]) -> list[Any]:
        if self.signature.takes_cuda_tensors and any(map(dlpack.is_foreign, values)):
            return self.native.run(values, wanted)  # ONNX Runtime would run on the CPU.
        inputs = self.signature.arrays(values)
        self.native.prepare(inputs)  # It refuses shapes that the model was not tuned for.
        outputs = self._graph({name: inputs[place] for name, place in self._places.items()})
        return [outputs[place] for place in wanted]

    def probe(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        return self.native.probe(feed)


def without_fallback(model: Model) -> Model:
    """Returns a model that runs the native code even if ONNX Runtime would run in its place."""
    if isinstance(model.executor, FallbackExecutor):
        return Model(model.executor.native, model.manifest)
    return model
