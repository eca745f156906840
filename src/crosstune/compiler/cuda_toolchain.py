"""Compiles CUDA C: with NVRTC where it is installed, which is quicker, or else with nvcc."""

from __future__ import annotations

import ctypes
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Collection, Iterator
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from crosstune.errors import CrosstuneError
from crosstune.files import scratch_folder
from crosstune.records.types import Device
from crosstune.runtime.architectures import capability, driver_loads

_OLDEST = "sm_75"


class Compiler(NamedTuple):
    compile: Callable[[str, str], bytes]  # Source and sm_XY give a cubin; compute_XY gives PTX.
    version: str
    architectures: Collection[str]  # That it can compile for.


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
        nvrtc.nvrtcGetNumSupportedArchs(ctypes.byref(count := ctypes.c_int()))
        nvrtc.nvrtcGetSupportedArchs(known := (ctypes.c_int * count.value)())
        version = f"{numbers[0].value}.{numbers[1].value}"
        return Compiler(partial(_with_nvrtc, nvrtc), version, [f"sm_{n}" for n in known])
    if command := nvcc():
        banner, listed = (
            subprocess.run([command, flag], capture_output=True, text=True).stdout
            for flag in ("--version", "--list-gpu-code")
        )
        version = "".join(re.findall(r"release ([\d.]+)", banner))
        return Compiler(partial(_with_nvcc, command), version, listed.split())
    raise CompileError(
        "No CUDA compiler was found. Install crosstune's cuda extra or the CUDA toolkit, or set "
        "CUDA_HOME."
    )


def check_fit(gpu: Device, driver: str | None) -> None:
    """Refuses a GPU that the compiler does not know, and a driver that would not load its code."""
    _, version, known = compiler()
    if gpu.isa not in known:
        remedy = (
            f"crosstune needs {_OLDEST} or later."
            if capability(gpu.isa) < capability(_OLDEST)
            else "Install a CUDA toolkit that can, in place of the cuda extra."
        )
        raise CompileError(f"CUDA {version} cannot compile for {gpu.name} ({gpu.isa}). {remedy}")
    if driver and not driver_loads(driver, version):
        raise CompileError(
            f"The driver of {gpu.name} is for CUDA {driver}, and cannot load code from CUDA "
            f"{version}. Upgrade the driver, or install a toolkit of its version in place of the "
            "cuda extra."
        )


def full_architecture(isa: str) -> str:
    """`wgmma` needs code that is for sm_90 alone, and no other GPU is of that generation."""
    return "sm_90a" if isa == "sm_90" else isa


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
