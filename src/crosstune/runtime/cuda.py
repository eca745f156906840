"""An NVIDIA GPU, through the driver's own library. It needs no CUDA toolkit."""

from __future__ import annotations

import ctypes
import itertools
import os
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import GpuError

_LIBRARY = "libcuda.so.1"
_NOT_FOUND, _NOT_READY, _OUT_OF_MEMORY = 500, 600, 2
_NON_BLOCKING = _EXTERNAL_EVENT = 1
_RELAXED_CAPTURE = 2  # The garbage collector may free memory meanwhile.
_MOST_DYNAMIC_SHARED = 8
_PROGRAMMATIC_SERIALIZATION = 6
_NO_TIMING = 2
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
    overlaps: bool = False  # It may start while the kernel before it runs, and waits by itself.


class Copy(NamedTuple):
    """A copy between the GPU's memory and an array. In a graph, the array must be pinned."""

    array: NDArray[Any]
    address: int
    to_gpu: bool


class Move(NamedTuple):
    """A copy within the GPU's memory."""

    to: int
    source: int
    size_bytes: int
    owner: object = None  # Keeps the source's memory from being freed and used again.


class Mark(NamedTuple):
    """A reading of the GPU's clock."""


class _LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_uint64), ("value", c_int * 16))


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("sizes", c_uint * 7),  # Of the grid, of a block, and of its shared memory.
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_LaunchAttribute)),
        ("count", c_uint),
    )


class Handle(c_void_p):
    """A resource of the driver, which is released when this object is collected."""

    @property
    def address(self) -> int:
        return self.value or 0


@cache
def open_gpu() -> Gpu:
    """Opens the first GPU that CUDA_VISIBLE_DEVICES leaves visible."""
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

        self._check("cuDriverGetVersion", byref(version := c_int()))
        self.driver = f"{version.value // 1000}.{version.value % 1000 // 10}"  # Of CUDA.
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
        """Makes our CUDA context current, and restores the thread's earlier one afterwards."""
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
        """Loads a module from a cubin or from PTX."""
        return self._create("cuModuleLoadData", "cuModuleUnload", code)

    def function(self, module: Handle, symbol: str) -> Any | None:
        function = c_void_p()
        with self._current():
            arguments = byref(function), module, symbol.encode()
            found = self._check("cuModuleGetFunction", *arguments, allowed=_NOT_FOUND)
        return function if found else None

    def _enqueue(self, step: Work, stream: c_void_p | None) -> None:
        if isinstance(step, Graph):
            self._check("cuGraphLaunch", step.handle, stream)
        elif isinstance(step, Move):
            ends = c_void_p(step.to), c_void_p(step.source)
            self._check("cuMemcpyDtoDAsync_v2", *ends, c_size_t(step.size_bytes), stream)
        else:
            ends = c_void_p(step.array.ctypes.data), c_void_p(step.address)
            name = "cuMemcpyHtoDAsync_v2" if step.to_gpu else "cuMemcpyDtoHAsync_v2"
            to, source = reversed(ends) if step.to_gpu else ends
            self._check(name, to, source, c_size_t(step.array.nbytes), stream)

    def _launch(self, step: GpuLaunch, stream: Handle, follows_kernel: bool) -> None:
        self._check("cuFuncSetAttribute", step.function, _MOST_DYNAMIC_SHARED, step.shared_bytes)
        values = np.array(step.addresses, np.uint64)
        places = (c_void_p * len(values))(*(values.ctypes.data + 8 * n for n in range(len(values))))
        sizes = step.blocks, 1, 1, step.threads, 1, 1, step.shared_bytes
        if step.overlaps and follows_kernel:
            early = _LaunchAttribute(_PROGRAMMATIC_SERIALIZATION, (1,))
            config = _LaunchConfig(sizes, stream.address, ctypes.pointer(early), 1)
            self._check("cuLaunchKernelEx", byref(config), step.function, places, None)
        else:
            self._check("cuLaunchKernel", step.function, *sizes, stream, places, None)

    def graph(self, steps: Sequence[Step]) -> Graph:
        """Captures the steps as a CUDA graph. The caller keeps their memory and code alive."""
        stream = self._create("cuStreamCreate", "cuStreamDestroy_v2", _NON_BLOCKING)
        marks = [x for x in steps if isinstance(x, Mark)]
        events = [self._create("cuEventCreate", "cuEventDestroy_v2", 0) for _ in marks]
        unused, captured = iter(events), Handle()
        with self._current():
            self._check("cuStreamBeginCapture_v2", stream, _RELAXED_CAPTURE)
            try:
                for before, step in itertools.pairwise([Mark(), *steps]):
                    if isinstance(step, Mark):
                        self._check("cuEventRecordWithFlags", next(unused), stream, _EXTERNAL_EVENT)
                    elif isinstance(step, GpuLaunch):
                        self._launch(step, stream, isinstance(before, GpuLaunch))
                    else:
                        self._enqueue(step, stream)
            finally:
                self._driver.cuStreamEndCapture(stream, byref(captured))
                weakref.finalize(captured, self._destroy, "cuGraphDestroy", captured.address)
        making = "cuGraphInstantiateWithFlags", "cuGraphExecDestroy"
        return Graph(self, self._create(*making, captured, c_uint64(0)), stream, events)

    def queue(self) -> Queue:
        return Queue(self)


