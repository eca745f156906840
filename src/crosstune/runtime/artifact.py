"""The artifact file: an uncompressed zip of a manifest, a shared library and the weights.

A file for several targets has those for each, and all but the first target's lie in folders.
"""

from __future__ import annotations

import io
import itertools
import json
import lzma
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from ..arrays import array_type, resized
from ..dtypes import HALVES
from ..errors import ArtifactError, UsageError
from . import cpu, formulas
from .manifest import check_history, check_manifest
from .native import allocate

FORMAT = "crosstune-artifact"
VERSION = 2
WEIGHTS_ALIGNMENT = 64  # Of their place in the file.
# The memory regions that addresses in a manifest name. Inputs follow these, and then outputs.
WEIGHTS, ARENA, FIRST_INPUT = range(3)

_CHUNK_BYTES = 1 << 22
# All that damage can raise, first in the zip and then in what it holds.
_DAMAGE = (
    *(zipfile.BadZipFile, EOFError, RuntimeError, struct.error, zlib.error, lzma.LZMAError),
    *(ArithmeticError, AttributeError, LookupError, MemoryError, TypeError, ValueError),
)


def folder_of(number: int) -> str:
    """That of a target's members."""
    return f"targets/{number}/" if number else ""


def _manifests(archive: zipfile.ZipFile) -> Iterator[tuple[str, dict[str, Any]]]:
    for folder in map(folder_of, itertools.count()):
        if folder and f"{folder}manifest.json" not in archive.namelist():
            return
        manifest = json.loads(archive.read(f"{folder}manifest.json"))
        if manifest["format"] != FORMAT:
            raise ValueError("its manifest is of another kind")
        if manifest["version"] > VERSION:
            raise ArtifactError(
                f"it is in format {manifest['version']}, and this crosstune reads up to "
                f"{VERSION}. Upgrade crosstune"
            )
        yield folder, manifest


