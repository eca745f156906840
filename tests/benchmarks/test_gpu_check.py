"""All of `make gpu-check` that needs no GPU."""

import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from benchmarks.gpu import check, networks, prebuilt, prepare
from benchmarks.outputs import first_mismatch
from crosstune.check import reference
from crosstune.commands import data
from crosstune.compiler.objects import CudaCompiler
from crosstune.frontend.source import open_model
from tests.compiling import parse
from tests.space.gpu.kernels import deep

MODEL = """(float[1,3,9,9] x) => (float[1,40] y) {
    a = Conv(x, small)  b = Relu(a)  c = GlobalAveragePool(b)  d = Flatten(c)  y = MatMul(d, w) }"""


def described(folder, columns=40):
    model = parse(MODEL.replace("40", str(columns)), small=(8, 3, 3, 3), w=(8, columns))
    onnx.save(model, folder / "small.onnx")
    work = prepare.describe({"small": str(folder / "small.onnx")}, [deep(random.Random(0))])
    return json.loads(json.dumps(work))


def test_numpy_computes_a_portable_network_as_onnx_runtime_does(tmp_path):
    portable = networks.decode(described(tmp_path, columns=5)["networks"]["small"])
    expected = reference.onnxruntime_call(open_model(tmp_path / "small.onnx"), portable.inputs, 1)()
    assert first_mismatch(["y"], networks.outputs_by_numpy(portable), expected) is None


def test_a_large_weight_is_drawn_anew_with_its_spread(tmp_path):
    data = described(tmp_path, columns=4000)["networks"]["small"]
    weight = networks.decode(data).network.calls[-1].inputs[1].buffer.value
    assert len(json.dumps(data)) < weight.size and weight.std() == pytest.approx(12**-0.5, 0.05)


def test_the_check_runs_and_its_records_import(emulated, tmp_path, monkeypatch):
    monkeypatch.setattr(check, "PRODUCTS", ((4, 16, 8),))
    monkeypatch.setattr(prepare, "DEVICE", emulated)
    work, folder, out = described(tmp_path), tmp_path / "folder", tmp_path / "out"
    chosen = prepare.to_build(work, sampled=2)
    prepare.write(folder, work, chosen, str.encode)
    kernel, (candidate, *_) = next(iter(chosen.items()))
    source = CudaCompiler(emulated).source(kernel, candidate)
    assert prebuilt.Shelf(emulated, folder).build(kernel, candidate) == source.encode()

    summary = check.run(folder, out, 1, list(check.PARTS), searches=False)
    trials = sum(map(len, chosen.values()))
    assert summary["statuses"] == {"ok": trials} and not check.faults(summary)
    assert 0 < summary["networks"]["small"]["error"] < 1e-5
    summary["networks"]["small"]["error"] = np.nan
    assert check.faults(summary) == ["small is wrong"]
    assert data.import_logs([out], None, None, None, lambda *_: None).records == trials
    assert [x.device for x in data.stats()] == [emulated]


def test_the_folder_needs_nothing_but_numpy_and_says_when_there_is_no_gpu(tmp_path):
    prepare.write(tmp_path / "folder", {}, {}, None)
    (packages := tmp_path / "packages").mkdir()
    for path in Path(np.__path__[0]).parent.glob("numpy*"):
        (packages / path.name).symlink_to(path)
    result = subprocess.run(
        [sys.executable, "-S", "check.py", "out"],
        cwd=tmp_path / "folder",
        env={"PYTHONPATH": str(packages), "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1 and result.stderr.startswith("The target is cuda, but ")
