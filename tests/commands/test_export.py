"""Exports in programs of C and C++, and what their libraries ask of a system."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import crosstune
from crosstune.commands.export import export
from crosstune.compiler import glibc, toolchain
from crosstune.measure.host import absent_device
from crosstune.runtime import cpu
from tests.compiling import Built, parse
from tests.needs import require

pytestmark = pytest.mark.usefixtures("without_workers")

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "release" / "fixtures"
TEXT = """(float[2,24] x) => (float[2,24] y) {
    a = MatMul(x, w)  b = Abs(a)  c = Pow(b, x)  d = Sin(c)  y = Mod<fmod=1>(d, b) }"""
X86 = pytest.mark.skipif(bool(cpu.missing_instructions("x86-64-v2")), reason="it is x86 code")


def run(command, folder):
    done = subprocess.run(command, shell=True, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Two models that differ only in their weights, so their kernels have the same names."""
    require(shutil.which("c++"), "a C++ compiler")
    rng = np.random.default_rng(0)
    models = (parse(TEXT, w=rng.uniform(0, 0.2, (24, 24)).astype("f")) for _ in range(2))
    return [Built(model, tmp_path_factory.mktemp("model")) for model in models]


def test_two_exports_link_into_one_program_and_share_threads(pair, tmp_path):
    for name, built in zip(("one", "two"), pair, strict=True):
        export(built.path, tmp_path / name, name)
    (tmp_path / "both.cpp").write_text("""
        #include <filesystem>
        #include <iostream>
        #include "one/one.hpp"
        #include "two/two.hpp"
        int main() {
          crosstune::Model one(one_plan(), "one/weights.bin", 3);
          crosstune::Model two(two_plan(), "two/weights.bin", 3, 1, true);
          std::vector<float> x(48, 0.5), y(48);
          for (auto *model : {&one, &two})
            model->run({x.data()}, {y.data()}), std::cout << y[7] << " ";
          std::filesystem::directory_iterator tasks("/proc/self/task");
          std::cout << std::distance(begin(tasks), end(tasks)) << " ";
          try {
            crosstune::Model(one_plan(), "two/weights.bin");
          } catch (const std::runtime_error &error) {
            std::cout << error.what();
          }
        }""")
    words = run("c++ -std=c++17 both.cpp one/libone.so two/libtwo.so && ./a.out", tmp_path).split()
    expected = [x.model.run(None, {"x": np.full((2, 24), 0.5, "f")})[0][0, 7] for x in pair]
    assert list(map(float, words[:2])) == pytest.approx(expected, rel=1e-5) != expected[::-1]
    assert words[2] == "3" and " ".join(words[3:]).endswith("are not this model's")


def test_the_c_program_in_the_docs_runs(pair, tmp_path):
    export(pair[0].path, tmp_path)
    page = (ROOT / "docs" / "deployment.md").read_text()
    (tmp_path / "main.c").write_text(*re.findall(r"(?s)```c\n(.*?)```", page))
    (command,) = re.findall(r"(?m)^ +(cc main\.c .*)", page)
    shown = run(f"{command} -std=c99 -pedantic -Wall -Werror && ./main", tmp_path)
    assert shown == "y has 192 bytes\n"


@X86
@pytest.mark.parametrize("version", [1, 2])
def test_a_program_written_against_the_first_export_still_runs(version, tmp_path):
    path, runs = FIXTURES / "model.ct", np.load(FIXTURES / "runs.npz")
    if version == 2:
        shapes, path = [{"ids": (1, 3)}, {"ids": (1, 7)}], tmp_path / "new.ct"
        crosstune.tune(FIXTURES / "model.onnx", path, shapes=shapes, trials=0)
    export(path, folder := tmp_path / "out")
    shutil.copy(FIXTURES / "example.cpp", folder)
    (line,) = re.findall(r"c\+\+ .*", (folder / "example.cpp").read_text())
    for name in ("ids", "image"):
        runs[f"{name}7"].tofile(folder / name)
    run(f"{line} -Wall -Werror && ./example weights.bin ids image y z", folder)
    for name in "yz":
        assert np.fromfile(folder / name, "f") == pytest.approx(runs[f"{name}7"].ravel(), abs=1e-5)


@pytest.mark.parametrize("name", ["", "2x", "a-b", "../a", "crosstune", "é"])
def test_a_name_has_to_be_one_in_c(name, pair, tmp_path):
    with pytest.raises(crosstune.UsageError, match="cannot name a library"):
        export(pair[0].path, tmp_path, name)


def imports_of(library):
    """Each undefined symbol that is not weak, with its version of glibc."""
    rows = re.findall(r"GLOBAL .* UND (\S+)", run(f"readelf -W --dyn-syms {library}", None))
    pairs = (row.partition("@GLIBC_")[::2] for row in rows)
    return {name: tuple(map(int, version.split("."))) for name, version in pairs}


@pytest.mark.parametrize("target", ["x86-64-v2", "aarch64"])
def test_libraries_need_no_more_than_glibc_2_28(target, tmp_path):
    require(shutil.which("aarch64-linux-gnu-gcc"), "gcc-aarch64-linux-gnu")
    onnx.save(parse(TEXT, w=(24, 24)), tmp_path / "m.onnx")
    crosstune.tune(tmp_path / "m.onnx", tmp_path / "m.ct", target=target, trials=0)
    export(tmp_path / "m.ct", tmp_path / "out")
    (tmp_path / "probes.so").write_bytes(toolchain.probe_library(absent_device(target)))
    model, probes = (imports_of(tmp_path / x) for x in ("out/libmodel.so", "probes.so"))
    assert {"pthread_create", "powf", "fmodf"} <= model.keys() and "sem_wait" in probes
    assert max(*model.values(), *probes.values()) <= (2, 28)
    assert "libpthread.so.0" in run("readelf -d out/libmodel.so", tmp_path)


@pytest.mark.parametrize("isa", ["x86-64-v2", "aarch64"])
def test_every_function_of_the_stubs_is_in_the_real_glibc(isa):
    require(shutil.which("aarch64-linux-gnu-gcc"), "gcc-aarch64-linux-gnu")
    compiler, real = " ".join(toolchain.compiler(isa)), ""
    stubs = list(glibc.stubs(cpu.INSTRUCTION_SETS[isa].architecture))
    for name, _, _ in stubs:
        real += run(f"readelf -W --dyn-syms $({compiler} -print-file-name={name})", None)
    blocks = [x for _, _, script in stubs for x in re.findall(r"(\S+) \{(.*?)\}", script)]
    ours = {(name, version) for version, names in blocks for name in re.findall(r"\w+", names)}
    assert len(ours) > 100 and not ours - set(re.findall(r"(\w+)@@?(GLIBC\S+)", real))
