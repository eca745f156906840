"""Writes the artifact file that `runtime/artifact.py` reads."""

from __future__ import annotations

import hashlib
import json
import shutil
import struct
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from typing import IO, Any

import numpy as np

from crosstune.arrays import Array
from crosstune.runtime.artifact import FORMAT, TOKENIZER, VERSION, WEIGHTS_ALIGNMENT, folder_of

_PIECE_WORDS = 1 << 16
_PADDING_ID = 0xD935  # Of a zip's extra field that only pads, as Android's tools have it.
_HEADER_BYTES = 30 + 20 + 6  # Without the name: its fixed part, the large sizes, the least padding.


class Checksum:
    """Fletcher's, of 32-bit words in 64-bit sums, as `memory.c` works it out."""

    def __init__(self) -> None:
        self.plain = self.running = self.size_bytes = 0

    def add(self, data: Array) -> None:
        """Its bytes are a multiple of four."""
        words = data.view("<u4")
        for start in range(0, len(words), _PIECE_WORDS):
            sums = np.cumsum(words[start : start + _PIECE_WORDS], dtype=np.uint64)
            self.running = (self.running + len(sums) * self.plain + int(sums.sum())) % 2**64
            self.plain = (self.plain + int(sums[-1])) % 2**64
        self.size_bytes += data.nbytes


def _open_weights(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    """The member's bytes start at an aligned place in the file, so that they can be mapped."""
    info = zipfile.ZipInfo(name)
    padding = -(archive.start_dir + _HEADER_BYTES + len(name)) % WEIGHTS_ALIGNMENT
    info.extra = struct.pack("<HHH", _PADDING_ID, 2 + padding, WEIGHTS_ALIGNMENT) + bytes(padding)
    return archive.open(info, "w", force_zip64=True)


class ArtifactWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self._archive, self.checksum = zipfile.ZipFile(file, "w"), Checksum()

    def write_weights(self, arrays: Iterable[Array], may_repeat: bool) -> list[int]:
        """Streams the arrays out and returns their offsets. Repeats are found and stored once."""
        offsets: list[int] = []
        written: dict[bytes | int, int] = {}
        with _open_weights(self._archive, "weights.bin") as member:
            for array in arrays:
                data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
                key = hashlib.sha256(data.data).digest() if may_repeat else len(offsets)
                if key not in written:
                    written[key], whole = self.checksum.size_bytes, len(data) // 64 * 64
                    for part in (data[:whole], np.pad(data[whole:], (0, -len(data) % 64))):
                        member.write(part.data)
                        self.checksum.add(part)
                offsets.append(written[key])
        return offsets

    def finish(
        self,
        manifest: Mapping[str, Any],
        library: bytes,
        samples: Mapping[tuple[int, int], Array],
        history: Mapping[str, Any] | None,
        tokenizer: str | None = None,
    ) -> None:
        if tokenizer:
            self._archive.writestr(TOKENIZER, tokenizer, zipfile.ZIP_DEFLATED, 1)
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


def merge(file: IO[bytes], targets: Sequence[IO[bytes]]) -> None:
    """Each is an artifact for one target."""
    with zipfile.ZipFile(file, "w") as merged:
        for number, target in enumerate(targets):
            copy_members(target, merged, folder_of(number))


def copy_members(artifact: IO[bytes], to: zipfile.ZipFile, folder: str) -> None:
    with zipfile.ZipFile(artifact) as archive:
        for name in archive.namelist():
            new, is_weights = folder + name, name.endswith("weights.bin")
            copy = _open_weights(to, new) if is_weights else to.open(new, "w", force_zip64=True)
            with archive.open(name) as source, copy:
                shutil.copyfileobj(source, copy, 1 << 22)
