"""A model's library, through the C interface of `crosstune.h`."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int64, c_void_p
from typing import Any

import numpy as np

from ..arrays import Array
from ..errors import ArtifactError, CrosstuneError, UsageError
from .artifact import ArtifactReader
from .native import Clock, Library

_BAD_INPUT, _BAD_WEIGHTS = 2, 3
_RUNNING = c_void_p, c_int64, c_void_p, c_void_p, c_void_p
_SIGNATURES = {
    "get_plan": (c_void_p,),
    "model_open": (c_int64, c_void_p, c_char_p, *[c_int64] * 4, c_void_p, c_void_p),
    "model_run": (c_int64, *_RUNNING),
    "model_trace": (c_int64, *_RUNNING, c_int64, c_int64, c_void_p, c_void_p),
    "model_threads": (c_int64, c_void_p),
    "model_close": (None, c_void_p),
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
        self._sizes = artifact.weight_bytes, manifest["arena_bytes"]
        first = manifest["variants"][0]
        self._inputs, self._outputs = (c_void_p * len(first[x]) for x in ("inputs", "outputs"))

    def run(self, variant: int, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        if self.clock:
            times = self.clock.times_ns
            more = 0, times.shape[1] - 1, times.ctypes.data, (c_void_p * 2)()
            self._call(self._c.crosstune_model_trace, variant, inputs, outputs, *more)
        else:
            self._call(self._c.crosstune_model_run, variant, inputs, outputs)

    def run_part(
        self, variant: int, inputs: Sequence[Array], outputs: Sequence[Array], steps: range
    ) -> list[Array]:
        """It gives the weights and the arena. No other call may come between the parts of a run."""
        more = steps.start, steps.stop, None, (regions := (c_void_p * 2)())
        self._call(self._c.crosstune_model_trace, variant, inputs, outputs, *more)
        return [
            np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))
            for address, size in zip(regions, self._sizes, strict=True)
        ]

    def _call(
        self,
        function: Any,
        variant: int,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        *more: object,
    ) -> None:
        reads = self._inputs(*[x.ctypes.data for x in inputs])
        writes, message = self._outputs(*[x.ctypes.data for x in outputs]), c_char_p()
        if status := function(self._model, variant, reads, writes, byref(message), *more):
            if status == _BAD_INPUT:
                raise UsageError(_text(message))
            raise CrosstuneError(f"The model cannot run, because {_text(message)}.")


def _text(message: c_char_p) -> str:
    return (message.value or b"").decode()


def _close(library: Library, model: c_void_p) -> None:
    library.symbols.crosstune_model_close(model)
