"""`--precision` and float16 files on a GPU, with PoCL in its place."""

import numpy as np
import onnx
import pytest

import crosstune
from crosstune.check import accuracy, reference
from crosstune.commands.bench import bench
from crosstune.commands.info import info
from crosstune.commands.report import report_data
from crosstune.dtypes import ROUNDING
from crosstune.frontend.importer import import_uniform
from crosstune.frontend.source import open_model
from crosstune.measure.host import absent_device
from crosstune.report.page import page
from crosstune.report.results import print_info, tuning_summary
from tests.compiling import Built, parse

pytestmark = pytest.mark.usefixtures("without_workers")

CONVNET = """(float[1,3,9,9] x) => (float[1,10] y) {
    a = Conv<pads=[1,1,1,1]>(x, stem)  b = Relu(a)  c = MaxPool<kernel_shape=[2,2]>(b)
    d = Conv(c, wide)  e = Conv<group=16, pads=[1,1,1,1]>(d, own)  f = Conv(e, back)  g = Add(f, c)
    h = Conv(g, stem2)  i = GlobalAveragePool(h)  j = Flatten(i)  y = MatMul(j, head) }"""
CONV_WEIGHTS = {"stem": (8, 3, 3, 3), "wide": (16, 8, 1, 1), "own": (16, 1, 3, 3)}
CONV_WEIGHTS |= {"back": (8, 16, 1, 1), "stem2": (12, 8, 3, 3), "head": (12, 10)}
ENCODER = """(float[2,20,16] x, float[2,1,20] mask) => (float[2,20,16] y) {
    q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)  t = Transpose<perm=[0,2,1]>(k)
    s = MatMul(q, t)  m = Add(s, mask)  p = Softmax(m)  o = MatMul(p, v)  r = MatMul(o, wo)
    a = Add(r, x)  y = LayerNormalization(a, gain) }"""
ENCODER_WEIGHTS = dict.fromkeys(("wq", "wk", "wv", "wo"), (16, 16)) | {"gain": (16,)}
ENCODER_OPS = ["matmul", "matmul", "matmul", "attention", "matmul", "rows"]
MODELS = {"convnet": (CONVNET, CONV_WEIGHTS), "encoder": (ENCODER, ENCODER_WEIGHTS)}
CHAIN = """(float[4,16] x) => (float[4,16] y) {
    a = MatMul(x, w1)  b = Relu(a)  c = MatMul(b, w2)  d = Relu(c)  y = MatMul(d, w3) }"""


def saved(folder, text=CHAIN, **weights):
    weights = weights or dict.fromkeys(("w1", "w2", "w3"), (16, 16))
    onnx.save(parse(text, **weights), folder / "model.onnx")
    return folder / "model.onnx"


def in_float16(text, **shapes):
    rng = np.random.default_rng(0)
    weights = {name: rng.uniform(-0.5, 0.5, x).astype(np.float16) for name, x in shapes.items()}
    return parse(text.replace("float[", "float16["), **weights)


def error_of(built):
    expected = reference.Reference(built.source, 1)(built.inputs).outputs
    return max(accuracy.errors([built.model.run(None, built.inputs)], [expected]))


def tuned(model, **options):
    return crosstune.tune(model, model.with_suffix(".ct"), target="cuda", trials=0, **options)


def feeds(count, scale=1.0):
    rng = np.random.default_rng(1)
    return [{"x": scale * rng.standard_normal((4, 16), np.float32)} for _ in range(count)]


@pytest.mark.parametrize(
    ("name", "precision"), [("convnet", "float16"), ("encoder", "bfloat16"), ("encoder", "tf32")]
)
def test_a_model_is_as_exact_as_its_precision(name, precision, emulated, tmp_path):
    text, weights = MODELS[name]
    built = Built(parse(text, **weights), tmp_path, target="cuda", precision=precision)
    assert ROUNDING[precision] / 20 < error_of(built) < 8 * ROUNDING[precision]


def test_attention_is_one_kernel_in_float32_too(emulated, tmp_path):
    built = Built(parse(ENCODER, **ENCODER_WEIGHTS), tmp_path, target="cuda")
    assert built.ops == ENCODER_OPS and built.mismatch() is None


def test_tensors_are_narrow_from_layer_to_layer_and_wide_elsewhere(tmp_path):
    def types(name):
        source = open_model(saved(tmp_path, MODELS[name][0], **MODELS[name][1]))
        calls = import_uniform(source, absent_device("cuda:sm_80"), "float16").calls
        return [f"{call.kernel.op} {call.output.dtype[-2:]}" for call in calls]

    assert types("encoder") == [
        "rows 16",
        *["matmul 16"] * 3,
        "attention 16",
        "matmul 32",
        "rows 32",
    ]
    assert types("convnet") == [
        *("conv 16", "pool 16", "matmul 16", "conv 16", "matmul 16"),
        *("conv 32", "rows 16", "matmul 32"),
    ]


