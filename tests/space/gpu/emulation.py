"""PoCL in a GPU's place: the same C as OpenCL, on this CPU. Its timings say nothing of a GPU."""

import ctypes
import importlib.util
import itertools
import time
from functools import cache
from types import SimpleNamespace

import numpy as np

from crosstune.compiler.backends import CudaBackend
from crosstune.compiler.objects import CudaCompiler
from crosstune.measure.gpu_timer import GpuTimer
from crosstune.runtime import cuda, native


def _bytes_at(address, size):
    return np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)


class Pocl:
    """What `cuda.Gpu` offers. An address is one of this process's own."""

    name, architecture, driver = "PoCL", "sm_90", "13.0"

    def __init__(self, cl, device):
        self._cl, self._context = cl, cl.Context([device])
        self._queue = cl.CommandQueue(self._context)
        self.waiting = []  # Steps, each with its stream.
        self.properties = {"threads": 1024, "warp_size": 32, "registers": 65536, "cores": 4}
        self.properties |= {"l1_bytes": 100 << 10, "l2_bytes": 1 << 20, "shared_bytes": 99 << 10}

    def allocate(self, size_bytes):
        memory = native.allocate(size_bytes + 1)
        memory[:] = 0xFF  # A GPU's is not cleared either.
        return SimpleNamespace(address=memory.ctypes.data, memory=memory)

    def pinned(self, size_bytes):
        return self.allocate(size_bytes).memory[:size_bytes]

    def copy(self, copy):
        ends = copy.address, copy.array.ctypes.data
        ctypes.memmove(*(ends if copy.to_gpu else reversed(ends)), copy.array.nbytes)

    def load(self, code):
        program = self._cl.Program(self._context, code.decode())
        # PoCL 3's optimiser miscompiles nests of loops with barriers, which warps' code has.
        optimising = " -cl-opt-disable" * (b"= WARP_NUMBER()" in code)
        return program.build(f"-w -cl-std=CL3.0{optimising}", cache_dir=False)

    def function(self, module, symbol):
        return self._cl.Kernel(module, symbol)

    def launch(self, step):
        for number, address in enumerate(step.addresses):
            step.function.set_arg(number, self._cl.SVM(_bytes_at(address or 8, 1)))
        sizes = (step.blocks * step.threads,), (step.threads,)
        self._cl.enqueue_nd_range_kernel(self._queue, step.function, *sizes).wait()

    def queue(self):
        return Queue(self)

    def graph(self, steps):
        def run():
            marks = []
            for step in steps:
                if isinstance(step, cuda.Mark):
                    marks.append(time.perf_counter())
                else:
                    (self.copy if isinstance(step, cuda.Copy) else self.launch)(step)
            return [end - start for start, end in itertools.pairwise(marks)]

        return run


class Queue:
    """As on a GPU, work is done later than it is put here: when something waits for it."""

    def __init__(self, gpu):
        self._gpu = gpu

    def put(self, steps, stream):
        self._gpu.waiting += [(step, stream) for step in steps]

    def finish(self):
        while self._gpu.waiting:
            step, _ = self._gpu.waiting.pop(0)
            if isinstance(step, cuda.Move):
                ctypes.memmove(step.to, step.source, step.size_bytes)
            else:
                self._gpu.copy(step) if isinstance(step, cuda.Copy) else step()


@cache
def open_pocl():
    if not importlib.util.find_spec("pyopencl"):
        return None
    import pyopencl as cl

    try:
        platforms = [x for x in cl.get_platforms() if "Portable Computing" in x.name]
    except cl.LogicError:
        return None
    return Pocl(cl, platforms[0].get_devices()[0]) if platforms else None


class SourceCompiler(CudaCompiler):
    def build(self, kernel, candidate):
        return self.source(kernel, candidate).encode()


class EmulatedTimer(GpuTimer):
    def __init__(self, device, probes):
        cuda.open_gpu = open_pocl
        super().__init__(device)


class EmulatedBackend(CudaBackend):
    compiler, most_builders = SourceCompiler, 1

    def check_tools(self, device, driver=None):
        pass

    def versions(self):
        return {"cuda": "13.0"}
