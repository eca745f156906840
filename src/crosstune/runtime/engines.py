"""An artifact's code and weights, made ready to run on the CPU or on a GPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from crosstune.arrays import Array
from crosstune.errors import ArtifactError, GpuError
from crosstune.runtime import cpu
from crosstune.runtime.artifact import FIRST_INPUT, ArtifactReader
from crosstune.runtime.gpu_engine import GpuEngine
from crosstune.runtime.manifest import launches_of
from crosstune.runtime.native import Address, Launch, Library, Pool, Schedule, allocate, local_size
from crosstune.runtime.probing import probed_values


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
        if not cpu.is_target(target):
            raise ArtifactError(f"it was built for {target}. Tune it again on this machine")
        if missing := cpu.missing_instructions(target):
            raise ArtifactError(
                f"it was built for {target}, and this CPU lacks {', '.join(missing)}. Tune it "
                "again on this machine, or with a --target that it can run"
            )
        library = Library(artifact.library())
        self._memory = artifact.weights(), allocate(manifest["arena_bytes"])
        pool, local = Pool(library, threads), allocate(local_size(manifest["local_bytes"], threads))
        self.schedules, self._manifest = [], manifest
        self._schedulers: list[Callable[[slice, Sequence[int]], Schedule]] = []
        for variant in manifest["variants"]:
            launches = [
                Launch(library.function(symbol), tasks, [Address(*x) for x in call["addresses"]])
                for call, (symbol, tasks) in launches_of(manifest, variant)
            ]
            regions = [memory.ctypes.data for memory in self._memory]
            regions += [0] * (len(variant["inputs"]) + len(variant["outputs"]))
            self._schedulers.append(partial(_schedule, pool, launches, local))
            self.schedules.append(self._schedulers[-1](slice(None), regions))

    def run(self, variant: int, inputs: Sequence[Array], outputs: Sequence[Array]) -> int:
        """The number of the first launch that met a bad index, or -1."""
        schedule = self.schedules[variant]
        schedule.regions[FIRST_INPUT:] = [x.ctypes.data for x in (*inputs, *outputs)]
        return schedule.run()

    def probed(
        self, variant: int, inputs: Sequence[Array], outputs: Sequence[Array]
    ) -> dict[str, Array]:
        regions, schedule = [*self._memory, *inputs, *outputs], self._schedulers[variant]
        addresses = [memory.ctypes.data for memory in regions]
        own = self._manifest["variants"][variant]
        return probed_values(self._manifest, own, regions, lambda x: schedule(x, addresses).run())


def _schedule(
    pool: Pool, launches: Sequence[Launch], local: Array, part: slice, regions: Sequence[int]
) -> Schedule:
    return Schedule(pool, launches[part], regions, local)
