"""Several sets of shapes in one artifact."""

import json
import shutil
import subprocess

import numpy as np
import onnx
import onnxruntime
import pytest

import crosstune
from crosstune.commands import bench, info, profile
from tests.cli.test_artifacts import command
from tests.compiling import parse
from tests.needs import require

pytestmark = pytest.mark.usefixtures("without_workers")

TEXT = """(int64[1,N] ids, float[1,N,64] x) => (float[1,N,16] y) {
    rows = Gather(table, ids)
    both = Add(rows, x)
    y = MatMul(both, w)
}"""
RESHAPE = "(float[12] x, int64[2] to) => (float[?,?] y) { a = Reshape(x, to)  y = Softmax(a) }"
LENGTHS, TABLE = (3, 8, 21), (4000, 64)


def feed(length):
    x = np.random.default_rng(length).standard_normal((1, length, 64), np.float32)
    return {"ids": np.arange(length)[None] * 7, "x": x}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    onnx.save(parse(TEXT, table=TABLE, w=(64, 16)), folder / "m.onnx")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CROSSTUNE_HOME", str(folder / "home"))
        options = "--shape", "ids=1x3,1x8,1x21", "--trials", 30, "--no-learn"
        shown = command("tune", folder / "m.onnx", "-o", folder / "m.ct", *options).stdout
    assert "at each of 3 shapes" in shown
    return folder


def expected(folder, length):
    (y,) = onnxruntime.InferenceSession(folder / "m.onnx").run(None, feed(length))
    return pytest.approx(y, abs=1e-4)


def test_run_picks_by_shape_and_lists_the_shapes_there_are(folder):
    model = crosstune.load(folder / "m.ct")
    assert model.shapes == [{"ids": (1, n), "x": (1, n, 64)} for n in LENGTHS]
    for length in (21, 3, 8, 21):
        assert model.run(None, feed(length))[0] == expected(folder, length)
    for bad in (feed(4), feed(3) | {"ids": feed(8)["ids"]}):
        with pytest.raises(crosstune.UsageError, match=r"for ids \(1, 3\).*\(1, 8\).*\(1, 21\)"):
            model.run(None, bad)
    with pytest.raises(crosstune.UsageError, match="'ids' is out of range"):
        model.run(None, feed(21) | {"ids": np.full((1, 21), 4000)})


def test_weights_are_stored_once(folder):
    assert 1 < info.info(folder / "m.ct").weight_bytes / (4 * np.prod(TABLE)) < 1.1


def test_the_commands_show_every_shape(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(bench, "_ROUNDS", 3)
    monkeypatch.setattr(profile, "_SECONDS", 0)
    path = folder / "m.ct"
    assert "int64 [1, 3] or [1, 8] or [1, 21]" in command("info", path).stdout
    assert "ids=1x8 x=1x8x64: " in command("bench", path, "--against", folder / "m.onnx").stdout
    kernels = json.loads(command("profile", path, "--json").stdout)["kernels"]
    assert {f"matmul {n}x64 > {n}x16" for n in LENGTHS} <= {k["name"] for k in kernels}
    command("report", path, "-o", tmp_path / "page.html")
    assert "3 sets of shapes" in (tmp_path / "page.html").read_text()


def test_an_export_runs_each_shape(folder, tmp_path):
    require(shutil.which("c++"), "a C++ compiler")
    command("export", folder / "m.ct", tmp_path)
    subprocess.run(["c++", "-std=c++17", "example.cpp", "./libmodel.so"], check=True, cwd=tmp_path)
    for length in LENGTHS:
        for name, array in feed(length).items():
            array.tofile(tmp_path / name)
        subprocess.run(["./a.out", "weights.bin", "ids", "x", "y"], check=True, cwd=tmp_path)
        assert np.fromfile(tmp_path / "y", "f").reshape(1, -1, 16) == expected(folder, length)


def test_an_input_that_decides_a_shape_keeps_the_values_it_was_tuned_with(tmp_path):
    onnx.save(parse(RESHAPE), tmp_path / "m.onnx")
    feeds = [{"x": np.zeros(12, "f"), "to": np.array(to)} for to in ([3, 4], [2, 6], [4, 3])]
    crosstune.tune(tmp_path / "m.onnx", tmp_path / "m.ct", inputs=feeds[:2], trials=0)
    model = crosstune.load(tmp_path / "m.ct")
    assert model.run(None, feeds[1])[0] == pytest.approx(np.full((2, 6), 1 / 6))
    with pytest.raises(crosstune.UsageError, match=r"holds \[4, 3\].*to = \[3, 4\].*to = \[2, 6\]"):
        model.run(None, feeds[2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": [{"ids": (1, 3)}, {"x": (1, 3, 64)}]}, "given twice"),
        ({"shapes": [{"ids": (1, 3)}], "inputs": [feed(3), feed(8)]}, "leave --shape out"),
        ({"shapes": [{"ids": (1, 3)}, 7]}, "Give shapes like"),
    ],
)
def test_lists_that_do_not_fit_are_refused(folder, tmp_path, options, message):
    with pytest.raises(crosstune.UsageError, match=message):
        crosstune.tune(folder / "m.onnx", tmp_path / "m.ct", **options)
