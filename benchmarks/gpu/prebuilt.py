"""Candidates that were compiled beforehand, for a machine with a driver and no compiler."""

import zipfile
from pathlib import Path

from crosstune.compiler.backends import CudaBackend
from crosstune.compiler.objects import CudaCompiler
from crosstune.kernel.types import Kernel
from crosstune.records.types import Candidate, Device
from crosstune.space.candidates import phase_symbols

ARCHIVE = "prebuilt.zip"


def member(kernel: Kernel, candidate: Candidate) -> str:
    return phase_symbols(kernel, candidate, 1)[0]


class Shelf(CudaCompiler):
    def __init__(self, device: Device, folder: Path = Path(__file__).parents[2]) -> None:
        self._path = folder / ARCHIVE

    def build(self, kernel: Kernel, candidate: Candidate) -> bytes:
        with zipfile.ZipFile(self._path) as archive:
            return archive.read(member(kernel, candidate))


class PrebuiltBackend(CudaBackend):
    compiler, most_builders = Shelf, 1

    def versions(self) -> dict[str, str]:
        return {"cuda": "PTX, compiled by the driver"}
