"""An artifact's code and weights, made ready to run on the CPU or on a GPU."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crosstune.errors import ArtifactError, GpuError
from crosstune.runtime import cpu, cuda
from crosstune.runtime.artifact import FIRST_INPUT, ArtifactReader
from crosstune.runtime.modules import Modules
from crosstune.runtime.native import Address, Launch, Library, Pool, Schedule, allocate, local_size

Arrays = Sequence[NDArray[Any]]

_ALIGNMENT = 256


def launches_of(manifest: Mapping[str, Any]) -> Iterator[tuple[dict[str, Any], list[Any]]]:
    """Each phase of each call, beside that call."""
    for call in manifest["calls"]:
        for phase in manifest["kernels"][call["kernel"]]["phases"]:
            yield call, phase


def open_engine(artifact: ArtifactReader, threads: int) -> CpuEngine | GpuEngine:
    target = artifact.manifest["target"]
    if not target.startswith("sm_"):
        return CpuEngine(artifact, threads)
    try:
        return GpuEngine(artifact)
    except GpuError as error:
        raise ArtifactError(
            f"it was built for cuda:{target}, and {error}. Load it beside such a GPU, or tune it "
            "again on this machine"
        ) from None


class CpuEngine:
    def __init__(self, artifact: ArtifactReader, threads: int) -> None:
        manifest = artifact.manifest
        target = manifest["target"]
        if target not in cpu.INSTRUCTION_SETS:
            raise ArtifactError(f"it was built for {target}. Tune it again on this machine")
        if missing := cpu.missing_instructions(target):
            raise ArtifactError(
                f"it was built for {target}, and this CPU lacks {', '.join(missing)}. Tune it "
                "again on this machine, or with a --target that it can run"
            )
        library = Library(artifact.library())
        launches = [
            Launch(library.function(symbol), tasks, [Address(*x) for x in call["addresses"]])
            for call, (symbol, tasks) in launches_of(manifest)
        ]
        self._memory = artifact.weights(), allocate(manifest["arena_bytes"])
        regions = [memory.ctypes.data for memory in self._memory]
        regions += [0] * (len(manifest["inputs"]) + len(manifest["outputs"]))
        local = allocate(local_size(manifest["local_bytes"], threads))
        self.schedule = Schedule(Pool(library, threads), launches, regions, local)

    def run(self, inputs: Arrays, outputs: Arrays) -> int:
        """The number of the first launch that met a bad index, or -1."""
        self.schedule.regions[FIRST_INPUT:] = [x.ctypes.data for x in (*inputs, *outputs)]
        return self.schedule.run()


class GpuEngine:
    """A run is one graph. Inputs, status words and outputs lie side by side, so two copies do."""

    def __init__(self, artifact: ArtifactReader) -> None:
        manifest, gpu = artifact.manifest, cuda.open_gpu()
        target, launches = manifest["target"], list(launches_of(manifest))
        # Code runs on later GPUs of its own generation, which is all but the last digit.
        if gpu.architecture[:-1] != target[:-1] or gpu.architecture < target:
            raise GpuError(f"this machine's {gpu.name} is {gpu.architecture}")
        if (most := max(phase[3] for _, phase in launches)) > gpu.properties["shared_bytes"]:
            raise GpuError(f"this machine's {gpu.name} cannot give a block {most} bytes to share")

        count = len(manifest["inputs"])
        specs = [(x["shape"], x["dtype"]) for x in (*manifest["inputs"], *manifest["outputs"])]
        specs.insert(count, ((len(launches),), "int32"))
        sizes = [math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in specs]
        starts = [0, *itertools.accumulate(size + -size % _ALIGNMENT for size in sizes)]
        host, weights = gpu.pinned(starts[-1]), artifact.weights()
        views = [
            host[start : start + size].view(dtype).reshape(shape)
            for start, size, (shape, dtype) in zip(starts, sizes, specs, strict=False)
        ]
        self._inputs, self._status, self._outputs = views[:count], views[count], views[count + 1 :]

        self._memory = [gpu.allocate(n) for n in (len(weights), manifest["arena_bytes"], len(host))]
        *regions, ends = (memory.address for memory in self._memory)
        gpu.copy(cuda.Copy(weights, regions[0], to_gpu=True))
        regions += [ends + start for start in starts]
        status = regions.pop(FIRST_INPUT + count)
        self._modules = Modules(gpu, artifact.library())
        self.launches = [
            cuda.Launch(
                self._modules.function(symbol),
                *(blocks, threads, shared_bytes),
                [status + 4 * n, *(regions[region] + at for region, at in call["addresses"])],
            )
            for n, (call, (symbol, blocks, threads, shared_bytes)) in enumerate(launches)
        ]
        upload = cuda.Copy(host[: starts[count + 1]], ends, to_gpu=True)
        download = cuda.Copy(host[starts[count] :], status, to_gpu=False)
        self._graph = gpu.graph([upload, *self.launches, download])

    def run(self, inputs: Arrays, outputs: Arrays) -> int:
        for staged, array in zip(self._inputs, inputs, strict=True):
            staged[...] = array
        self._status[:] = 0
        self._graph()
        for array, staged in zip(outputs, self._outputs, strict=True):
            array[...] = staged
        return int(self._status.argmax()) if self._status.any() else -1
