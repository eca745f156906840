"""The C compiler for a target, which links kernels and compiles the two small C files."""

from __future__ import annotations

import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from functools import cache
from importlib import resources
from pathlib import Path

from crosstune.errors import CrosstuneError
from crosstune.files import scratch_folder
from crosstune.records.types import Device
from crosstune.runtime.cpu import INSTRUCTION_SETS

_VECTOR_FLAGS = {
    "x86-64-v2": ["-msse4.2"],
    "x86-64-v3": ["-mavx2", "-mfma"],
    "x86-64-v4": ["-mavx512f", "-mfma"],
    "aarch64": [],
}


class LinkError(CrosstuneError):
    """The C compiler is missing or failed."""


def compiler(isa: str) -> list[str]:
    architecture = INSTRUCTION_SETS[isa].architecture
    if architecture == platform.machine():
        variable, commands, package = "CC", ["cc", "gcc", "clang"], "gcc or clang"
    else:
        variable, commands = f"CC_{architecture.upper()}", [f"{architecture}-linux-gnu-gcc"]
        package = f"gcc-{architecture.replace('_', '-')}-linux-gnu"
    for command in (os.environ.get(variable, ""), *commands):
        words = shlex.split(command)
        if words and shutil.which(words[0]):
            return words
    raise LinkError(
        f"No C compiler was found to link {isa} code with. Install {package}, or set {variable}."
    )


def _run_compiler(isa: str, flags: Sequence[str], objects: Sequence[bytes] = ()) -> bytes:
    with scratch_folder() as folder:
        inputs = [Path(folder, f"{number}.o") for number in range(len(objects))]
        for path, code in zip(inputs, objects, strict=True):
            path.write_bytes(code)
        output = Path(folder, "output")
        command = [*compiler(isa), "-o", str(output), *map(str, inputs), *flags]
        env = os.environ | {"TMPDIR": str(folder)}  # Its own files go too, if it is killed.
        # In a session of its own, so that Ctrl-C lets it finish.
        result = subprocess.run(
            command, capture_output=True, text=True, start_new_session=True, env=env
        )
        if result.returncode:
            raise LinkError(f"The C compiler {command[0]} failed: {result.stderr.strip()[-600:]}")
        return output.read_bytes()


def _compile(isa: str, package: str, name: str, flags: Sequence[str] = ()) -> bytes:
    source = str(resources.files(f"crosstune.{package}") / name)
    return _run_compiler(isa, ["-c", "-O2", "-fPIC", "-pthread", *flags, source])


def link(isa: str, objects: Sequence[bytes]) -> bytes:
    """A shared library of this object code, with no symbol left undefined."""
    flags = ["-shared", "-s", "-Wl,-z,defs", "-Wl,-z,noexecstack", "-pthread", "-lm"]
    return _run_compiler(isa, flags, objects)


@cache
def pool_object(isa: str) -> bytes:
    return _compile(isa, "runtime", "pool.c")


@cache
def probe_library(device: Device) -> bytes:
    """The thread pool, with the fixed kernels that measuring needs."""
    flags = ["-ffp-contract=fast", f"-DVECTOR_BYTES={device.vector_bits // 8}"]
    probes = _compile(device.isa, "measure", "probes.c", [*flags, *_VECTOR_FLAGS[device.isa]])
    return link(device.isa, [pool_object(device.isa), probes])
