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


def _run_compiler(flags: Sequence[str], objects: Sequence[bytes] = ()) -> bytes:
    with tempfile.TemporaryDirectory(prefix="crosstune-") as folder:
        inputs = [Path(folder, f"{number}.o") for number in range(len(objects))]
        for path, code in zip(inputs, objects, strict=True):
            path.write_bytes(code)
        output = Path(folder, "output")
        command = [*compiler(), "-o", str(output), *map(str, inputs), *flags]
        # In a session of its own, so that Ctrl-C lets it finish.
        result = subprocess.run(command, capture_output=True, text=True, start_new_session=True)
        if result.returncode:
            raise LinkError(f"The C compiler {command[0]} failed: {result.stderr.strip()[-600:]}")
        return output.read_bytes()


def _compile(package: str, name: str, flags: Sequence[str] = ()) -> bytes:
    source = str(resources.files(f"crosstune.{package}") / name)
    return _run_compiler(["-c", "-O2", "-fPIC", "-pthread", *flags, source])


def link(objects: Sequence[bytes]) -> bytes:
    """A shared library of this object code, with no symbol left undefined."""
    flags = ["-shared", "-s", "-Wl,-z,defs", "-Wl,-z,noexecstack", "-pthread", "-lm"]
    return _run_compiler(flags, objects)


@cache
def pool_object() -> bytes:
    return _compile("runtime", "pool.c")


@cache
def probe_library(device: Device) -> bytes:
    """The thread pool, with the fixed kernels that measuring needs."""
    flags = ["-ffp-contract=fast", f"-DVECTOR_BYTES={device.vector_bits // 8}"]
    probes = _compile("measure", "probes.c", [*flags, *_VECTOR_FLAGS[device.vector_bits]])
    return link([pool_object(), probes])
