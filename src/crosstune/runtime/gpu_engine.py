"""An artifact's code and weights, made ready to run on a GPU."""

from __future__ import annotations

import itertools
import math
import os
import threading
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from ..arrays import Array, array_type
from ..dtypes import itemsize
from ..errors import GpuError, UsageError
from . import architectures, cuda
from .artifact import ArtifactReader
from .dlpack import DeviceTensor
from .manifest import launches_of
from .modules import Modules

_ALIGNMENT = 256
_MOST_SPARE = 4  # Blocks of outputs that are kept for one stream.


def _check_fit(gpu: cuda.Gpu, manifest: Mapping[str, Any]) -> None:
    if not architectures.runs_on(manifest["target"], gpu.architecture):
        raise GpuError(f"this machine's {gpu.name} is {gpu.architecture}")
    if "cuda" in manifest and not architectures.driver_loads(gpu.driver, manifest["cuda"]):
        raise GpuError(
            f"its code needs a driver for CUDA {manifest['cuda']}, where this machine's is for "
            f"{gpu.driver}"
        )
    phases = (phase for kernel in manifest["kernels"] for phase in kernel["phases"])
    most = max((shared_bytes for *_, shared_bytes in phases), default=0)
    if most > gpu.properties["shared_bytes"]:
        raise GpuError(f"this machine's {gpu.name} cannot give a block {most} bytes to share")


class GpuEngine:
    """Runs one call at a time, since all variants share the weights and the arena."""

    def __init__(self, artifact: ArtifactReader) -> None:
        manifest, self._gpu = artifact.manifest, (gpu := cuda.open_gpu())
        _check_fit(gpu, manifest)
        weights, self._modules = artifact.weights(), Modules(gpu, artifact.library())
        self._memory = [gpu.allocate(size) for size in (len(weights), manifest["arena_bytes"])]
        regions = [memory.address for memory in self._memory]
        gpu.copy(cuda.Copy(weights, regions[0], to_gpu=True))
        self._variants = [
            _Variant(gpu, self._modules, regions, manifest, variant)
            for variant in manifest["variants"]
        ]
        self._queue, self._lock, self._pid = gpu.queue(), threading.Lock(), os.getpid()
        self.threads: int = manifest["threads"]

    def turn(self) -> threading.Lock:
        """Returns the lock to hold from `download` or `start` until `check`."""
        if self._pid != os.getpid():
            raise UsageError(
                "CUDA does not work in the child of a fork. Start processes with the spawn "
                "method, or load the model only after forking."
            )
        return self._lock

    def run(self, variant: int, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        with self.turn():
            self._queue.finish()
            self._variants[variant].run(inputs, outputs)

    def start(
        self, variant: int, inputs: Sequence[Array | DeviceTensor], stream: int
    ) -> list[DeviceTensor]:
        """Puts a run on the stream, and gives the outputs that it will fill."""
        steps, outputs = self._variants[variant].steps(inputs, stream)
        self._queue.put(steps, stream)
        return outputs

    def check(self, variant: int) -> None:
        """After `start`, raises what `run` would. It waits only if the model looks indices up."""
        if self._variants[variant].can_fail:
            self._queue.finish()
        self._variants[variant].check()

    def download(self, tensor: DeviceTensor, stream: int) -> Array:
        array = np.empty(tensor.shape, tensor.dtype)
        self._queue.put([cuda.Copy(array, tensor.address, to_gpu=False)], stream)
        self._queue.finish()
        return array


class _Lease:
    """A block of memory that is spare again once no tensor lies in it."""

    def __init__(self, block: cuda.Handle, spares: deque[cuda.Handle]) -> None:
        self.block, self._spares = block, spares

    def __del__(self) -> None:
        self._spares.append(self.block)


class _Variant:
    """One set of shapes. Its inputs are adjacent, as are its outputs, so one copy moves either."""

    def __init__(
        self,
        gpu: cuda.Gpu,
        modules: Modules,
        shared_regions: Sequence[int],
        manifest: Mapping[str, Any],
        variant: Mapping[str, Any],
    ) -> None:
        self._gpu, self._count = gpu, len(variant["inputs"])
        ends = *variant["inputs"], *variant["outputs"]
        self._specs = [(tuple(x["shape"]), x["dtype"]) for x in ends]
        self._sizes = [math.prod(shape) * itemsize(dtype) for shape, dtype in self._specs]
        self._starts = [0, *itertools.accumulate(size + -size % _ALIGNMENT for size in self._sizes)]
        self._ends = gpu.allocate(self._starts[-1])
        launches = list(launches_of(manifest, variant))
        self._errors = [call.get("index_error") for call, _ in launches]
        self.can_fail = any(self._errors)
        # Kernels write these straight into the host's memory, and only when they fail.
        self._status = gpu.pinned(4 * len(launches)).view(np.int32)
        self._status[:] = 0
        regions = [*shared_regions, *(self._ends.address + start for start in self._starts)]
        self._kernels = [
            cuda.GpuLaunch(
                modules.function(symbol),
                *(blocks, threads, shared_bytes),
                [
                    self._status.ctypes.data + 4 * n,
                    *(regions[region] + at for region, at in call["addresses"]),
                ],
                manifest.get("overlaps", False),
            )
            for n, (call, (symbol, blocks, threads, shared_bytes)) in enumerate(launches)
        ]
        # Work that still reads an output is ahead of the next run only on that same stream.
        self._spares: dict[int, deque[cuda.Handle]] = defaultdict(partial(deque, (), _MOST_SPARE))

        host, middle = gpu.pinned(self._starts[-1]), self._starts[self._count]
        self._staged = [
            host[start : start + size].view(array_type(dtype)).reshape(shape)
            for start, size, (shape, dtype) in zip(
                self._starts, self._sizes, self._specs, strict=False
            )
        ]
        upload = cuda.Copy(host[:middle], self._ends.address, to_gpu=True)
        download = cuda.Copy(host[middle:], self._ends.address + middle, to_gpu=False)
        self._from_host = gpu.graph([upload, *self._kernels, download])

    @cached_property
    def _on_device(self) -> cuda.Graph:
        return self._gpu.graph(self._kernels)

    def check(self) -> None:
        if self.can_fail and self._status.any():
            first, self._status[:] = int(self._status.argmax()), 0
            raise UsageError(self._errors[first])

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        for staged, array in zip(self._staged, inputs, strict=False):
            staged[...] = array
        self._status[:] = 0
        self._from_host()
        for array, staged in zip(outputs, self._staged[self._count :], strict=True):
            array[...] = staged
        self.check()

    def steps(
        self, inputs: Sequence[Array | DeviceTensor], stream: int
    ) -> tuple[list[cuda.Work], list[DeviceTensor]]:
        """Returns a run's work and outputs. The graph's addresses are fixed, so data is copied."""
        base, middle = self._ends.address, self._starts[self._count]
        steps: list[cuda.Work] = [
            cuda.Move(base + start, x.address, size, x.owner)
            if isinstance(x, DeviceTensor)
            else cuda.Copy(x.copy(), base + start, to_gpu=True)  # Ours is never pinned.
            for x, start, size in zip(inputs, self._starts, self._sizes, strict=False)
        ]
        spares, size = self._spares[stream], self._starts[-1] - middle
        lease = _Lease(spares.pop() if spares else self._gpu.allocate(size), spares)
        block = lease.block.address
        places = zip(self._starts[self._count :], self._specs[self._count :], strict=False)
        outputs = [DeviceTensor(block + start - middle, *spec, lease) for start, spec in places]
        return [*steps, self._on_device, cuda.Move(block, base + middle, size)], outputs
