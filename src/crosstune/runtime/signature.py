"""The tensors that a model takes and gives, and the checks of a call against them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..arrays import Array, array_type
from ..dtypes import NUMERIC
from ..errors import UsageError


class TensorInfo(NamedTuple):
    name: str
    shape: tuple[Any, ...]  # Of ints. An extent that varies is a range in an input, and else None.
    dtype: str  # NumPy's name for it.


def tensors_of(entries: Sequence[Mapping[str, Any]]) -> list[TensorInfo]:
    """Reads a manifest's list of inputs or outputs. A formula for an extent becomes None."""
    return [
        TensorInfo(
            x["name"], tuple(None if isinstance(n, dict) else n for n in x["shape"]), x["dtype"]
        )
        for x in entries
    ]


class Signature:
    """A model's inputs and outputs, in order. `inputs` and `outputs` are the first variant's."""

    def __init__(
        self,
        variants: Sequence[Mapping[str, Any]],
        ranges: Mapping[str, tuple[Any, ...]] | None = None,
        defaults: Mapping[str, Any] | None = None,
        takes_cuda_tensors: bool = False,
    ) -> None:
        """`variants` are a manifest's. `ranges` are the inputs' shapes, where extents may vary."""
        self.variants = variants
        self.inputs = tensors_of(variants[0]["inputs"])
        if ranges:
            self.inputs = [x._replace(shape=ranges[x.name]) for x in self.inputs]
        self.outputs = tensors_of(variants[0]["outputs"])
        self.all_outputs = range(len(self.outputs))
        self.defaults = defaults or {}
        self.takes_cuda_tensors = takes_cuda_tensors
        self.input_types = [
            array_type(x.dtype if x.dtype in NUMERIC else "object") for x in self.inputs
        ]
        self._input_names = dict.fromkeys(x.name for x in self.inputs).keys()
        self._output_numbers = {x.name: number for number, x in enumerate(self.outputs)}
        absent = {x.name: None for x in self.inputs if x.dtype.startswith("optional")}
        self._unless_given = {**self.defaults, **absent}

    def output_numbers(self, names: Sequence[str]) -> list[int]:
        """Returns the places of the named outputs."""
        if isinstance(names, str) or any(name not in self._output_numbers for name in names):
            known = list(self._output_numbers)
            raise UsageError(f"Outputs {names!r} were asked for. Pass None or some of {known}.")
        return [self._output_numbers[name] for name in names]

    def input_values(self, feed: Mapping[str, Any]) -> list[Any]:
        """Checks the feed's names, adds the defaults, and returns the values in order."""
        names = self._input_names
        if not isinstance(feed, Mapping):
            raise UsageError(f"Pass the inputs as a dict of {list(names)}.")
        whole = {**self._unless_given, **feed} if self._unless_given else feed
        if whole.keys() != names:
            message = f"The model takes the inputs {list(names)}, but was given {list(feed)}."
            if whole.keys() > names:
                message += " To feed an initializer, tune with its name in --shape or --inputs."
            raise UsageError(message)
        return [whole[name] for name in names]

    def array(self, place: int, value: Any) -> Array:
        """Checks the type of one input, and copies it only if it is strided or misaligned."""
        if not isinstance(value, np.ndarray | np.generic):
            wanted = "a NumPy array" + (", or a CUDA tensor" if self.takes_cuda_tensors else "")
            name = self.inputs[place].name
            raise UsageError(f"Input {name!r} is a {type(value).__name__}. Pass {wanted}.")
        if value.dtype != self.input_types[place]:
            raise wrong_type(self.inputs[place], value.dtype)
        if isinstance(value, np.ndarray) and value.flags.c_contiguous and value.flags.aligned:
            return value
        return np.array(value, order="C")

    def arrays(self, values: Sequence[Any]) -> list[Array]:
        return list(map(self.array, range(len(values)), values))


def wrong_type(spec: TensorInfo, dtype: object) -> UsageError:
    return UsageError(f"Input {spec.name!r} is {dtype}. Convert it to {spec.dtype}.")
