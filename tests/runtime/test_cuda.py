"""The calls of the driver, against a stand-in that has NVIDIA's names, types and constants."""

import ctypes
import gc
import subprocess
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from crosstune.errors import GpuError
from crosstune.measure.host import absent_device, host_device
from crosstune.runtime import cuda
from crosstune.runtime.architectures import runs_on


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
    assert cuda.Gpu().driver == "12.4"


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


def test_a_launch_overlaps_only_a_kernel_and_only_if_its_code_waits(driver):
    gpu, overlapped = cuda.Gpu(), ctypes.c_int.in_dll(driver, "overlapped")
    memory, host, module = gpu.allocate(12), gpu.pinned(12).view(np.int32), gpu.load(b"code")
    plain = cuda.GpuLaunch(gpu.function(module, "known"), 1, 32, 0, [0, memory.address])
    early = plain._replace(blocks=7, threads=96, shared_bytes=512, overlaps=True)
    back = cuda.Copy(host, memory.address, to_gpu=False)
    gpu.graph([early, plain, back, early, early, back])()
    assert overlapped.value == 1 and host.tolist() == [7, 96, 512]


def test_work_on_a_stream_waits_for_the_work_before_it(driver):
    gpu, source, result = cuda.Gpu(), np.arange(4), np.zeros(4, int)
    queue, move = gpu.queue(), cuda.Move(result.ctypes.data, source.ctypes.data, 16)
    queue.finish()
    queue.put([move, gpu.graph([])], 5)
    queue.put([move], 5)
    queue.finish()
    queue.put([move], 5)
    assert (ctypes.c_char * 64).in_dll(driver, "order").value == b"mgrwmrsmr"
    assert result.tolist() == [0, 1, 0, 0]


def test_a_copys_source_is_held_until_the_gpu_has_passed_it(driver):
    queue, result = cuda.Gpu().queue(), np.zeros(4, int)
    reached, released = ctypes.c_int.in_dll(driver, "reached"), []

    def put(number):
        source = np.arange(4)
        weakref.finalize(source, lambda: released.append((number, reached.value)))
        queue.put([cuda.Move(result.ctypes.data, source.ctypes.data, 32, source)], 5)

    put(1), put(2)
    assert not released
    reached.value = 1
    put(3)
    assert released == [(1, 1)]
    queue.finish()
    put(4)
    queue = None
    assert released == [(1, 1), (2, 3), (3, 3), (4, 4)]


@pytest.mark.parametrize(
    ("built_for", "runs", "refused"),
    [
        ("sm_80", "sm_80 sm_86 sm_89", "sm_75 sm_87 sm_90"),
        ("sm_86", "sm_86 sm_89", "sm_80 sm_87"),
        ("sm_87", "sm_87", "sm_86 sm_89"),
        ("sm_100", "sm_100 sm_103", "sm_90 sm_101 sm_110 sm_120"),
    ],
)
def test_code_runs_on_later_gpus_of_its_generation_but_not_across_tegra(built_for, runs, refused):
    assert [x for x in f"{runs} {refused}".split() if runs_on(built_for, x)] == runs.split()
