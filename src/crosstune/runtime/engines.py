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


def launches_of(
    manifest: Mapping[str, Any], variant: Mapping[str, Any]
) -> Iterator[tuple[dict[str, Any], list[Any]]]:
    """Each phase of each of the variant's calls, beside that call."""
    for call in variant["calls"]:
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
    """The variants share the weights, the arena and the threads."""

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
        self._memory = artifact.weights(), allocate(manifest["arena_bytes"])
        pool, local = Pool(library, threads), allocate(local_size(manifest["local_bytes"], threads))
        self.schedules = []
        for variant in manifest["variants"]:
            launches = [
                Launch(library.function(symbol), tasks, [Address(*x) for x in call["addresses"]])
                for call, (symbol, tasks) in launches_of(manifest, variant)
            ]
            regions = [memory.ctypes.data for memory in self._memory]
            regions += [0] * (len(variant["inputs"]) + len(variant["outputs"]))
            self.schedules.append(Schedule(pool, launches, regions, local))

    def run(self, variant: int, inputs: Arrays, outputs: Arrays) -> int:
        """The number of the first launch that met a bad index, or -1."""
        schedule = self.schedules[variant]
        schedule.regions[FIRST_INPUT:] = [x.ctypes.data for x in (*inputs, *outputs)]
        return schedule.run()


class GpuEngine:
    def __init__(self, artifact: ArtifactReader) -> None:
        manifest, gpu = artifact.manifest, cuda.open_gpu()
        target = manifest["target"]
        # Code runs on later GPUs of its own generation, which is all but the last digit.
        if gpu.architecture[:-1] != target[:-1] or gpu.architecture < target:
            raise GpuError(f"this machine's {gpu.name} is {gpu.architecture}")
        phases = (phase for kernel in manifest["kernels"] for phase in kernel["phases"])
        most = max((shared_bytes for *_, shared_bytes in phases), default=0)
        if most > gpu.properties["shared_bytes"]:
            raise GpuError(f"this machine's {gpu.name} cannot give a block {most} bytes to share")
        weights, self._modules = artifact.weights(), Modules(gpu, artifact.library())
        self._memory = [gpu.allocate(size) for size in (len(weights), manifest["arena_bytes"])]
        regions = [memory.address for memory in self._memory]
        gpu.copy(cuda.Copy(weights, regions[0], to_gpu=True))
        self._runs = [
            _GpuRun(gpu, self._modules, regions, variant, list(launches_of(manifest, variant)))
            for variant in manifest["variants"]
        ]

    def run(self, variant: int, inputs: Arrays, outputs: Arrays) -> int:
        return self._runs[variant](inputs, outputs)


class _GpuRun:
    """One graph. Inputs, status words and outputs lie side by side, so two copies do."""

    def __init__(
        self,
        gpu: cuda.Gpu,
        modules: Modules,
        shared_regions: Sequence[int],
        variant: Mapping[str, Any],
        launches: Sequence[tuple[dict[str, Any], list[Any]]],
    ) -> None:
        count = len(variant["inputs"])
        specs = [(x["shape"], x["dtype"]) for x in (*variant["inputs"], *variant["outputs"])]
        specs.insert(count, ((max(len(launches), 1),), "int32"))
        sizes = [math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in specs]
        starts = [0, *itertools.accumulate(size + -size % _ALIGNMENT for size in sizes)]
        host = gpu.pinned(starts[-1])
        views = [
            host[start : start + size].view(dtype).reshape(shape)
            for start, size, (shape, dtype) in zip(starts, sizes, specs, strict=False)
        ]
        self._inputs, self._status, self._outputs = views[:count], views[count], views[count + 1 :]

        self._ends = gpu.allocate(len(host))
        regions = [*shared_regions, *(self._ends.address + start for start in starts)]
        status = regions.pop(FIRST_INPUT + count)
        kernels = [
            cuda.GpuLaunch(
                modules.function(symbol),
                *(blocks, threads, shared_bytes),
                [status + 4 * n, *(regions[region] + at for region, at in call["addresses"])],
            )
            for n, (call, (symbol, blocks, threads, shared_bytes)) in enumerate(launches)
        ]
        upload = cuda.Copy(host[: starts[count + 1]], self._ends.address, to_gpu=True)
        download = cuda.Copy(host[starts[count] :], status, to_gpu=False)
        self._graph = gpu.graph([upload, *kernels, download])

    def __call__(self, inputs: Arrays, outputs: Arrays) -> int:
        for staged, array in zip(self._inputs, inputs, strict=True):
            staged[...] = array
        self._status[:] = 0
        self._graph()
        for array, staged in zip(outputs, self._outputs, strict=True):
            array[...] = staged
        return int(self._status.argmax()) if self._status.any() else -1