class ArtifactReader:
    """It reads the members of one `target`: by default, the best that this CPU can run.

    `stored` is its manifest. `manifest` is the same, but for ranges it is at their typical sizes.
    """

    def __init__(self, file: IO[bytes], target: str | None = None) -> None:
        self._file, self._archive = file, zipfile.ZipFile(file)
        self.path = Path(file.name).absolute()
        builds = {x["target"]: (folder, x) for folder, x in _manifests(self._archive)}
        self.targets: list[str] = list(builds)
        if target is not None and target not in builds:
            raise ArtifactError(f"it has no code for {target}. It is for {' and '.join(builds)}")
        chosen = target or (cpu.best_target(self.targets) if len(builds) > 1 else self.targets[0])
        self._folder, self.stored = builds[chosen]
        self.is_ranged = "formulas" in self.stored
        self.manifest = self.stored
        if self.is_ranged:
            self.manifest = formulas.at_shapes(
                self.stored, formulas.shapes_for(self.stored, {}) or ()
            )
        check_manifest(self.manifest, self.weight_bytes)

    def at(
        self, given: Mapping[str, Sequence[int]]
    ) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
        """A manifest with the one variant that has those shapes, and valid inputs for it."""
        if self.is_ranged and (shapes := formulas.shapes_for(self.stored, given)):
            pairs = zip(self.sample_inputs()[0].items(), shapes, strict=True)
            feed = {name: resized(x, shape) for (name, x), shape in pairs}
            return formulas.at_shapes(self.stored, shapes), feed
        known = []
        for variant, feed in zip(self.manifest["variants"], self.sample_inputs(), strict=True):
            known.append({name: x.shape for name, x in feed.items()})
            if (
                not self.is_ranged
                and {n: tuple(x) for n, x in given.items()}.items() <= known[-1].items()
            ):
                return self.manifest | {"variants": [variant]}, feed
        takes = formulas.describe(self.stored) if self.is_ranged else "; or ".join(map(str, known))
        raise UsageError(f"{self.path}: --shape does not fit it. It takes {takes}.")

    @property
    def fingerprint(self) -> list[int]:
        """It differs between files that hold other code or other weights."""
        members = self._archive.infolist()
        return [x.CRC for x in members if x.filename.endswith(("model.so", "weights.bin"))]

    def weights_place(self) -> tuple[str, int]:
        """A path that leads to this very file while it is open, and their offset in it."""
        header = self._archive.getinfo(f"{self._folder}weights.bin").header_offset
        self._file.seek(header + 26)
        name_bytes, extra_bytes = struct.unpack("<HH", self._file.read(4))
        return f"/proc/self/fd/{self._file.fileno()}", header + 30 + name_bytes + extra_bytes

    def _read(self, name: str) -> bytes:
        return self._archive.read(self._folder + name)

    def verify(self) -> None:
        """Checks every member's checksum. Otherwise only those that are read are checked."""
        if damaged := self._archive.testzip():
            raise ValueError(f"{damaged} is not as it was written")
        self.library()

    def history(self) -> dict[str, Any]:
        if f"{self._folder}history.json" not in self._archive.namelist():
            return {}
        history: dict[str, Any] = json.loads(self._read("history.json"))
        check_history(history, self.manifest)
        return history

    @property
    def weight_bytes(self) -> int:
        return self._archive.getinfo(f"{self._folder}weights.bin").file_size

    def library(self) -> bytes:
        code = self._read("model.so")
        if code.startswith(b"\x7fELF"):  # The loader would map pages that are not there.
            start, size, count = struct.unpack_from("<Q10xHH", code, 40)  # The section headers.
            if start + size * count > len(code):
                raise ValueError("model.so is cut off")
        return code

    def weights(self) -> NDArray[np.uint8]:
        weights = allocate(self.weight_bytes)
        with self._archive.open(f"{self._folder}weights.bin") as member:
            for start in range(0, len(weights), _CHUNK_BYTES):
                chunk = np.frombuffer(member.read(_CHUNK_BYTES), np.uint8)
                weights[start : start + _CHUNK_BYTES] = chunk
        return weights

    def sample_inputs(self) -> list[dict[str, NDArray[Any]]]:
        """Valid inputs for each variant: stored ones for indices and masks, random floats."""
        rng = np.random.default_rng(0)

        def sample(spec: Mapping[str, Any], member: str) -> NDArray[Any]:
            if "fixed" in spec:
                return np.array(spec["fixed"], spec["dtype"]).reshape(spec["shape"])
            if spec["dtype"] in ("float32", *HALVES):
                return np.asarray(rng.standard_normal(spec["shape"]), array_type(spec["dtype"]))
            array = np.asarray(np.load(io.BytesIO(self._read(member)), allow_pickle=False))
            if (list(array.shape), array.dtype) != (spec["shape"], spec["dtype"]):
                raise ValueError(f"{member} does not fit its input")
            return array

        return [
            {x["name"]: sample(x, f"samples/{v}/{n}.npy") for n, x in enumerate(variant["inputs"])}
            for v, variant in enumerate(self.manifest["variants"])
        ]


@contextmanager
def read_artifact(path: Path, target: str | None = None) -> Iterator[ArtifactReader]:
    """Whatever goes wrong with the file inside this block becomes an ArtifactError naming it."""
    try:
        with path.open("rb") as file:
            yield ArtifactReader(file, target)
    except UsageError:
        raise
    except ArtifactError as error:
        raise ArtifactError(f"{path}: {error}.") from None
    except OSError as error:
        reason = error.strerror or error
        raise ArtifactError(
            f"{path}: it cannot be read ({reason}). Name a file that `crosstune tune` wrote."
        ) from None
    except _DAMAGE as error:
        raise ArtifactError(
            f"{path}: it is damaged, or is not a tuned model ({error}). Copy it again, or make "
            "it with `crosstune tune`."
        ) from None
