"""Compiles CUDA C: with NVRTC where it is installed, which is quicker, or else with nvcc."""

from __future__ import annotations

import ctypes
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from crosstune.errors import CrosstuneError
from crosstune.files import scratch_folder


class Compiler(NamedTuple):
    compile: Callable[[str, str], bytes]  # Source and sm_XY give a cubin; compute_XY gives PTX.
    version: str


class CompileError(CrosstuneError):
    """A CUDA compiler is missing or failed."""


@cache
def compiler() -> Compiler:
    for path in _nvrtc_paths():
        try:
            # NVRTC asks for this by name, so the loader has to know it already.
            for builtins in path.parent.glob("libnvrtc-builtins.so.*"):
                ctypes.CDLL(str(builtins))
            nvrtc = ctypes.CDLL(str(path))
        except OSError:
            continue
        nvrtc.nvrtcVersion(*map(ctypes.byref, numbers := (ctypes.c_int(), ctypes.c_int())))
        return Compiler(partial(_with_nvrtc, nvrtc), f"{numbers[0].value}.{numbers[1].value}")
    if command := nvcc():
        banner = subprocess.run([command, "--version"], capture_output=True, text=True).stdout
        return Compiler(
            partial(_with_nvcc, command), "".join(re.findall(r"release ([\d.]+)", banner))
        )
    raise CompileError(
        "No CUDA compiler was found. Install crosstune's cuda extra or the CUDA toolkit, or set "
        "CUDA_HOME."
    )


def _toolkit() -> Path:
    return Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda")


def nvcc() -> str | None:
    return shutil.which("nvcc", path=_toolkit() / "bin") or shutil.which("nvcc")


def _nvrtc_paths() -> Iterator[Path]:
    """In NVIDIA's wheels first, and then in the toolkit."""
    for folder in filter(None, sys.path):
        yield from sorted(Path(folder).glob("nvidia/*/lib/libnvrtc.so.*"), reverse=True)
    yield from sorted(_toolkit().glob("lib64/libnvrtc.so.*"))


def _with_nvrtc(nvrtc: ctypes.CDLL, source: str, architecture: str) -> bytes:
    program = ctypes.c_void_p()

    def fetch(what: str) -> bytes:
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size := ctypes.c_size_t()))
        getattr(nvrtc, f"nvrtcGet{what}")(program, data := ctypes.create_string_buffer(size.value))
        return data.raw

    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    try:
        options = (ctypes.c_char_p * 2)(f"-arch={architecture}".encode(), b"-w")
        if nvrtc.nvrtcCompileProgram(program, len(options), options):
            log = fetch("ProgramLog").decode(errors="replace").strip("\0\n")
            raise CompileError(f"NVRTC failed: {log[:400]}")
        return fetch("CUBIN" if architecture.startswith("sm_") else "PTX")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def _with_nvcc(command: str, source: str, architecture: str) -> bytes:
    with scratch_folder() as folder:
        Path(folder, "kernel.cu").write_text(source)
        kind = "-cubin" if architecture.startswith("sm_") else "-ptx"
        words = [command, kind, f"-arch={architecture}", "-w", "-o", "output", "kernel.cu"]
        result = subprocess.run(words, cwd=folder, capture_output=True, text=True)
        if result.returncode:
            raise CompileError(f"nvcc failed: {result.stderr.strip()[:400]}")
        return Path(folder, "output").read_bytes()
