"""The system's C compiler, which links kernels and compiles the two small C files."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from importlib import resources
from pathlib import Path

from crosstune.errors import CrosstuneError
from crosstune.records.types import Device

_VECTOR_FLAGS = {128: ["-msse4.2"], 256: ["-mavx2", "-mfma"], 512: ["-mavx512f", "-mfma"]}


class LinkError(CrosstuneError):
    """The C compiler is missing or failed."""


def compiler() -> list[str]:
    for command in (os.environ.get("CC", ""), "cc", "gcc", "clang"):
        words = shlex.split(command)
        if words and shutil.which(words[0]):
            return words
    raise LinkError("No C compiler was found to link with. Install gcc or clang, or set CC.")


def link(
    objects: Sequence[bytes], sources: Sequence[Path] = (), flags: Sequence[str] = ()
) -> bytes:
    """A shared library of this object code and these C files, with no symbol left undefined."""
    with tempfile.TemporaryDirectory(prefix="crosstune-") as folder:
        library = Path(folder, "library.so")
        inputs = [Path(folder, f"{number}.o") for number in range(len(objects))]
        for path, code in zip(inputs, objects, strict=True):
            path.write_bytes(code)
        inputs += sources
        command = [*compiler(), "-shared", "-fPIC", "-O2", "-s", "-Wl,-z,defs", *flags]
        command += ["-Wl,-z,noexecstack", "-o", str(library), *map(str, inputs), "-pthread", "-lm"]
        # In a session of its own, so that Ctrl-C lets it finish.
        result = subprocess.run(command, capture_output=True, text=True, start_new_session=True)
        if result.returncode:
            raise LinkError(f"Linking with {command[0]} failed: {result.stderr.strip()[-600:]}")
        return library.read_bytes()


def pool_source() -> Path:
    return Path(str(resources.files("crosstune.runtime") / "pool.c"))


@cache
def probe_library(device: Device) -> bytes:
    """The thread pool, with the fixed kernels that measuring needs."""
    probes = Path(str(resources.files("crosstune.measure") / "probes.c"))
    flags = [*_VECTOR_FLAGS[device.vector_bits], "-ffp-contract=fast"]
    return link([], [pool_source(), probes], [*flags, f"-DVECTOR_BYTES={device.vector_bits // 8}"])
