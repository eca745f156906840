"""A tuned model, ready to run."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crosstune.arrays import array_type
from crosstune.errors import UsageError
from crosstune.runtime import cpu, dlpack
from crosstune.runtime.artifact import ArtifactReader, read_artifact
from crosstune.runtime.engines import CpuEngine, open_engine
from crosstune.runtime.gpu_engine import GpuEngine
from crosstune.runtime.manifest import launches_of


class TensorInfo(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str  # NumPy's name for it.


def load(path: str | os.PathLike[str], *, threads: int | None = None) -> Model:
    """Opens a file that `tune` wrote. It holds native code, so load only files that you trust.

    `threads` defaults to the count that the model was tuned for. A GPU's model ignores it.
    """
    threads = None if threads is None else cpu.checked_threads(threads)
    with read_artifact(Path(path)) as artifact:
        return Model(artifact, threads)


class _Variant:
    """The model at one set of shapes."""

    def __init__(self, manifest: Mapping[str, Any], variant: Mapping[str, Any]) -> None:
        self.inputs, self.outputs = (
            [TensorInfo(x["name"], tuple(x["shape"]), x["dtype"]) for x in variant[side]]
            for side in ("inputs", "outputs")
        )
        self.shapes = [spec.shape for spec in self.inputs]
        self.fixed = {n: x["fixed"] for n, x in enumerate(variant["inputs"]) if "fixed" in x}
        self.launch_calls = [call for call, _ in launches_of(manifest, variant)]

    def empty_outputs(self) -> list[Any]:
        return [np.empty(x.shape, array_type(x.dtype)) for x in self.outputs]

    def has_values(self, arrays: Sequence[NDArray[Any]]) -> bool:
        return all(arrays[n].ravel().tolist() == values for n, values in self.fixed.items())

    def describe(self) -> str:
        return ", ".join(
            f"{x.name} = {self.fixed[n]}" if n in self.fixed else f"{x.name} {x.shape}"
            for n, x in enumerate(self.inputs)
        )


class Model:
    """Made by `load`. Calls from several threads are safe, and take turns."""

    def __init__(self, artifact: ArtifactReader, threads: int | None) -> None:
        manifest = artifact.manifest
        self.threads: int = threads or manifest["threads"]
        self._variants = [_Variant(manifest, variant) for variant in manifest["variants"]]
        self._inputs, self._outputs = self._variants[0].inputs, self._variants[0].outputs
        self._input_types = [array_type(spec.dtype) for spec in self._inputs]
        self._output_numbers = {spec.name: number for number, spec in enumerate(self._outputs)}
        self._engine = open_engine(artifact, self.threads)
        self._lock = threading.Lock()

    @property
    def shapes(self) -> list[dict[str, tuple[int, ...]]]:
        """Each set of input shapes that it was tuned for."""
        return [{x.name: x.shape for x in variant.inputs} for variant in self._variants]

    def get_inputs(self) -> list[TensorInfo]:
        """At the first of `shapes`, as are `get_outputs`."""
        return list(self._inputs)

    def get_outputs(self) -> list[TensorInfo]:
        return list(self._outputs)

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        """The named outputs, or all of them for None, as ONNX Runtime's `run` gives them.

        The inputs are NumPy arrays. A GPU's model also takes CUDA tensors, and then gives tensors
        of the same library, in order with that library's current stream.
        """
        wanted = self._wanted(output_names) if output_names else None
        values, engine = self._values(input_feed), self._engine
        if isinstance(engine, GpuEngine) and (caller := dlpack.caller_of(values)):
            number, outputs, failed = self._run_on_stream(engine, caller, values)
        else:
            inputs = [self._array(*pair) for pair in enumerate(values)]
            number = self._chosen(inputs)
            outputs = self._variants[number].empty_outputs()
            with self._lock:
                failed = engine.run(number, inputs, outputs)
        if failed >= 0:
            raise UsageError(self._variants[number].launch_calls[failed]["index_error"])
        return outputs if wanted is None else [outputs[number] for number in wanted]

    def _probed(self, feed: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
        """The values inside a run that its artifact has probes for."""
        if not isinstance(self._engine, CpuEngine):
            return {}
        inputs = [self._array(*pair) for pair in enumerate(self._values(feed))]
        number = self._chosen(inputs)
        with self._lock:
            return self._engine.probed(number, inputs, self._variants[number].empty_outputs())

    def _run_on_stream(
        self, engine: GpuEngine, caller: dlpack.Caller, values: Sequence[Any]
    ) -> tuple[int, list[Any], int]:
        """The variant, its outputs, and the launch that failed."""
        inputs: list[Any] = []
        with self._lock:
            for place, (spec, value) in enumerate(zip(self._inputs, values, strict=True)):
                if not dlpack.is_foreign(value):
                    inputs.append(self._array(place, value))
                    continue
                if (tensor := caller.borrow(spec.name, value)).dtype != spec.dtype:
                    raise _wrong_type(spec, tensor.dtype)
                decides = place in self._variants[0].fixed
                inputs.append(engine.download(tensor, caller.stream) if decides else tensor)
            number = self._chosen(inputs)
            outputs = list(map(caller.hand_over, engine.start(number, inputs, caller.stream)))
            return number, outputs, engine.failed_launch(number)

    def _chosen(self, arrays: Sequence[NDArray[Any]]) -> int:
        shapes = [array.shape for array in arrays]
        for number, variant in enumerate(self._variants):
            if variant.shapes == shapes and (not variant.fixed or variant.has_values(arrays)):
                return number
        given = ", ".join(
            f"{x.name!r} holds {array.ravel()[:32].tolist()}"
            if n in self._variants[0].fixed
            else f"{x.name!r} has shape {array.shape}"
            for n, (x, array) in enumerate(zip(self._inputs, arrays, strict=True))
        )
        known = "; or ".join(variant.describe() for variant in self._variants)
        raise UsageError(
            f"Input {given}, but the model was tuned for {known}. Pad to fit, or tune again with "
            "--shape or --inputs."
        )

    def _wanted(self, names: Sequence[str]) -> list[int]:
        if isinstance(names, str) or any(name not in self._output_numbers for name in names):
            known = list(self._output_numbers)
            raise UsageError(f"Outputs {names!r} were asked for. Pass None or some of {known}.")
        return [self._output_numbers[name] for name in names]

    def _values(self, feed: Mapping[str, Any]) -> list[Any]:
        """In the order of the model's inputs."""
        specs = self._inputs
        if not isinstance(feed, Mapping):
            raise UsageError(f"Pass the inputs as a dict of {[spec.name for spec in specs]}.")
        if len(feed) != len(specs) or any(spec.name not in feed for spec in specs):
            names = [spec.name for spec in specs]
            raise UsageError(f"The model takes the inputs {names}, but was given {list(feed)}.")
        return [feed[spec.name] for spec in specs]

    def _array(self, place: int, value: Any) -> NDArray[Any]:
        spec = self._inputs[place]
        if not isinstance(value, np.ndarray | np.generic):
            also = ", or a CUDA tensor" * isinstance(self._engine, GpuEngine)
            raise UsageError(
                f"Input {spec.name!r} is a {type(value).__name__}. Pass a NumPy array{also}."
            )
        if value.dtype != self._input_types[place]:
            raise _wrong_type(spec, value.dtype)
        ready = isinstance(value, np.ndarray) and value.flags.c_contiguous and value.flags.aligned
        return value if ready else np.array(value, order="C")  # type: ignore[return-value]


def _wrong_type(spec: TensorInfo, dtype: object) -> UsageError:
    return UsageError(f"Input {spec.name!r} is {dtype}. Convert it to {spec.dtype}.")
