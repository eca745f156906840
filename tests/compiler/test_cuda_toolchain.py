"""The generated code is valid CUDA, which fits the registers."""

import random
import re
import subprocess

import pytest

from crosstune.compiler import cuda_toolchain
from crosstune.compiler.objects import CudaCompiler
from crosstune.frontend.importer import import_network
from crosstune.frontend.source import open_model
from crosstune.knowledge import policy
from crosstune.knowledge.base import shipped
from crosstune.measure.host import absent_device
from crosstune.space.candidates import Space
from tests.needs import require
from tests.space.gpu.kernels import CASES, space_for
from tests.space.gpu.test_sketches import EXAMPLES

ARCHITECTURES = pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])


def assert_no_spills(programs, device, nvcc, folder):
    sources = [CudaCompiler(device).source(*program) for program in programs]
    (folder / "all.cu").write_text("".join(sources))
    command = [nvcc, "-cubin", f"-arch={device.isa}", "-Xptxas=-v", "-w", "all.cu"]
    report = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert report.returncode == 0, report.stderr
    assert len(re.findall(r"Used \d+ registers", report.stderr)) >= len(sources)
    assert set(re.findall(r"(\d+) bytes spill stores", report.stderr)) == {"0"}


@ARCHITECTURES
def test_nvcc_takes_sampled_candidates(architecture, nvcc, tmp_path):
    device, rng = absent_device(f"cuda:{architecture}"), random.Random(architecture)
    spaces = [space_for(case, device, rng) for case in CASES for _ in range(EXAMPLES // 2)]
    assert_no_spills([(x.kernel, x.sample(rng)) for x in spaces], device, nvcc, tmp_path)


@ARCHITECTURES
@pytest.mark.parametrize("name", ["resnet18", "bert-tiny"])
def test_nvcc_takes_a_networks_first_choices(name, architecture, nvcc, tmp_path):
    device = absent_device(f"cuda:{architecture}")
    initialiser = policy.trained_policy(shipped("gpu"), 0, "gpu").initialiser
    kernels = import_network(open_model(f"zoo:{name}"), gpu=True).kernels
    assert_no_spills(
        [(k, initialiser(Space(k, device))[0]) for k in kernels], device, nvcc, tmp_path
    )


@pytest.mark.parametrize("name", ["NVRTC", "nvcc"])
def test_either_compiler_gives_a_cubin_or_ptx_or_its_complaint(name, nvcc, monkeypatch):
    if name == "nvcc":
        monkeypatch.setattr(cuda_toolchain, "_nvrtc_paths", list)
    else:
        require(list(cuda_toolchain._nvrtc_paths()), "NVRTC")
    compile, version = cuda_toolchain.compiler.__wrapped__()
    source = 'extern "C" __global__ void f(int *x) { *x = 1; }'
    assert float(version) >= 11
    assert compile(source, "sm_80").startswith(b"\x7fELF")
    assert b".entry f" in compile(source, "compute_80")
    with pytest.raises(cuda_toolchain.CompileError, match=f"(?s){name} failed.*undefined"):
        compile(source.replace("1", "y"), "sm_80")
