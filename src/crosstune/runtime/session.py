"""A tuned model behind the interface of ONNX Runtime's `InferenceSession`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..arrays import array_type
from ..errors import UsageError
from .loading import load
from .model import Model
from .native import memory_file

_ONNX_TYPES = {"float32": "float", "float64": "double", "object": "string"}  # Or NumPy's name.


class NodeArg(NamedTuple):
    name: str
    type: str  # Such as "tensor(float)".
    shape: list[int | str | None]  # Where it may vary, the dimension's name if it has one.


class ModelMetadata(NamedTuple):
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """Of `sess_options` it reads `intra_op_num_threads`. The file decides the device, so
    `providers` have no effect. `threads`, `streams` and `shared` are those of `load`.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        *,
        threads: int | None = None,
        streams: int = 1,
        shared: bool | None = None,
        **ignored: Any,
    ) -> None:
        self._options = sess_options
        if threads is None:
            threads = getattr(sess_options, "intra_op_num_threads", 0) or None
        if isinstance(path_or_bytes, bytes):
            with os.fdopen(memory_file(), "wb") as file:
                file.write(path_or_bytes)
                file.flush()
                path = f"/proc/self/fd/{file.fileno()}"
                self._model: Model = load(path, threads=threads, streams=streams, shared=False)
        elif os.fspath(path_or_bytes).endswith(".onnx"):
            raise UsageError(
                f"{path_or_bytes} is not tuned yet. Run `crosstune tune {path_or_bytes} -o "
                "model.ct`, and open that."
            )
        else:
            self._model = load(path_or_bytes, threads=threads, streams=streams, shared=shared)
        self._types = {x.name: x.dtype for x in self._model._inputs if "(" not in x.dtype}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_options": None}  # ONNX Runtime's cannot be pickled.

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """An input may be a nested list. Of `run_options` it reads `terminate`, as it starts."""
        if getattr(run_options, "terminate", False):
            raise UsageError("The run was not started, because run_options.terminate is set.")
        if isinstance(input_feed, Mapping):
            input_feed = {name: self._converted(name, x) for name, x in input_feed.items()}
        return self._model.run(output_names, input_feed)

    def _converted(self, name: str, value: Any) -> Any:
        if not isinstance(value, list) or name not in self._types:
            return value
        try:
            return np.array(value, array_type(self._types[name]))
        except (OverflowError, TypeError, ValueError) as error:
            raise UsageError(
                f"Input {name!r} is not a regular list of {self._types[name]} values: {error}"
            ) from None

    def _tensors(self, side: str) -> list[NodeArg]:
        manifest, found = self._model._ranged or self._model._manifest, []
        names = manifest.get("metadata", {}).get("dimensions", {})
        for same in zip(*(variant[side] for variant in manifest["variants"]), strict=True):
            name, dtype, shapes = same[0]["name"], same[0]["dtype"], [x["shape"] for x in same]
            own = dict(enumerate(names.get(name, ())))
            axes = enumerate(zip(*shapes, strict=False))
            shape = [
                first if isinstance(first, int) and {*others} <= {first} else own.get(axis)
                for axis, (first, *others) in axes
            ]
            kind = dtype if "(" in dtype else f"tensor({_ONNX_TYPES.get(dtype, dtype)})"
            found.append(NodeArg(name, kind, shape))
        return found

    def get_inputs(self) -> list[NodeArg]:
        return [x for x in self._tensors("inputs") if x.name not in self._model._defaults]

    def get_outputs(self) -> list[NodeArg]:
        return self._tensors("outputs")

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [x for x in self._tensors("inputs") if x.name in self._model._defaults]

    def get_providers(self) -> list[str]:
        return [*["CUDAExecutionProvider"] * self._model._is_on_gpu, "CPUExecutionProvider"]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: {} for name in self.get_providers()}

    def get_session_options(self) -> Any:
        """Those that it was given."""
        return self._options

    def get_modelmeta(self) -> ModelMetadata:
        """The ONNX file's. A file of version 1 has kept none."""
        kept = self._model._manifest.get("metadata")
        if not kept:
            return ModelMetadata("", "", "", "", "", 0, {})
        found = ModelMetadata(*(kept[name] for name in ModelMetadata._fields))
        return found._replace(custom_metadata_map=dict(found.custom_metadata_map))