@pytest.mark.parametrize("precision", [None, "float32"])
def test_a_float16_file_keeps_its_types(precision, emulated, tmp_path):
    model = in_float16(ENCODER, **ENCODER_WEIGHTS)
    built = Built(model, tmp_path, target="cuda", precision=precision)
    assert {x.dtype for x in (*built.model.get_inputs(), *built.model.get_outputs())} == {"float16"}
    assert built.ops == ENCODER_OPS and error_of(built) < 4e-3
    assert built.network.calls[0].kernel.precision == (precision or "float16")


def test_a_float16_file_may_cast_look_up_and_scatter(emulated, tmp_path):
    text = """(int64[3] at, float[3,8] x) => (float[5,8] y, float[3,8] z) {
        rows = Gather(table, at)  wide = Cast<to=1>(rows)  e = Exp(wide)  back = Cast<to=10>(e)
        z = Mul(back, x)  y = ScatterND(table, places, x) }"""
    model = in_float16(text, table=(5, 8))
    model.graph.initializer.append(
        onnx.numpy_helper.from_array(np.array([[4], [0], [2]]), "places")
    )
    assert error_of(Built(model, tmp_path, target="cuda")) < 1e-3


def test_the_result_info_bench_and_the_report_give_the_error(emulated, tmp_path, capsys):
    result = tuned(model := saved(tmp_path), precision="bfloat16", inputs=feeds(1)[0])
    about = info(result.path)
    assert (about.error, about.layers, about.max_error) == (result.error, result.layers, 0.02)
    assert 1e-3 < result.error < 0.02 and [x.precision for x in result.layers] == ["bfloat16"] * 3
    print_info(about)
    for text in (tuning_summary(result), capsys.readouterr().out, page(report_data(result.path))):
        assert all(x in text for x in (f"{result.error:.2g}", "real inputs", "bfloat16"))
    np.savez(real := tmp_path / "real.npz", **feeds(1)[0])
    assert bench(result.path, str(model), inputs=real).error == result.error
    other = saved(tmp_path, CHAIN.replace("Relu(c)", "Abs(c)"))
    with pytest.raises(crosstune.MismatchError, match=r"'y' has a relative error of .* bound is"):
        bench(result.path, str(other), inputs=real)


def test_a_layer_that_overflows_is_widened_and_the_others_are_not(emulated, tmp_path):
    w = np.random.default_rng(0).uniform(-0.5, 0.5, (3, 16, 16)).astype(np.float32)
    model = saved(tmp_path, w1=w[0], w2=1e6 * w[1], w3=w[2])
    result = tuned(model, precision="float16", inputs=feeds(1)[0])
    assert [x.precision == "float16" for x in result.layers] == [True, False, False]
    assert result.error < 2e-3


def test_the_bound_is_checked_on_real_inputs_that_chose_nothing(emulated, tmp_path):
    (folder := tmp_path / "samples").mkdir()
    for number, feed in enumerate(feeds(4)):
        np.savez(folder / f"{number}.npz", **feed)
    result = tuned(model := saved(tmp_path), precision="float16", calibrate=folder)
    assert result.error_inputs == "real" and "on real inputs" in tuning_summary(result)
    wider = tuned(model, precision="float16", calibrate=iter([*feeds(1), *feeds(1, scale=1e6)]))
    assert wider.error < 0.02 and "float16" not in {layer.precision for layer in wider.layers}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "half"}, "Unknown precision 'half'. Use one of float32, tf32"),
        ({"precision": "tf32", "target": "cuda:sm_75"}, "tf32 needs a GPU of sm_80 or later"),
        ({"precision": "int8"}, "int8 is for CPUs"),
        ({"precision": "int8", "target": "aarch64"}, "Quantising has to run the model"),
        ({"max_error": 0.01}, "are for a float model that is run below float32"),
        ({"calibrate": feeds(2)}, "are for a float model that is run below float32"),
        ({"precision": "tf32", "max_error": 3}, "between 0 and 1"),
        ({"precision": "tf32", "max_error": float("nan")}, "between 0 and 1"),
        ({"precision": "tf32", "calibrate": []}, "holds no inputs"),
        ({"precision": "tf32", "calibrate": 7}, "Feed 0 of calibrate is not a dict"),
        ({"precision": "tf32", "calibrate": "nowhere.npz"}, "cannot be read as arrays"),
        (
            {"precision": "tf32", "calibrate": [*feeds(1), {"x": np.zeros((4, 16))}]},
            "Feed 1 of calibrate has x float64 4x16, and the model takes x float32 4x16",
        ),
    ],
)
def test_options_that_cannot_be_met_are_refused(options, message, nvcc, tmp_path):
    options = {"target": "cuda:sm_80", "trials": 0} | options
    with pytest.raises(crosstune.UsageError, match=message):
        crosstune.tune(saved(tmp_path), tmp_path / "out.ct", **options)
    assert not (tmp_path / "out.ct").exists()


def test_with_no_gpu_every_layer_is_narrow_and_the_error_unknown(nvcc, tmp_path):
    options = {"target": "cuda:sm_80", "trials": 0, "precision": "bfloat16"}
    result = crosstune.tune(saved(tmp_path), tmp_path / "out.ct", **options)
    assert (result.checked, result.error, info(result.path).max_error) == (False, None, 0.02)
    assert "3 in bfloat16. It is NOT CHECKED" in tuning_summary(result)