@dataclass(frozen=True)
class Graph:
    """Steps that cost one launch, however many they are."""

    gpu: Gpu
    handle: Handle
    stream: Handle
    events: Sequence[Handle]

    def __call__(self) -> list[float]:
        """Runs them to the end, and gives the seconds from each mark to the next."""
        with self.gpu._current():
            self.gpu._enqueue(self, self.stream)
            self.gpu._check("cuStreamSynchronize", self.stream)
            return list(itertools.starmap(self._seconds, itertools.pairwise(self.events)))

    def _seconds(self, start: Handle, end: Handle) -> float:
        self.gpu._check("cuEventElapsedTime", byref(milliseconds := c_float()), start, end)
        return milliseconds.value / 1e3


class _Batch(NamedTuple):
    """Steps that were put on a stream together, and the event that follows them."""

    steps: Sequence[Work]
    end: Handle


class Queue:
    """Work on other libraries' streams, which runs in the order that it was put here.

    It holds each step, and with it the memory that the step reads, until the GPU has run it.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._pending = deque[_Batch]()
        self._spare_events: list[Handle] = []
        weakref.finalize(self, _wait_for, gpu, self._pending).atexit = False

    def put(self, steps: Sequence[Work], stream: int) -> None:
        gpu, handle, pending = self._gpu, c_void_p(stream), self._pending
        with gpu._current():
            while pending and gpu._check("cuEventQuery", pending[0].end, allowed=_NOT_READY):
                self._spare_events.append(pending.popleft().end)
            if pending:
                gpu._check("cuStreamWaitEvent", handle, pending[-1].end, 0)
            pending.append(batch := _Batch(steps, self._event()))
            try:
                for step in steps:
                    gpu._enqueue(step, handle)
            finally:  # The steps before a failed one still run.
                gpu._check("cuEventRecord", batch.end, handle)

    def finish(self) -> None:
        _wait_for(self._gpu, self._pending)
        while self._pending:
            self._spare_events.append(self._pending.popleft().end)

    def _event(self) -> Handle:
        if self._spare_events:
            return self._spare_events.pop()
        return self._gpu._create("cuEventCreate", "cuEventDestroy_v2", _NO_TIMING)


def _wait_for(gpu: Gpu, batches: Sequence[_Batch]) -> None:
    if batches and os.getpid() == gpu._process:  # A forked child has no context.
        with gpu._current():
            gpu._check("cuEventSynchronize", batches[-1].end)


Step = GpuLaunch | Copy | Mark  # Of a graph.
Work = Copy | Move | Graph
