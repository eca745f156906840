"""The calls of the driver, against a stand-in that has NVIDIA's names, types and constants."""

import ctypes
import gc
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from crosstune.errors import GpuError
from crosstune.measure.host import absent_device, host_device
from crosstune.runtime import cuda


@pytest.fixture
def driver(nvcc, tmp_path, monkeypatch):
    source, library = Path(__file__).with_name("cuda_driver.c"), tmp_path / "driver.so"
    flags = "-shared", "-Xcompiler=-fPIC", "-cudart=none"
    subprocess.run([nvcc, *flags, "-o", library, source], check=True)
    monkeypatch.setattr(cuda, "_LIBRARY", str(library))
    monkeypatch.setattr(cuda, "open_gpu", cuda.Gpu)
    return ctypes.CDLL(library)


def test_the_device_is_what_the_driver_tells(driver):
    assert host_device("cuda") == replace(absent_device("cuda:sm_86"), name="Mock")


def test_a_graph_copies_launches_and_times_and_all_is_given_back(driver):
    gpu, live = cuda.Gpu(), ctypes.c_int.in_dll(driver, "live")
    memory, host, module = gpu.allocate(16), gpu.pinned(16).view(np.int32), gpu.load(b"code")
    assert gpu.function(module, "unknown") is None
    launch = cuda.GpuLaunch(gpu.function(module, "known"), 9, 64, 70_000, [0, memory.address])
    gpu.copy(cuda.Copy(np.array([1, 2, 3, 4], np.int32), memory.address, to_gpu=True))
    back = cuda.Copy(host, memory.address, to_gpu=False)
    run = gpu.graph([cuda.Mark(), launch, launch, cuda.Mark(), launch, back, cuda.Mark()])
    assert not host.any()
    assert run() == pytest.approx([0.01, 0.005]) and host.tolist() == [9, 64, 70_000, 4]

    with pytest.raises(GpuError, match="cuLaunchKernel failed: refused"):
        gpu.graph([launch._replace(threads=2048)])
    with pytest.raises(GpuError, match="out of memory"):
        gpu.allocate(1 << 41)
    assert live.value
    del memory, host, module, back, run
    gc.collect()
    assert live.value == 0
