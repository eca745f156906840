"""`tune`'s check can fail, says where, and owns up when it has seen nothing."""

import numpy as np
import onnx
import pytest

import crosstune
from benchmarks.conformance.judging import hurried
from crosstune.check import verdict
from crosstune.commands.bench import bench
from crosstune.commands.info import info
from crosstune.frontend.operators import CONVERTERS
from crosstune.frontend.operators.tensor import apply, where
from crosstune.report.results import tuning_summary
from tests.compiling import parse

F32 = np.float32


@pytest.fixture
def tune(tmp_path):
    def tune(text, inputs=None, **weights):
        onnx.save(parse(text, **weights), tmp_path / "m.onnx")
        with hurried():
            return crosstune.tune(tmp_path / "m.onnx", tmp_path / "m.ct", trials=0, inputs=inputs)

    return tune


@pytest.fixture
def plant(monkeypatch, tmp_path):
    def plant(operator, converter):
        """The build cache would not notice the faulty converter, so a new one is used."""
        monkeypatch.setitem(CONVERTERS, operator, converter)
        monkeypatch.setenv("CROSSTUNE_BUILD_CACHE", str(tmp_path / "builds"))

    return plant


def test_a_fault_behind_a_logarithm_is_seen_and_its_node_is_named(tune, plant, tmp_path):
    text = """(float[9,16] x) => (float[9,16] y) { a = Log(x)  b = MatMul(a, w)  c = Relu(b)
        d = MatMul(c, w)  [culprit] e = Softsign(d)  f = MatMul(e, w)  y = Softmax(f) }"""
    assert tune(text, w=(16, 16)).checked
    (tmp_path / "m.ct").unlink()
    plant("Softsign", lambda c: apply("tanh", c[0]))
    message = r"on positive values, output 'y' differs.* those of node culprit \(Softsign\)"
    with pytest.raises(crosstune.MismatchError, match=message):
        tune(text, w=(16, 16))
    assert not (tmp_path / "m.ct").exists()


def _one_pass_norm(c):
    mean = c[0].reduce("mean", [-1])
    variance = (c[0] * c[0]).reduce("mean", [-1]) - mean * mean
    return (c[0] - mean) / apply("sqrt", variance + 1e-5) * c[1]


@pytest.mark.parametrize(
    ("node", "converter", "kind"),
    [
        ("LayerNormalization(x, v)", _one_pass_norm, "flat areas|a large mean"),
        ("Atanh(x)", lambda c: apply("log", (c[0] + 1) / (1 - c[0])) * 0.5, "tiny values"),
        ("Where(mask, x, v)", lambda c: where(c[0], c[1], c[2]) * _is_a_prefix(c[0]), "positive"),
    ],
)
def test_a_fault_that_noise_hides_is_seen(node, converter, kind, tune, plant):
    text = f"(float[16,300] x, bool[16,300] mask) => (float[16,300] y) {{ y = {node} }}"
    assert tune(text, v=(300,)).checked
    plant(node.partition("(")[0], converter)
    with pytest.raises(crosstune.MismatchError, match=f"on ({kind})"):
        tune(text, v=(300,))


def _is_a_prefix(mask):
    rises = mask.slice(1, range(1, 300)) > mask.slice(1, range(299))
    return 1 - rises.cast("float32").reduce("max", [1])


def test_inputs_with_domains_of_their_own_are_found(tune):
    text = """(float[20] a, float[20] b) => (float[20] y) {
        c = Acosh(a)  d = Asin(b)  y = Add(c, d) }"""
    assert tune(text).checked


@pytest.mark.parametrize(("last", "word"), [("Log", "finite"), ("Relu", "vary")])
def test_a_model_that_shows_nothing_is_written_as_unchecked(last, word, tune, tmp_path):
    text = f"(float[20] x) => (float[20] y) {{ a = Sub(x, far)  y = {last}(a) }}"
    with pytest.warns(match=f"not checked: no generated input makes output 'y' {word}.*--inputs"):
        result = tune(text, far=F32(1e6))
    assert (result.checked, result.checked_against, info(result.path).checked_against) == (
        False,
        None,
        None,
    )
    assert "NOT CHECKED" in tuning_summary(result) and "--inputs" in tuning_summary(result)
    with pytest.warns(match="not checked"), hurried():
        assert bench(result.path, str(tmp_path / "m.onnx")).checked_against is None
    assert tune(text, {"x": np.linspace(2e6, 3e6, 20, dtype=F32)}, far=F32(1e6)).checked


@pytest.mark.parametrize("last", ["y = ArgMax<axis=1>(b)", "c = Mul(b, top)  y = Cast<to=7>(c)"])
def test_ties_among_many_pixels_are_no_mismatch(last, tune):
    text = f"""(float[1,8,200,200] x) => (int64[?,?,?,?] y) {{
        a = Conv<pads=[1,1,1,1]>(x, v)  r = Tanh(a)  b = Conv<pads=[1,1,1,1]>(r, w)  {last} }}"""
    weights = {"v": (16, 8, 3, 3), "w": (16, 16, 3, 3), "top": F32(100)}
    assert tune(text, **weights).checked_against == "ONNX Runtime"


def test_a_model_that_only_float64_vouches_for_says_so(tune):
    text = """(float[1,2,512,512] x) => (float[1,2,512,512] y) {
        y = InstanceNormalization(x, v, v) }"""
    x = np.full((1, 2, 512, 512), 200.7, F32)
    x[..., :9, :] += F32(0.1)
    result = tune(text, {"x": x}, v=np.ones(2, F32))
    assert result.checked_against == info(result.path).checked_against == verdict.FLOAT64


@pytest.mark.parametrize(
    "nodes",
    [
        "a = Log(x)  b = Conv(a, w)  c = Relu(b)  y = MaxPool<kernel_shape=[2,2]>(c)",
        "a = Sqrt(x)  y = GlobalMaxPool(a)",
        "a = Sigmoid(x)  y = Sub(a, half)",
        "a = Cos(x)  y = Sub(a, one)",
    ],
)
def test_inputs_that_leave_the_domain_or_cancel_are_no_mismatch(nodes, tune):
    text = f"(float[1,4,9,9] x) => (float[?,?,?,?] y) {{ {nodes} }}"
    assert tune(text, w=(4, 4, 1, 1), half=F32(0.5), one=F32(1)).checked
