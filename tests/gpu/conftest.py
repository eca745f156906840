import pytest

from crosstune.measure import backends, cuda_toolchain
from crosstune.measure.host import host_device
from crosstune.runtime import cuda
from tests.gpu import emulation
from tests.needs import require


@pytest.fixture
def emulated(monkeypatch):
    """The device that `--target cuda` now names."""
    require(emulation.open_pocl(), "pyopencl and PoCL")
    monkeypatch.setattr(cuda, "open_gpu", emulation.open_pocl)
    monkeypatch.setitem(backends.BACKENDS, "gpu", emulation.EmulatedBackend())
    return host_device("cuda")


@pytest.fixture
def nvcc():
    require(cuda_toolchain.nvcc(), "nvcc")
    return cuda_toolchain.nvcc()
