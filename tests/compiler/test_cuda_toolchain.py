"""The generated code is valid CUDA, which fits the registers."""

import random
import re
import subprocess
from types import SimpleNamespace

import pytest

import crosstune
from benchmarks.random_kernels.gpu import CASES, sampled
from crosstune.commands import doctor
from crosstune.compiler import cuda_toolchain
from crosstune.compiler.objects import CudaCompiler
from crosstune.frontend.importer import import_uniform
from crosstune.frontend.source import open_model
from crosstune.kernel.types import Kernel, Operand
from crosstune.knowledge import policy
from crosstune.knowledge.base import shipped
from crosstune.measure.host import absent_device
from crosstune.runtime import cuda
from crosstune.runtime.architectures import overlaps_kernels
from crosstune.space.candidates import Space
from tests.needs import require
from tests.space.gpu.test_sketches import EXAMPLES

INSTRUCTIONS = {"tensor": "mma.sync", "attention": "mma.sync", "warpgroup": "wgmma.mma_async"}
ARCHITECTURES = pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])


def compiled_without_spills(programs, device, nvcc, folder):
    """Their PTX."""
    sources = [CudaCompiler(device).source(*program) for program in programs]
    (folder / "all.cu").write_text("".join(sources))
    architecture = cuda_toolchain.full_architecture(device.isa)
    command = [nvcc, "-cubin", f"-arch={architecture}", "-Xptxas=-v", "--keep", "all.cu"]
    report = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert report.returncode == 0, report.stderr
    assert len(re.findall(r"Used \d+ registers", report.stderr)) >= len(sources)
    assert set(re.findall(r"(\d+) bytes spill stores", report.stderr)) == {"0"}
    assert "Performance Loss" not in report.stderr  # As where `wgmma` has to run one at a time.
    entries = (folder / "all.ptx").read_text().split(".entry ")[1:]
    for entry in entries:
        sketch, _, phase = entry.partition("(")[0].removeprefix("gpu_").rsplit("_", 2)
        assert phase != "0" or INSTRUCTIONS.get(sketch, "") in entry
        assert ("griddepcontrol.wait" in entry) == overlaps_kernels(device.isa)
    return "".join(entries)


@ARCHITECTURES
def test_nvcc_takes_sampled_candidates(architecture, nvcc, tmp_path):
    device, rng = absent_device(f"cuda:{architecture}"), random.Random(architecture)
    cases = [case for case in CASES if architecture == "sm_90" or "warpgroup" not in case]
    drawn = (sampled(case, device, rng) for case in cases for _ in range(EXAMPLES // 4))
    code = compiled_without_spills([(x.kernel, c) for x, c in drawn], device, nvcc, tmp_path)
    assert all(name in code for name in ("mma.sync", "ldmatrix", "cp.async"))


@pytest.mark.parametrize(
    ("name", "precision", "architecture"),
    [
        ("resnet18", "float32", "sm_80"),
        ("bert-tiny", "float32", "sm_90"),
        ("resnet18", "float16", "sm_90"),
        ("bert-tiny", "bfloat16", "sm_80"),
        ("bert-tiny", "tf32", "sm_90"),
    ],
)
def test_nvcc_takes_a_networks_first_choices(name, precision, architecture, nvcc, tmp_path):
    device = absent_device(f"cuda:{architecture}")
    initialiser = policy.trained_policy(shipped("gpu"), 0, "gpu").initialiser
    kernels = import_uniform(open_model(f"zoo:{name}"), device, precision).kernels
    chosen = [(k, initialiser(Space(k, device))[0]) for k in kernels]
    code = compiled_without_spills(chosen, device, nvcc, tmp_path)
    short = {"float16": "f16", "bfloat16": "bf16", "tf32": "tf32"}.get(precision)
    assert not short or f".f32.{short}.{short}" in code


def test_the_oldest_gpu_loads_and_stores_float16(nvcc, tmp_path):
    device, rng = absent_device("cuda:sm_75"), random.Random(0)
    x, weight = Operand.dense((8, 24), "float16"), Operand.dense((24, 8), constant=True)
    kernel = Kernel("matmul", (x, weight), Operand.dense((8, 8), "float16"))
    programs = [(kernel, Space(kernel, device).sample(rng))]
    assert "cvt.rn.f16.f32" in compiled_without_spills(programs, device, nvcc, tmp_path)


@pytest.mark.parametrize(
    ("architecture", "driver", "message"),
    [
        ("sm_70", "13.0", r"cannot compile for a GPU \(sm_70\). crosstune needs sm_75 or later"),
        ("sm_990", "13.0", "cannot compile for .*Install a CUDA toolkit that can"),
        ("sm_90", "10.2", "is for CUDA 10.2, and cannot load code from CUDA 1.*Upgrade the driver"),
    ],
)
def test_doctor_and_tune_say_what_will_not_work(
    architecture, driver, message, nvcc, tmp_path, monkeypatch
):
    gpu = SimpleNamespace(name="a GPU", architecture=architecture, driver=driver, properties={})
    monkeypatch.setattr(cuda, "open_gpu", lambda: gpu)
    status, detail = doctor.examine_gpu()
    assert status == doctor.WARNING and re.search(message, detail)
    with pytest.raises(crosstune.CrosstuneError, match=message):
        crosstune.tune("zoo:bert-tiny", tmp_path / "out.ct", target="cuda")
    gpu.architecture, gpu.driver = "sm_86", "99.0"
    assert doctor.examine_gpu()[0] == doctor.OK


@pytest.mark.parametrize("name", ["NVRTC", "nvcc"])
def test_either_compiler_gives_a_cubin_or_ptx_or_its_complaint(name, nvcc, monkeypatch):
    if name == "nvcc":
        monkeypatch.setattr(cuda_toolchain, "_nvrtc_paths", list)
    else:
        require(list(cuda_toolchain._nvrtc_paths()), "NVRTC")
    compile, version, architectures = cuda_toolchain.compiler.__wrapped__()
    source = 'extern "C" __global__ void f(int *x) { *x = 1; }'
    assert float(version) >= 11 and "sm_86" in architectures and "sm_20" not in architectures
    assert compile(source, "sm_80").startswith(b"\x7fELF")
    assert b".entry f" in compile(source, "compute_80")
    with pytest.raises(cuda_toolchain.CompileError, match=f"(?s){name} failed.*undefined"):
        compile(source.replace("1", "y"), "sm_80")
