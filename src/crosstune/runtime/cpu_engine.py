"""A model's library, through the C interface of `crosstune.h`."""

from __future__ import annotations

import ctypes
import itertools
import weakref
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int64, c_void_p
from typing import Any

import numpy as np

from ..arrays import Array
from ..errors import ArtifactError, CrosstuneError, UsageError
from .artifact import ArtifactReader
from .native import Clock, Library

_Shapes = tuple[tuple[int, ...], ...]

_MOST_SHAPES = 2048  # That are remembered.
_BAD_INPUT, _BAD_WEIGHTS = 2, 3
_TENSORS = c_void_p, c_void_p, c_void_p  # The inputs, the outputs and the message.
_SIGNATURES = {
    "get_plan": (c_void_p,),
    "plan_output_shapes": (c_int64, *[c_void_p] * 4),
    "model_open": (c_int64, c_void_p, c_char_p, *[c_int64] * 4, c_void_p, c_void_p),
    "model_run": (c_int64, c_void_p, c_int64, *_TENSORS),
    "model_run_shaped": (c_int64, c_void_p, c_void_p, *_TENSORS),
    "model_trace": (
        c_int64,
        c_void_p,
        c_int64,
        c_void_p,
        *_TENSORS,
        *[c_int64] * 2,
        *[c_void_p] * 2,
    ),
    "model_threads": (c_int64, c_void_p),
    "model_close": (None, c_void_p),
    "rest_threads": (None,),
    "sequence_open": (c_int64, *[c_void_p] * 3),
    "sequence_extend": (c_int64, c_void_p, c_void_p, c_int64, c_int64, c_void_p, c_void_p),
    "sequence_rewind": (c_int64, c_void_p, c_int64, c_void_p),
    "sequence_length": (c_int64, c_void_p),
    "sequence_close": (None, c_void_p),
}


class CpuEngine:
    clock: Clock | None = None  # It times each run, of which there may then be one at a time.

    def __init__(
        self, artifact: ArtifactReader, threads: int | None, streams: int, shared: bool
    ) -> None:
        library, manifest = Library(artifact.library()), artifact.manifest
        self._c = c = library.symbols
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(c, f"crosstune_{name}")
            function.restype, function.argtypes = result, arguments
        (path, offset), self._model, message = artifact.weights_place(), c_void_p(), c_char_p()
        options = offset, threads or 0, streams, shared, byref(self._model), byref(message)
        if status := c.crosstune_model_open(c.crosstune_get_plan(), path.encode(), *options):
            raise (ValueError if status == _BAD_WEIGHTS else ArtifactError)(_text(message))
        weakref.finalize(self, _close, library, self._model).atexit = False
        self.threads: int = c.crosstune_model_threads(self._model)
        self._weight_bytes, self._is_ranged = artifact.weight_bytes, artifact.is_ranged
        first = manifest["variants"][0]
        self._inputs, self._outputs = (c_void_p * len(first[x]) for x in ("inputs", "outputs"))
        self._ranks = [[len(x["shape"]) for x in first[side]] for side in ("inputs", "outputs")]
        self._shapes: dict[_Shapes, tuple[Any, _Shapes | None]] = {}

    def _find_shapes(self, inputs: _Shapes) -> tuple[Any, _Shapes | None]:
        c, found = self._c, (c_int64 * (sum(self._ranks[1]) + 1))()
        if list(map(len, inputs)) != self._ranks[0]:
            return None, None
        extents = (c_int64 * (sum(self._ranks[0]) + 1))(*itertools.chain(*inputs))
        if c.crosstune_plan_output_shapes(c.crosstune_get_plan(), extents, found, None):
            return None, None
        rest = iter(found)
        return extents, tuple(tuple(itertools.islice(rest, rank)) for rank in self._ranks[1])

    def shapes_for(self, inputs: Sequence[Array]) -> tuple[Any, _Shapes | None]:
        """Their extents as C takes them, and the outputs' shapes if it takes such inputs."""
        if not (known := self._shapes.get(key := tuple([x.shape for x in inputs]))):
            if len(self._shapes) >= _MOST_SHAPES:
                self._shapes.clear()
            known = self._shapes[key] = self._find_shapes(key)
        return known

    def run(self, variant: int, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        if self.clock:
            times = self.clock.times_ns
            self._trace(variant, inputs, outputs, range(times.shape[1] - 1), times.ctypes.data)
        elif self._is_ranged:
            self._call(
                self._c.crosstune_model_run_shaped, (self.shapes_for(inputs)[0],), inputs, outputs
            )
        else:
            self._call(self._c.crosstune_model_run, (variant,), inputs, outputs)

    def rest(self) -> None:
        """The process's idle threads stop spinning."""
        self._c.crosstune_rest_threads()

    def run_part(
        self, variant: int, inputs: Sequence[Array], outputs: Sequence[Array], steps: range
    ) -> list[Array]:
        """It gives the weights and the arena. No other call may come between the parts of a run."""
        weights, arena, end = self._trace(variant, inputs, outputs, steps, None)
        return [
            np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))
            for address, size in ((weights, self._weight_bytes), (arena, end - arena))
        ]

    def _trace(
        self,
        variant: int,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        steps: range,
        times: int | None,
    ) -> Any:
        which = variant, self.shapes_for(inputs)[0] if self._is_ranged else None
        more = steps.start, steps.stop, times, (regions := (c_void_p * 3)())
        self._call(self._c.crosstune_model_trace, which, inputs, outputs, *more)
        return regions

    def _call(
        self,
        function: Any,
        which: Sequence[object],
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        *more: object,
    ) -> None:
        reads = self._inputs(*[x.ctypes.data for x in inputs])
        writes, message = self._outputs(*[x.ctypes.data for x in outputs]), c_char_p()
        if status := function(self._model, *which, reads, writes, byref(message), *more):
            if status == _BAD_INPUT:
                raise UsageError(_text(message))
            raise CrosstuneError(f"The model cannot run, because {_text(message)}.")


def _text(message: c_char_p) -> str:
    return (message.value or b"").decode()


def _close(library: Library, model: c_void_p) -> None:
    library.symbols.crosstune_model_close(model)
