"""The artifact file: an uncompressed zip of a manifest, a shared library and the weights."""

from __future__ import annotations

import hashlib
import io
import json
import lzma
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from crosstune.arrays import array_type
from crosstune.dtypes import HALVES
from crosstune.errors import ArtifactError
from crosstune.runtime.manifest import check_history, check_manifest
from crosstune.runtime.native import allocate

FORMAT = "crosstune-artifact"
VERSION = 1
# The memory regions that addresses in a manifest name. Inputs follow these, and then outputs.
WEIGHTS, ARENA, FIRST_INPUT = range(3)

_CHUNK_BYTES = 1 << 22
# All that damage can raise, first in the zip and then in what it holds.
_DAMAGE = (
    *(zipfile.BadZipFile, EOFError, RuntimeError, struct.error, zlib.error, lzma.LZMAError),
    *(ArithmeticError, AttributeError, LookupError, MemoryError, TypeError, ValueError),
)


class ArtifactWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self._archive = zipfile.ZipFile(file, "w")

    def write_weights(self, arrays: Iterable[NDArray[Any]], may_repeat: bool) -> list[int]:
        """Streams the arrays out and returns their offsets. Repeats are found and stored once."""
        offsets: list[int] = []
        size = 0
        written: dict[bytes | int, int] = {}
        with self._archive.open("weights.bin", "w", force_zip64=True) as member:
            for array in arrays:
                data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
                key = hashlib.sha256(data.data).digest() if may_repeat else len(offsets)
                if key not in written:
                    written[key] = size
                    size += member.write(data.data) + member.write(bytes(-len(data) % 64))
                offsets.append(written[key])
        return offsets

    def finish(
        self,
        manifest: Mapping[str, Any],
        library: bytes,
        samples: Mapping[tuple[int, int], NDArray[Any]],
        history: Mapping[str, Any] | None,
    ) -> None:
        if history:
            self._archive.writestr("history.json", json.dumps(history))
        self._archive.writestr("model.so", library)
        for (variant, number), sample in samples.items():
            with self._archive.open(f"samples/{variant}/{number}.npy", "w") as member:
                np.save(member, sample, allow_pickle=False)
        stamped = {"format": FORMAT, "version": VERSION, **manifest}
        self._archive.writestr("manifest.json", json.dumps(stamped))

    def __enter__(self) -> ArtifactWriter:
        return self

    def __exit__(self, *exception: object) -> None:
        self._archive.close()


class ArtifactReader:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self.manifest: dict[str, Any] = json.loads(archive.read("manifest.json"))
        if self.manifest["format"] != FORMAT:
            raise ValueError("its manifest is of another kind")
        if self.manifest["version"] > VERSION:
            raise ArtifactError(
                f"it is in format {self.manifest['version']}, and this crosstune reads up to "
                f"{VERSION}. Upgrade crosstune"
            )
        check_manifest(self.manifest, self.weight_bytes)

    def verify(self) -> None:
        """Checks every member's checksum. Otherwise only those that are read are checked."""
        if damaged := self._archive.testzip():
            raise ValueError(f"{damaged} is not as it was written")
        self.library()

    def history(self) -> dict[str, Any]:
        if "history.json" not in self._archive.namelist():
            return {}
        history: dict[str, Any] = json.loads(self._archive.read("history.json"))
        check_history(history, self.manifest)
        return history

    @property
    def weight_bytes(self) -> int:
        return self._archive.getinfo("weights.bin").file_size

    def library(self) -> bytes:
        code = self._archive.read("model.so")
        if code.startswith(b"\x7fELF"):  # The loader would map pages that are not there.
            start, size, count = struct.unpack_from("<Q10xHH", code, 40)  # The section headers.
            if start + size * count > len(code):
                raise ValueError("model.so is cut off")
        return code

    def weights(self) -> NDArray[np.uint8]:
        weights = allocate(self.weight_bytes)
        with self._archive.open("weights.bin") as member:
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
            array = np.asarray(np.load(io.BytesIO(self._archive.read(member)), allow_pickle=False))
            if (list(array.shape), array.dtype) != (spec["shape"], spec["dtype"]):
                raise ValueError(f"{member} does not fit its input")
            return array

        return [
            {x["name"]: sample(x, f"samples/{v}/{n}.npy") for n, x in enumerate(variant["inputs"])}
            for v, variant in enumerate(self.manifest["variants"])
        ]


@contextmanager
def read_artifact(path: Path) -> Iterator[ArtifactReader]:
    """Whatever goes wrong with the file inside this block becomes an ArtifactError naming it."""
    try:
        with zipfile.ZipFile(path) as archive:
            yield ArtifactReader(archive)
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
