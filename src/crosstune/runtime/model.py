"""A tuned model, ready to run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..arrays import array_type
from ..errors import UsageError
from . import dlpack, formulas
from .artifact import ArtifactReader
from .cpu_engine import CpuEngine
from .engines import open_engine
from .gpu_engine import GpuEngine
from .probing import probed_values
from .sequence import Sequence as TokenSequence


class TensorInfo(NamedTuple):
    name: str
    shape: tuple[Any, ...]  # Of ints. An extent that varies is a range in an input, and else None.
    dtype: str  # NumPy's name for it.


class _Variant:
    """The model at one set of shapes."""

    def __init__(self, variant: Mapping[str, Any]) -> None:
        self.inputs, self.outputs = (
            [TensorInfo(x["name"], tuple(x["shape"]), x["dtype"]) for x in variant[side]]
            for side in ("inputs", "outputs")
        )
        self.shapes = [spec.shape for spec in self.inputs]
        self.fixed = {n: x["fixed"] for n, x in enumerate(variant["inputs"]) if "fixed" in x}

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
    """Made by `load`. Any thread may call it, and so may the child of a fork."""

    _reopening: tuple[Any, ...]  # A function that loads it again, and its arguments.

    def __init__(
        self,
        artifact: ArtifactReader,
        threads: int | None,
        streams: int = 1,
        shared: bool | None = None,
    ) -> None:
        self._manifest = manifest = artifact.manifest
        self._variants = [_Variant(variant) for variant in manifest["variants"]]
        self._inputs, self._outputs = self._variants[0].inputs, self._variants[0].outputs
        self._ranged = artifact.stored if artifact.is_ranged else None
        if self._ranged:
            taken, stored = formulas.taken_shapes(self._ranged), self._ranged["variants"][0]
            self._inputs = [x._replace(shape=taken[x.name]) for x in self._inputs]
            self._outputs = [
                x._replace(shape=tuple(n if isinstance(n, int) else None for n in own["shape"]))
                for x, own in zip(self._outputs, stored["outputs"], strict=True)
            ]
        self._output_types = [array_type(spec.dtype) for spec in self._outputs]
        self._input_types = [array_type(spec.dtype) for spec in self._inputs]
        self._output_numbers = {spec.name: number for number, spec in enumerate(self._outputs)}
        optional = [x["name"] for x in manifest["variants"][0]["inputs"] if "optional" in x]
        samples = artifact.sample_inputs()[0] if optional else {}
        self._defaults = {name: samples[name] for name in optional}
        self._engine = open_engine(artifact, threads, streams, shared)
        self.threads: int = self._engine.threads

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reopening

    @property
    def shapes(self) -> list[dict[str, tuple[Any, ...]]]:
        """Each set of input shapes that it was tuned for. A `range` stands for all its sizes."""
        each = [self._inputs] if self._ranged else [variant.inputs for variant in self._variants]
        return [{x.name: x.shape for x in own if x.name not in self._defaults} for own in each]

    def get_inputs(self) -> list[TensorInfo]:
        """At the first of `shapes`, as are `get_outputs`. Those with defaults are left out."""
        return [x for x in self._inputs if x.name not in self._defaults]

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
            outputs = self._run_on_stream(engine, caller, values)
        else:
            inputs = [self._array(*pair) for pair in enumerate(values)]
            number, outputs = self._prepared(inputs)
            engine.run(number, inputs, outputs)
        return outputs if wanted is None else [outputs[number] for number in wanted]

    def sequence(self) -> TokenSequence:
        """An empty one, of a language model. It has its own cache, and shares the weights."""
        raise UsageError(
            "This is not a language model with a cache, so it has no sequences. Call `run`, or "
            "tune a causal model with no --shape."
        )

    @property
    def manifest(self) -> Mapping[str, Any]:
        """The artifact's manifest. For a model with ranges, it is at their typical sizes."""
        return self._manifest

    @property
    def is_on_gpu(self) -> bool:
        return self._is_on_gpu

    @property
    def is_in_parts(self) -> bool:
        return "parts" in self._manifest

    @property
    def is_language_model(self) -> bool:
        return "decoder" in self._manifest

    def probe(self, feed: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
        """Runs the native code, and returns the inner values that the artifact has probes for."""
        return self._probed(feed)

    @property
    def _is_on_gpu(self) -> bool:
        return isinstance(self._engine, GpuEngine)

    def _probed(self, feed: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
        """The values inside a run that its artifact has probes for."""
        if isinstance(engine := self._engine, GpuEngine):
            return {}
        inputs = [self._array(*pair) for pair in enumerate(self._values(feed))]
        number, outputs = self._prepared(inputs)
        if "probes" not in (manifest := self._manifest)["variants"][number]:
            return {}
        if self._ranged:
            manifest = formulas.at_shapes(self._ranged, [x.shape for x in inputs])
        return probed_values(
            manifest,
            manifest["variants"][number],
            lambda steps: [*engine.run_part(number, inputs, outputs, steps), *inputs, *outputs],
        )

    def _prepared(self, inputs: Sequence[NDArray[Any]]) -> tuple[int, list[Any]]:
        """The variant that takes them, and its outputs' memory."""
        if not self._ranged:
            number = self._chosen(inputs)
            return number, self._variants[number].empty_outputs()
        assert isinstance(self._engine, CpuEngine)
        if (shapes := self._engine.shapes_for(inputs)[1]) is None:
            pairs = zip(self._inputs, inputs, strict=True)
            given = ", ".join(f"{x.name!r} has shape {array.shape}" for x, array in pairs)
            raise UsageError(
                f"Input {given}, but the model takes {formulas.describe(self._ranged)}. Keep to "
                "that, or tune it again with other ranges in --shape."
            )
        return 0, list(map(np.empty, shapes, self._output_types))

    def _run_on_stream(
        self, engine: GpuEngine, caller: dlpack.Caller, values: Sequence[Any]
    ) -> list[Any]:
        inputs: list[Any] = []
        with engine.turn():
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
            engine.check(number)
            return outputs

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
        whole = {**self._defaults, **feed} if self._defaults else feed
        if len(whole) != len(specs) or any(spec.name not in whole for spec in specs):
            names = [spec.name for spec in specs]
            hint = " To feed an initializer, tune with its name in --shape or --inputs."
            raise UsageError(
                f"The model takes the inputs {names}, but was given {list(feed)}."
                + hint * (whole.keys() > set(names))
            )
        return [whole[spec.name] for spec in specs]

    def _array(self, place: int, value: Any) -> NDArray[Any]:
        spec = self._inputs[place]
        if not isinstance(value, np.ndarray | np.generic):
            also = ", or a CUDA tensor" * self._is_on_gpu
            raise UsageError(
                f"Input {spec.name!r} is a {type(value).__name__}. Pass a NumPy array{also}."
            )
        if value.dtype != self._input_types[place]:
            raise _wrong_type(spec, value.dtype)
        ready = isinstance(value, np.ndarray) and value.flags.c_contiguous and value.flags.aligned
        return value if ready else np.array(value, order="C")  # type: ignore[return-value]


def _wrong_type(spec: TensorInfo, dtype: object) -> UsageError:
    return UsageError(f"Input {spec.name!r} is {dtype}. Convert it to {spec.dtype}.")
