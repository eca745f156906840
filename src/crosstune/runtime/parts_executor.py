"""Runs a model whose graph is cut into native parts and parts for ONNX Runtime."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from ..dtypes import NUMERIC
from ..errors import UsageError
from . import cpu, formulas, samples
from .artifact import ArtifactReader, part_folder
from .model import Executor, Model
from .native_executor import native_model
from .parts import Part, Pipeline, stored_graph
from .signature import Signature

_MOST_CACHED_SHAPES = 2048


class PartsExecutor(Executor):
    def __init__(
        self, artifact: ArtifactReader, threads: int | None, streams: int, shared: bool | None
    ) -> None:
        manifest = artifact.manifest
        inputs = manifest["variants"][0]["inputs"]
        defaults = {x["name"]: samples.decode(x["sample"]) for x in inputs if "optional" in x}
        super().__init__(
            Signature(manifest["variants"], formulas.taken_shapes(manifest), defaults),
            threads or min(manifest["threads"] * streams, cpu.usable_cores()),
        )
        # ONNX Runtime checks what is no tensor of numbers, and the shape of a cache that grows.
        self._sized = [x["name"] for x in inputs if "unchecked" not in x]
        check = partial(_check_shapes, manifest, self._sized)
        self._check_shapes = lru_cache(_MOST_CACHED_SHAPES)(check)
        parts, is_alone = [], len(artifact.parts) == 1
        for number, entry in enumerate(artifact.parts):
            native, graph = None, None
            if entry["graph"]:
                graph_threads = 1 if entry["threads"] < manifest["threads"] else self.threads
                graph = stored_graph(artifact, part_folder(number), graph_threads, shared, is_alone)
            if entry["native"]:
                native = native_model(artifact.native_part(number), threads, streams, shared)
            elif graph:
                graph.open()
            parts.append(Part(entry["inputs"], entry["outputs"], native, graph))
        self.pipeline = Pipeline(parts)

    def run(self, values: Sequence[Any], wanted: Sequence[int]) -> list[Any]:
        signature = self.signature
        feed = {
            spec.name: signature.array(place, value) if spec.dtype in NUMERIC else value
            for place, (spec, value) in enumerate(zip(signature.inputs, values, strict=True))
        }
        self._check_shapes(*[feed[name].shape for name in self._sized])
        results = self.pipeline.run(feed)
        names = [signature.outputs[place].name for place in wanted]
        return [copy.deepcopy(feed[name]) if name in feed else results[name] for name in names]


def _check_shapes(manifest: Mapping[str, Any], names: list[str], *shapes: tuple[int, ...]) -> None:
    given = dict(zip(names, shapes, strict=True))
    if formulas.shapes_for(manifest, given) is None:
        has = ", ".join(f"{name!r} has shape {shape}" for name, shape in given.items())
        raise UsageError(
            f"Input {has}, but the model takes {formulas.describe(manifest)}. Keep to that, or "
            "tune it again with other sizes in --shape."
        )


def pipeline_of(model: Model) -> Pipeline:
    """Returns the parts of a model whose `is_in_parts` is true."""
    assert isinstance(model.executor, PartsExecutor)
    return model.executor.pipeline
