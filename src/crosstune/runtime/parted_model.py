"""The tuned models that ONNX Runtime runs a part of, or all."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from ..arrays import array_type
from ..dtypes import NUMERIC
from ..errors import UsageError
from . import cpu, formulas, samples
from .artifact import GRAPH, GRAPH_DATA, ArtifactReader, part_folder
from .model import Model, TensorInfo
from .parts import GraphRunner, Part, Pipeline

_MOST_SHAPES = 2048  # That are remembered.


def _runner(
    artifact: ArtifactReader, folder: str, threads: int, shared: bool | None, is_alone: bool
) -> GraphRunner:
    graph, data = (artifact.deferred(folder + name, shared) for name in (GRAPH, GRAPH_DATA))
    return GraphRunner(graph, data, threads, is_alone)


class PartedModel(Model):
    """Its native parts and ONNX Runtime's run in turn."""

    def __init__(
        self,
        artifact: ArtifactReader,
        threads: int | None,
        streams: int = 1,
        shared: bool | None = None,
    ) -> None:
        self._manifest = self._ranged = manifest = artifact.manifest
        inputs, outputs = (manifest["variants"][0][side] for side in ("inputs", "outputs"))
        taken = formulas.taken_shapes(manifest)
        self._inputs = [TensorInfo(x["name"], taken[x["name"]], x["dtype"]) for x in inputs]
        self._outputs = [TensorInfo(x["name"], tuple(x["shape"]), x["dtype"]) for x in outputs]
        self._output_numbers = {spec.name: number for number, spec in enumerate(self._outputs)}
        self._defaults = {x["name"]: samples.decode(x["sample"]) for x in inputs if "optional" in x}
        self._absent = {x.name: None for x in self._inputs if x.dtype.startswith("optional")}
        # ONNX Runtime checks what is no tensor of numbers, and the shape of a cache that grows.
        self._input_types = [
            array_type(x.dtype if x.dtype in NUMERIC else "object") for x in self._inputs
        ]
        self._sized = [x["name"] for x in inputs if "unchecked" not in x]
        self._taken: set[tuple[Any, ...]] = set()
        self.threads = threads or min(manifest["threads"] * streams, cpu.usable_cores())
        parts = []
        for number, entry in enumerate(artifact.parts):
            native, graph = None, None
            if entry["graph"]:
                own = 1 if entry["threads"] < manifest["threads"] else self.threads
                graph = _runner(artifact, part_folder(number), own, shared, len(artifact.parts) < 2)
            if entry["native"]:
                native = Model(artifact.native_part(number), threads, streams, shared)
            elif graph:
                graph.open()
            parts.append(Part(entry["inputs"], entry["outputs"], native, graph))
        self._pipeline = Pipeline(parts)

    @property
    def _is_on_gpu(self) -> bool:
        return False

    @property
    def shapes(self) -> list[dict[str, tuple[Any, ...]]]:
        return [{x.name: x.shape for x in self.get_inputs()}]

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        wanted = self._wanted(output_names) if output_names else range(len(self._outputs))
        feed = self._checked(input_feed)
        values, names = self._pipeline.run(feed), [self._outputs[n].name for n in wanted]
        return [copy.deepcopy(feed[name]) if name in feed else values[name] for name in names]

    def _checked(self, given: Mapping[str, Any]) -> dict[str, Any]:
        given = {**self._absent, **given} if self._absent and isinstance(given, Mapping) else given
        pairs = enumerate(zip(self._inputs, self._values(given), strict=True))
        feed = {x.name: self._array(n, y) if x.dtype in NUMERIC else y for n, (x, y) in pairs}
        if (key := tuple([feed[name].shape for name in self._sized])) not in self._taken:
            shapes = dict(zip(self._sized, key, strict=True))
            if formulas.shapes_for(self._manifest, shapes) is None:
                has = ", ".join(f"{name!r} has shape {shape}" for name, shape in shapes.items())
                raise UsageError(
                    f"Input {has}, but the model takes {formulas.describe(self._manifest)}. Keep "
                    "to that, or tune it again with other sizes in --shape."
                )
            if len(self._taken) >= _MOST_SHAPES:
                self._taken.clear()
            self._taken.add(key)
        return feed


class OutrunModel(Model):
    """All of it is native, but ONNX Runtime was faster, and so runs it where that is installed."""

    def __init__(
        self,
        artifact: ArtifactReader,
        threads: int | None,
        streams: int = 1,
        shared: bool | None = None,
    ) -> None:
        super().__init__(artifact, threads, streams, shared)
        self._graph = _runner(artifact, "", self.threads, shared, is_alone=True)
        self._read = {x.name for x in self._graph.open().get_inputs()}

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        wanted = self._wanted(output_names) if output_names else None
        inputs = [self._array(*pair) for pair in enumerate(self._values(input_feed))]
        self._prepared(inputs)  # It takes the same shapes with either runtime.
        pairs = zip(self._inputs, inputs, strict=True)
        outputs = self._graph({x.name: array for x, array in pairs if x.name in self._read})
        return outputs if wanted is None else [outputs[number] for number in wanted]
