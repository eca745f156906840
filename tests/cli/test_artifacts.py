"""`--inputs`, `run`, `info`, `report`, `export` and `doctor`, on a model with hostile names."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import onnx
import onnxruntime
import pytest
from typer.testing import CliRunner

import crosstune
from crosstune.arrays import read_arrays, write_arrays
from crosstune.cli.main import app
from crosstune.commands import doctor, report
from crosstune.report.page import page
from tests.compiling import parse
from tests.needs import require

pytestmark = pytest.mark.usefixtures("without_workers")

NAME = 'é<script>"??/\\\x1b[2J'
TEXT = """(int64[N] file, float[N,64] x) => (float[N,96] y) {
    rows = Gather(table, file)
    both = Add(rows, x)
    y = MatMul(both, w)
}"""
INPUTS = {"file": np.arange(1000, 1020), "x": np.linspace(0, 1, 1280, dtype="f").reshape(20, 64)}


def command(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


def saved(path, arrays):
    with path.open("wb") as file:
        write_arrays(file, arrays)
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a földer")
    model = parse(TEXT, table=(2000, 64), w=(64, 96))
    model.graph.output[0].name = model.graph.node[-1].output[0] = NAME
    onnx.save(model, folder / "<b>.onnx")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CROSSTUNE_HOME", str(folder / "home"))
        options = {"inputs": saved(folder / "in.npz", INPUTS), "trials": 40, "learn": False}
        crosstune.tune(folder / "<b>.onnx", folder / "model.ct", **options)
    return folder


@pytest.fixture(scope="module")
def expected(folder):
    return onnxruntime.InferenceSession(folder / "<b>.onnx").run(None, INPUTS)[0]


def test_real_inputs_fix_the_shapes_and_are_not_kept(folder):
    assert [x.shape for x in crosstune.load(folder / "model.ct").get_inputs()] == [(20,), (20, 64)]
    with zipfile.ZipFile(folder / "model.ct") as artifact:
        assert not np.array_equal(np.load(artifact.open("samples/0/0.npy")), INPUTS["file"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": {"x": INPUTS["x"]}}, "no array for the input file"),
        ({"inputs": INPUTS | {"x": INPUTS["x"].astype(float)}}, "Convert it to float32"),
        ({"inputs": INPUTS | {"z": INPUTS["x"]}}, "names no input"),
        ({"inputs": INPUTS, "shapes": {"file": (3,)}}, "Leave --shape out"),
        ({"inputs": {"x": [1.0]}}, "dict of NumPy arrays"),
        ({"inputs": "none.npz"}, "cannot be read as arrays"),
        ({"inputs": INPUTS | {"file": INPUTS["file"] * 9}}, "ONNX Runtime cannot run it"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(options, message, folder, tmp_path):
    with pytest.raises(crosstune.CrosstuneError, match=message):
        crosstune.tune(folder / "<b>.onnx", tmp_path / "out.ct", trials=0, **options)


def test_run_writes_the_outputs_and_never_over_its_own_files(folder, expected, tmp_path):
    words = "run", folder / "model.ct", "--inputs", folder / "in.npz", "-o"
    assert "\x1b" not in command(*words, tmp_path / "out.npz").stdout
    assert np.load(tmp_path / "out.npz")[NAME] == pytest.approx(expected, abs=1e-4)
    for own in ("model.ct", "in.npz"):
        with pytest.raises(crosstune.UsageError, match="itself"):
            command(*words, folder / own)


def test_a_pickle_among_the_arrays_is_refused(tmp_path):
    np.savez(tmp_path / "in.npz", x=np.array([{}]))
    with pytest.raises(crosstune.UsageError, match="cannot be read as arrays"):
        read_arrays(tmp_path / "in.npz")


def test_info_shows_names_as_text(folder):
    info = json.loads(command("info", folder / "model.ct", "--json").stdout)
    assert info["variants"][0]["outputs"] == [{"name": NAME, "shape": [20, 96], "dtype": "float32"}]
    assert (info["trials"], info["checked_against"]) == (40, "ONNX Runtime")
    assert "\\x1b[2J: float32 [20, 96]" in command("info", folder / "model.ct").stdout


def test_a_refusal_shows_names_as_text(tmp_path):
    model = parse("(float[2] x) => (float[2] y) { y = Relu(x) }")
    model.graph.node[0].op_type = NAME
    onnx.save(model, tmp_path / "m.onnx")
    words = sys.executable, "-m", "crosstune", "tune", tmp_path / "m.onnx", "-o", tmp_path / "o"
    assert "\\x1b[2J" in subprocess.run(words, capture_output=True, text=True).stderr


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        assert not {"src", "href"} & dict(attributes).keys()

    def handle_data(self, text):
        self.text += text


def test_the_report_has_every_part_and_no_markup_from_the_model(folder, tmp_path):
    command("report", folder / "model.ct", "-o", tmp_path / "page.html")
    shown = Page((tmp_path / "page.html").read_text())
    assert (shown.tags.count("svg"), shown.tags.count("details")) == (3, 3)
    assert "<b>.onnx" in shown.text and not {"b", "script"} & set(shown.tags)
    assert "No trial failed" in shown.text and "split(" in shown.text


def test_a_report_for_another_machine_shows_the_timings_of_its_tuning(folder, monkeypatch):
    other = report.this_machine(False)._replace(processor="another")
    monkeypatch.setattr(report, "this_machine", lambda with_gpu: other)
    data = report.report_data(folder / "model.ct")
    assert data.profile is None and all(kernel.time_s for kernel in data.kernels)
    assert sum(count for *_, count in data.ranks) % 6 == 0 < len(data.timeline)
    latencies_s = [latency_s for *_, latency_s in data.timeline]
    assert latencies_s == sorted(latencies_s, reverse=True)
    shown = Page(page(replace(data, failures=[("build_error", 7, NAME)])))
    assert "build error7é<script>" in shown.text and "roofs are drawn only" in shown.text


def test_an_export_runs_without_python(folder, expected, tmp_path):
    require(shutil.which("c++"), "a C++ compiler")
    command("export", folder / "model.ct", out := tmp_path / "an export", "--name", "layer")
    line = next(x for x in (out / "example.cpp").read_text().splitlines() if "c++ " in x)
    subprocess.run(f"{line.lstrip('/ ')} -Wall -Wextra -Werror", shell=True, check=True, cwd=out)

    def example(*options, **inputs):
        for name, array in (INPUTS | inputs).items():
            array.tofile(out / name)
        words = "./example", *options, "weights.bin", "file", "x", "y"
        return subprocess.run(words, cwd=out, env={}, capture_output=True, text=True)

    assert example().returncode == example("--variant", "0").returncode == 0
    assert np.fromfile(out / "y", "f") == pytest.approx(expected.ravel(), abs=1e-4)
    assert "'file' is out of range" in example(file=INPUTS["file"] * 9).stderr
    assert "inputs int64[20] float32[20][64]" in example(x=INPUTS["x"][1:]).stderr
    assert "fit 0 shapes" in example("--variant", "1").stderr


def test_an_export_replaces_only_an_earlier_one(folder, tmp_path):
    (tmp_path / "weights.bin").write_text("mine")
    with pytest.raises(crosstune.UsageError, match="of its own"):
        command("export", folder / "model.ct", tmp_path)
    for _ in range(2):
        command("export", folder / "model.ct", tmp_path / "out")
        with (tmp_path / "out" / "example.cpp").open("a") as file:
            file.write("// Edited.\n")
    assert (tmp_path / "out" / "example.cpp").read_text().count("Edited") == 2


def test_doctor_passes_here_and_names_each_fault(monkeypatch, home):
    monkeypatch.setattr(doctor, "_BURSTS", 3)
    assert command("doctor").exit_code == 0
    (home / "records.sqlite").write_text("damaged" * 99)
    monkeypatch.setattr(doctor.metadata, "requires", lambda name: ["numpy<1", "not-a-package"])
    monkeypatch.setenv("PATH", os.devnull)
    monkeypatch.delenv("CC", raising=False)
    result = command("doctor", "--json")
    found = {x["check"]: x for x in json.loads(result.stdout)["findings"]}
    assert result.exit_code == 1
    assert {found[name]["status"] for name in ("versions", "linker", "store")} == {"fault"}
    assert "numpy<1 is needed" in found["versions"]["detail"]


def test_doctor_warns_of_noise_and_of_threads_that_share_a_core(monkeypatch):
    monkeypatch.setattr(doctor, "_reference_s", lambda threads: [1.0] if threads else [2.0, 3.0])
    assert (doctor._threads()[0], doctor._noise()[0]) == ("warning", "warning")
