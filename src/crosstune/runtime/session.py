"""A tuned model behind the interface of ONNX Runtime's `InferenceSession`."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..arrays import array_type
from ..errors import UsageError
from .loading import load
from .model import Model
from .native import memory_file

_ONNX_TYPES = {"float32": "float", "float64": "double", "object": "string"}  # Or NumPy's name.
# ONNX Runtime's members that expose its own allocators, devices and graph.
_ABSENT = (
    "create_ortvalue_from_shape_and_type",
    "get_input_epdevices",
    "get_input_memory_infos",
    "get_output_memory_infos",
    "get_provider_graph_assignment_info",
    "io_binding",
    "release_captured_graph",
    "run_with_iobinding",
    "run_with_ortvaluevector",
)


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


@dataclass
class SessionOptions:
    """Stands in for ONNX Runtime's where that is not installed."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    enable_profiling: bool = False


class InferenceSession:
    """Of `sess_options` it reads `intra_op_num_threads`. The file decides the device, so
    `providers` have no effect. `threads`, `streams` and `shared` are those of `load`. The other
    keywords are ONNX Runtime's, and have no effect either.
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
        enable_fallback: bool = True,
        disabled_optimizers: Any = None,
        read_config_from_model: bool = False,
    ) -> None:
        self._options = sess_options
        self._is_from_bytes = isinstance(path_or_bytes, bytes)
        if threads is None:
            threads = getattr(sess_options, "intra_op_num_threads", 0) or None
        self._threads = threads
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
        self._types = {x.name: x.dtype for x in self._model.signature.inputs if "(" not in x.dtype}

    def __getstate__(self) -> dict[str, Any]:
        if self._is_from_bytes:
            raise UsageError("A session that was made from bytes cannot be pickled. Give a path.")
        return vars(self) | {"_options": None}  # ONNX Runtime's cannot be pickled.

    if not TYPE_CHECKING:  # A type checker would take any name for a member.

        def __getattr__(self, name: str) -> Any:
            hint = ". Call `run`, which takes and gives arrays" if name in _ABSENT else ""
            raise AttributeError(f"crosstune's InferenceSession has no {name!r}{hint}.")

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """An input may be an array, a nested list or an `OrtValue`.

        Of `run_options` it reads `terminate`, as it starts.
        """
        if getattr(run_options, "terminate", False):
            raise UsageError("The run was not started, because run_options.terminate is set.")
        if isinstance(input_feed, Mapping):
            input_feed = {name: self._converted(name, x) for name, x in input_feed.items()}
        return self._model.run(output_names, input_feed)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Runs in a new thread, which then calls `callback(outputs, user_data, error)`.

        `error` is empty, or else it is the message of a failure and there are no outputs.
        """

        def work(feed: Mapping[str, Any]) -> None:
            try:
                outputs, message = self.run(output_names, feed, run_options), ""
            except Exception as error:  # The callback is the only way back to the caller.
                outputs, message = [], str(error) or type(error).__name__
            callback(outputs, user_data, message)

        threading.Thread(target=work, args=[dict(input_feed)]).start()

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """As `run`, but each output is an `OrtValue` in the CPU's memory."""
        from .without_telemetry import onnxruntime

        outputs = self.run(output_names, input_dict_ort_values, run_options)
        return [onnxruntime.OrtValue.ortvalue_from_numpy(x) for x in outputs]

    def _converted(self, name: str, value: Any) -> Any:
        if type(value).__name__ == "OrtValue":
            return value.numpy()
        if not isinstance(value, list) or name not in self._types:
            return value
        try:
            return np.array(value, array_type(self._types[name]))
        except (OverflowError, TypeError, ValueError) as error:
            raise UsageError(
                f"Input {name!r} is not a regular list of {self._types[name]} values: {error}"
            ) from None

    def _tensors(self, side: str) -> list[NodeArg]:
        """Describes the "inputs" or "outputs". An extent that may vary is given by its name."""
        names, found = self._model.manifest.get("metadata", {}).get("dimensions", {}), []
        for same in zip(*(x[side] for x in self._model.signature.variants), strict=True):
            name, dtype, shapes = same[0]["name"], same[0]["dtype"], [x["shape"] for x in same]
            by_axis = dict(enumerate(names.get(name, ())))
            axes = enumerate(zip(*shapes, strict=False))
            shape = [
                first if isinstance(first, int) and {*others} <= {first} else by_axis.get(axis)
                for axis, (first, *others) in axes
            ]
            kind = dtype if "(" in dtype else f"tensor({_ONNX_TYPES.get(dtype, dtype)})"
            found.append(NodeArg(name, kind, shape))
        return found

    def get_inputs(self) -> list[NodeArg]:
        return [x for x in self._tensors("inputs") if x.name not in self._model.signature.defaults]

    def get_outputs(self) -> list[NodeArg]:
        return self._tensors("outputs")

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [x for x in self._tensors("inputs") if x.name in self._model.signature.defaults]

    def get_providers(self) -> list[str]:
        on_gpu = ["CUDAExecutionProvider"] if self._model.is_on_gpu else []
        return [*on_gpu, "CPUExecutionProvider"]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: {} for name in self.get_providers()}

    def set_providers(
        self, providers: Sequence[Any] | None = None, provider_options: Sequence[Any] | None = None
    ) -> None:
        """Has no effect, since the file decides the device. `get_providers` tells which it is."""

    def disable_fallback(self) -> None:
        """Has no effect: a run that fails is never tried again on another provider."""

    def enable_fallback(self) -> None:
        """Has no effect, since there is no other provider to fall back on."""

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """Has no effect, as on ONNX Runtime's CPU provider."""

    def get_tuning_results(self) -> list[Any]:
        """Empty, as on ONNX Runtime's CPU provider. The file holds its own tuning."""
        return []

    def set_tuning_results(self, results: Sequence[Any], *, error_on_invalid: bool = False) -> None:
        """No results of ONNX Runtime's apply to a tuned model."""
        if results and error_on_invalid:
            raise UsageError("ONNX Runtime's tuning results do not apply here. Leave them out.")

    def end_profiling(self) -> str:
        """Names no file, as with profiling off. `crosstune profile` times a model's kernels."""
        return ""

    def get_profiling_start_time_ns(self) -> int:
        return 0

    def get_session_options(self) -> Any:
        """Returns the options that were given, or else the defaults with this thread count."""
        if self._options is None:
            try:
                from .without_telemetry import onnxruntime

                self._options = onnxruntime.SessionOptions()
            except ImportError:
                self._options = SessionOptions()
            self._options.intra_op_num_threads = self._threads or 0
        return self._options

    def get_modelmeta(self) -> ModelMetadata:
        """Returns the ONNX file's metadata. A file of version 1 has kept none."""
        kept = self._model.manifest.get("metadata")
        if not kept:
            return ModelMetadata("", "", "", "", "", 0, {})
        found = ModelMetadata(*(kept[name] for name in ModelMetadata._fields))
        return found._replace(custom_metadata_map=dict(found.custom_metadata_map))
