"""Keeps converted graphs in the build cache, as JSON.

An entry is keyed by the content of the model's files, since converters read weights. It holds no
copy of a large weight: a constant that is a view of one says where in that weight it lies.
"""

from __future__ import annotations

import base64
import contextlib
import ctypes
import functools
import hashlib
import json
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import onnx
from numpy.lib.array_utils import byte_bounds

from crosstune.arrays import Array
from crosstune.frontend.conversion import Conversion
from crosstune.frontend.operators.tensor import Tensor
from crosstune.frontend.source import Source
from crosstune.frontend.walks import nested_nodes
from crosstune.frontend.weights import external_files, stored_tensors
from crosstune.graph.nodes import Graph, Node
from crosstune.records import cache, plain_data
from crosstune.sizes import Span

_MAX_BYTES_PER_NODE = 1 << 19  # With more weights, hashing them takes longer than converting.
_MAX_COMPUTED_BYTES = 1 << 24  # Of the constants that an entry has to hold itself.
_SETTLED_S = 2.0  # The coarsest step of a file system's clock.

_Notes = TypeVar("_Notes")


class _StoredArray(NamedTuple):
    weight: str | None  # The initializer whose memory it is a view of.
    content: str  # Or else the memory itself, in base 64.
    offset_bytes: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str


_CLASSES = _StoredArray, Span


def cached_conversion(
    source: Source,
    model: onnx.ModelProto,
    conversion: Conversion,
    convert: Callable[[], tuple[Graph, _Notes]],
    purpose: str,
) -> tuple[Graph, _Notes]:
    """Returns what `convert` does: a graph, and any plain data about it.

    `conversion` has only the inputs so far, and `convert` adds the nodes of the skeleton `model`
    to it. `purpose` tells this caller's `convert` from any other.
    """
    if not (key := _key(source, model, purpose)):
        return convert()
    if entry := cache.read(key):
        return _decoded(plain_data.decode(json.loads(entry), _CLASSES), conversion)
    graph, notes = convert()
    with contextlib.suppress(plain_data.NotPlain):
        data = plain_data.encode((*_encoded(graph, _weights(model, conversion)), notes), _CLASSES)
        if key == _key(source, model, purpose):  # The weights were not replaced meanwhile.
            cache.write(key, json.dumps(data).encode())
    return graph, notes


def content_key(source: Source, model: onnx.ModelProto) -> str:
    """Returns a hash of the model's graph, weights and shapes. `model` is its skeleton."""
    digests = map(_digest, _weight_files(source, model))
    shapes = source.inputs, source.output_names, source.ranges
    return cache.key_for(shapes, model.SerializeToString(), *digests)


def _weight_files(source: Source, model: onnx.ModelProto) -> list[Path]:
    return [source.path.parent / name for name in external_files(model, source.name)]


def _key(source: Source, model: onnx.ModelProto, purpose: str) -> str | None:
    """Returns None if the model is not worth caching, or its weights cannot be read."""
    with contextlib.suppress(OSError):
        size_bytes = sum(path.stat().st_size for path in _weight_files(source, model))
        if size_bytes <= _MAX_BYTES_PER_NODE * len(model.graph.node):
            return cache.key_for(purpose, content_key(source, model))
    return None


def _digest(path: Path) -> bytes:
    """Hashes a file, once in a process unless it has changed or is too new for that to show."""
    status = path.stat()
    is_settled = time.time() - status.st_ctime > _SETTLED_S
    stamp = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return _digest_at(path, stamp if is_settled else object())


@functools.lru_cache(maxsize=256)
def _digest_at(path: Path, stamp: object) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _weights(model: onnx.ModelProto, conversion: Conversion) -> dict[str, tuple[int, int]]:
    """Returns the addresses at which each large weight that was loaded starts and ends."""
    definitions = Counter(tensor.name for tensor in stored_tensors(model.graph))
    definitions.update(name for node in nested_nodes(model.graph.node) for name in node.output)
    large = (x.name for x in model.graph.initializer if x.data_location == x.EXTERNAL)
    loaded = {name: conversion.values.get(name) for name in large if definitions[name] == 1}
    return {
        name: byte_bounds(x.value)
        for name, x in loaded.items()
        if isinstance(x, Tensor) and x.is_constant and x.value.flags.c_contiguous
    }


def _encoded(graph: Graph, weights: dict[str, tuple[int, int]]) -> tuple[Any, ...]:
    """Returns the nodes, the outputs and the probes, with numbers in place of nodes."""
    computed_bytes = 0

    def stored(array: Array) -> _StoredArray:
        nonlocal computed_bytes
        low, high = byte_bounds(array) if array.size else (array.ctypes.data,) * 2
        layout = array.shape, array.strides, array.dtype.name
        for name, (start, end) in weights.items():
            if start <= low < high <= end:
                return _StoredArray(name, "", array.ctypes.data - start, *layout)
        computed_bytes += high - low
        is_numbers = array.dtype.kind in "biufV" and array.dtype.isnative
        if computed_bytes > _MAX_COMPUTED_BYTES or not is_numbers:
            raise plain_data.NotPlain
        content = base64.b64encode(ctypes.string_at(low, high - low)).decode()
        return _StoredArray(None, content, array.ctypes.data - low, *layout)

    numbers, rows = Graph([*graph.outputs, *graph.probes.values()]).position, []
    for node in numbers:
        attrs = {k: stored(x) if isinstance(x, np.ndarray) else x for k, x in node.attrs.items()}
        rows.append((node.op, [numbers[arg] for arg in node.args], node.shape, node.dtype, attrs))
    probes = {name: numbers[node] for name, node in graph.probes.items()}
    return rows, [numbers[node] for node in graph.outputs], probes


def _decoded(data: Any, conversion: Conversion) -> tuple[Graph, Any]:
    def array(x: _StoredArray) -> Array:
        memory: Any = bytearray(base64.b64decode(x.content))
        if x.weight is not None:
            weight = conversion[x.weight]
            assert isinstance(weight, Tensor)
            memory = weight.value.reshape(-1).view(np.uint8)
        return np.ndarray(x.shape, x.dtype, memory, x.offset_bytes, x.strides)

    rows, outputs, probes, notes = data
    nodes: list[Node] = []
    for op, args, shape, dtype, stored in rows:
        attrs = {k: array(x) if isinstance(x, _StoredArray) else x for k, x in stored.items()}
        nodes.append(Node(op, tuple(nodes[number] for number in args), shape, dtype, attrs))
    graph = Graph([nodes[x] for x in outputs], {name: nodes[x] for name, x in probes.items()})
    return graph, notes
