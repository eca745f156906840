"""An NVIDIA GPU, through the driver's own library. It needs no CUDA toolkit."""

from __future__ import annotations

import ctypes
import itertools
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_float, c_int, c_size_t, c_void_p
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crosstune.errors import GpuError

_LIBRARY = "libcuda.so.1"
_NOT_FOUND, _OUT_OF_MEMORY = 500, 2
_NON_BLOCKING = _EXTERNAL_EVENT = 1
_RELAXED_CAPTURE = 2  # The garbage collector may free memory meanwhile.
_MOST_DYNAMIC_SHARED = 8
_ATTRIBUTES = {
    "threads": 1,
    "warp_size": 10,
    "registers": 12,
    "cores": 16,
    "l2_bytes": 38,
    "l1_bytes": 81,  # The driver tells only the part that can be shared memory.
    "shared_bytes": 97,
}
_MAJOR, _MINOR = 75, 76


class GpuLaunch(NamedTuple):
    function: Any
    blocks: int
    threads: int
    shared_bytes: int
    addresses: Sequence[int]  # Of the status word, the scratch memory, the output and the inputs.


class Copy(NamedTuple):
    """Between the GPU's memory and an array. In a graph, the array comes from `Gpu.pinned`."""

    array: NDArray[Any]
    address: int
    to_gpu: bool


class Mark(NamedTuple):
    """A reading of the GPU's clock."""


Step = GpuLaunch | Copy | Mark


class Handle(c_void_p):
    """Something of the driver's, which is given back when this object goes."""

    @property
    def address(self) -> int:
        return self.value or 0


@cache
def open_gpu() -> Gpu:
    """The first one that CUDA_VISIBLE_DEVICES leaves visible."""
    return Gpu()


class Gpu:
    def __init__(self) -> None:
        try:
            self._driver = ctypes.CDLL(_LIBRARY)
        except OSError:
            raise GpuError("this machine has no NVIDIA driver") from None
        self._process = os.getpid()
        self._check("cuInit", 0)
        device, name = c_int(), ctypes.create_string_buffer(256)
        self._check("cuDeviceGet", byref(device), 0)
        self._check("cuDeviceGetName", name, len(name), device)

        def attribute(number: int) -> int:
            self._check("cuDeviceGetAttribute", byref(value := c_int()), number, device)
            return value.value

        self.name = name.value.decode()
        self.architecture = f"sm_{attribute(_MAJOR)}{attribute(_MINOR)}"
        self.properties = {key: attribute(number) for key, number in _ATTRIBUTES.items()}
        self._context = c_void_p()
        self._check("cuDevicePrimaryCtxRetain", byref(self._context), device)

    def _check(self, name: str, *arguments: Any, allowed: int = 0) -> bool:
        if (code := getattr(self._driver, name)(*arguments)) in (0, allowed):
            return not code
        if code == _OUT_OF_MEMORY:
            raise GpuError("the GPU is out of memory")
        self._driver.cuGetErrorString(code, byref(text := ctypes.c_char_p()))
        raise GpuError(f"{name} failed: {(text.value or b'unknown error').decode()}")

    @contextmanager
    def _current(self) -> Iterator[None]:
        """Another library in this thread finds its own context again afterwards."""
        self._check("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self._driver.cuCtxPopCurrent_v2(byref(c_void_p()))

    def _create(self, maker: str, destroyer: str, *arguments: Any) -> Handle:
        handle = Handle()
        with self._current():
            self._check(maker, byref(handle), *arguments)
        weakref.finalize(handle, self._destroy, destroyer, handle.address).atexit = False
        return handle

    def _destroy(self, destroyer: str, address: int) -> None:
        if os.getpid() == self._process:  # A forked child has no context.
            with self._current():
                getattr(self._driver, destroyer)(c_void_p(address))

    def allocate(self, size_bytes: int) -> Handle:
        return self._create("cuMemAlloc_v2", "cuMemFree_v2", c_size_t(size_bytes + 1))

    def pinned(self, size_bytes: int) -> NDArray[np.uint8]:
        handle = self._create("cuMemAllocHost_v2", "cuMemFreeHost", c_size_t(size_bytes + 1))
        memory: Any = (ctypes.c_uint8 * size_bytes).from_address(handle.address)
        memory.owner = handle
        return np.frombuffer(memory, np.uint8)

    def copy(self, copy: Copy) -> None:
        with self._current():
            self._enqueue(copy, None)
            self._check("cuStreamSynchronize", None)

    def load(self, code: bytes) -> Handle:
        """A cubin, or PTX."""
        return self._create("cuModuleLoadData", "cuModuleUnload", code)

    def function(self, module: Handle, symbol: str) -> Any | None:
        function = c_void_p()
        with self._current():
            arguments = byref(function), module, symbol.encode()
            found = self._check("cuModuleGetFunction", *arguments, allowed=_NOT_FOUND)
        return function if found else None

    def _enqueue(self, step: GpuLaunch | Copy, stream: Handle | None) -> None:
        if isinstance(step, Copy):
            ends = c_void_p(step.array.ctypes.data), c_void_p(step.address)
            name = "cuMemcpyHtoDAsync_v2" if step.to_gpu else "cuMemcpyDtoHAsync_v2"
            to, source = reversed(ends) if step.to_gpu else ends
            self._check(name, to, source, c_size_t(step.array.nbytes), stream)
            return
        self._check("cuFuncSetAttribute", step.function, _MOST_DYNAMIC_SHARED, step.shared_bytes)
        values = np.array(step.addresses, np.uint64)
        places = (c_void_p * len(values))(*(values.ctypes.data + 8 * n for n in range(len(values))))
        shape = step.blocks, 1, 1, step.threads, 1, 1, step.shared_bytes
        self._check("cuLaunchKernel", step.function, *shape, stream, places, None)

    def graph(self, steps: Sequence[Step]) -> Callable[[], list[float]]:
        """A call that runs the steps in turn, and gives the seconds from each mark to the next.

        It costs one launch, however many steps there are. The caller keeps their memory and code.
        """
        stream = self._create("cuStreamCreate", "cuStreamDestroy_v2", _NON_BLOCKING)
        marks = [x for x in steps if isinstance(x, Mark)]
        events = [self._create("cuEventCreate", "cuEventDestroy_v2", 0) for _ in marks]
        unused, captured = iter(events), Handle()
        with self._current():
            self._check("cuStreamBeginCapture_v2", stream, _RELAXED_CAPTURE)
            try:
                for step in steps:
                    if isinstance(step, Mark):
                        self._check("cuEventRecordWithFlags", next(unused), stream, _EXTERNAL_EVENT)
                    else:
                        self._enqueue(step, stream)
            finally:
                self._driver.cuStreamEndCapture(stream, byref(captured))
                weakref.finalize(captured, self._destroy, "cuGraphDestroy", captured.address)
        making = "cuGraphInstantiateWithFlags", "cuGraphExecDestroy"
        graph = self._create(*making, captured, ctypes.c_uint64(0))

        def seconds(start: Handle, end: Handle) -> float:
            self._check("cuEventElapsedTime", byref(milliseconds := c_float()), start, end)
            return milliseconds.value / 1e3

        def run() -> list[float]:
            with self._current():
                self._check("cuGraphLaunch", graph, stream)
                self._check("cuStreamSynchronize", stream)
                return list(itertools.starmap(seconds, itertools.pairwise(events)))

        return run
