import numpy as np
import onnx
import pytest

from benchmarks.outputs import first_mismatch
from crosstune.check import float64, reference
from crosstune.check.inputs import sample_inputs
from crosstune.frontend.source import open_model
from tests.compiling import parse


def opened(folder, text, opset=17, **weights):
    onnx.save(parse(text, opset, **weights), folder / "m.onnx")
    return open_model(folder / "m.onnx")


@pytest.mark.parametrize(
    ("node", "opset"),
    [
        ("Conv<group=2, pads=[1,0,2,1], strides=[2,1], dilations=[1,2]>(x, w, v)", 17),
        ('Conv<group=2, auto_pad="SAME_LOWER", strides=[2,3]>(x, w)', 17),
        ('Clip(x, "", high)', 17),
        ("Clip<min=-0.5>(x)", 10),
        ("BatchNormalization(x, v, v, v, ones)", 11),
        ("Resize(x, , scales)", 17),
    ],
)
def test_it_agrees_with_onnx_runtime(node, opset, tmp_path):
    weights = {"w": (4, 2, 2, 3), "v": (4,), "high": np.float32(0.5), "ones": np.ones(4, "f")}
    text = f"(float[2,4,10,9] x) => (float[?,?,?,?] y) {{ y = {node} }}"
    source = opened(tmp_path, text, opset, scales=np.array([1, 1, 0.75, 2], "f"), **weights)
    feed = sample_inputs(source, 0)
    feed["x"][0, 0, 0, 0] = -np.inf if "Clip" in node else 0
    theirs = reference.Reference(source, 1)(feed).outputs
    assert first_mismatch(["y"], float64.evaluate(source, feed), theirs) is None


@pytest.mark.parametrize(
    "norm", ["LayerNormalization<axis=1>(a, one)", "GroupNormalization<num_groups=1>(a, one, zero)"]
)
def test_it_keeps_the_digits_that_float32_loses(norm, tmp_path):
    text = f"(float[3,1,50] x) => (float[3,1,50] y) {{ a = Add(x, large)  y = {norm} }}"
    vectors = {"one": np.ones(1, "f"), "zero": np.zeros(1, "f")}
    source = opened(tmp_path, text, 21, large=np.float32(1e5), **vectors)
    x = sample_inputs(source, 0)["x"]
    exact = (x - x.mean(2, keepdims=True)) / x.std(2, keepdims=True)
    np.testing.assert_allclose(float64.evaluate(source, {"x": x})[0], exact, atol=5e-5)
