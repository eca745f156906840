"""Files that are quantised already, and the check that follows them layer by layer."""

import platform

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import crosstune
from crosstune.check import layerwise
from crosstune.check.cases import given_cases
from crosstune.commands.bench import bench
from crosstune.commands.info import info
from crosstune.frontend.source import open_model
from crosstune.kernel.dots import PAIRED, WIDENED, dot_of
from crosstune.kernel.geometry import factors
from crosstune.measure import testbed
from crosstune.measure.host import host_device
from crosstune.partition import pieces
from crosstune.runtime import cpu
from tests.clock import charge_runs
from tests.compiling import Built, parse
from tests.tuning.quantizing import feeds, quantized

pytestmark = [
    pytest.mark.usefixtures("without_workers"),
    pytest.mark.filterwarnings("ignore:.*no dot product"),
]


def check(built, source, inputs):
    runs = ((built.model.run(None, feed), built.model.probe(feed)) for feed in inputs)
    layerwise.judge_all(source, given_cases(source, inputs, 1), runs)


@pytest.mark.parametrize(
    ("name", "form", "types", "per_channel"),
    [
        ("convnet", "QDQ", "us", True),
        ("convnet", "QDQ", "ss", False),
        ("convnet", "QDQ", "uu", False),
        ("convnet", "QOperator", "us", True),
        ("convnet", "QOperator", "uu", False),
        ("convnet", "QOperator", "ss", True),
        ("convnet", "dynamic", "uu", False),
        ("encoder", "QDQ", "ss", True),
        ("encoder", "QOperator", "uu", False),
        ("encoder", "QOperator", "ss", False),
        ("encoder", "dynamic", "us", True),
        ("encoder", "dynamic", "uu", False),
    ],
)
def test_every_form_runs_on_integer_layers(name, form, types, per_channel, tmp_path):
    built = Built(quantized(tmp_path, name, form, types, per_channel), tmp_path)
    check(built, built.source, feeds(name, 3))
    for kernel in built.network.kernels:  # Or the search could time none of its candidates.
        testbed.Testbed(kernel)
    layers = [call.kernel for call in built.network.calls if factors(call.kernel)]
    floats = [kernel.op for kernel in layers if kernel.precision != "int8"]
    assert floats == ["attention"] * (form == "dynamic" and name == "encoder")
    if form != "dynamic" and name == "convnet":
        between = {call.output.dtype for call in built.network.calls[:-1]}
        assert between <= {"uint8", "int8", "int32"}
        assert "expand" in built.ops or types == "uu"


@pytest.fixture(scope="module")
def convnet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("convnet")
    model = quantized(folder, "convnet", "QDQ", "us", True)
    return model, Built(model, folder)


FAULTS = {
    "scale": (1, lambda x: x * np.float32(1.03)),
    "zero point": (2, lambda x: np.where(x > 0, x - 1, x + 1).astype(x.dtype)),
    "sign": (0, lambda x: -x),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_check_fails_a_fault_in_any_one_place(fault, convnet, tmp_path):
    """The artifact is right, and one node of the file is changed: to the check that is the same."""
    (model, built), (place, change), tried = convnet, FAULTS[fault], 0
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    for number, node in enumerate(model.graph.node):
        is_bias = node.input[0] in weights and weights[node.input[0]].dtype == np.int32
        if not node.op_type.endswith("Linear") or node.input[place] not in weights:
            continue
        if is_bias and fault != "sign":  # A step of a bias is far below one of any output.
            continue
        (wrong := onnx.ModelProto()).CopyFrom(model)
        value = np.asarray(change(weights[node.input[place]]))
        wrong.graph.initializer.append(numpy_helper.from_array(value, "wrong"))
        wrong.graph.node[number].input[place], tried = "wrong", tried + 1
        onnx.save(wrong, tmp_path / "wrong.onnx")
        with pytest.raises(crosstune.MismatchError, match="from the same bytes"):
            check(built, open_model(tmp_path / "wrong.onnx"), feeds("convnet", 3))
            pytest.fail(f"a wrong {fault} in {node.name} passes")
    assert tried >= 8


def test_the_check_passes_flips_that_change_the_output(convnet):
    """It judges each layer on the bytes that really reached it, however those came about."""
    (_, built), inputs = convnet, feeds("convnet", 1)
    step = np.zeros((1, 3, 14, 18), np.float32)
    step[0, 1, 6, 7] = 0.025  # About one step of the input.
    moved = {"x": inputs[0]["x"] + step}
    ours, exact = built.model.probe(moved), built.model.probe(inputs[0])
    assert sum(np.count_nonzero(ours[name] != exact[name]) for name in ours) > 20
    runs = [(built.model.run(None, moved), ours)]
    layerwise.judge_all(built.source, given_cases(built.source, inputs, 1), runs)


@pytest.mark.parametrize(
    "target", [x for x in cpu.INSTRUCTION_SETS if not cpu.missing_instructions(x)]
)
def test_sums_of_extreme_bytes_are_exact(target, tmp_path):
    text = """(uint8[3,700] a, int8[700,5] b) => (int32[3,5] y, int32[3,5] z) {
        y = MatMulInteger(a, w, zero)  z = MatMulInteger(a, b, zero, other) }"""
    rng = np.random.default_rng(0)
    a, w = rng.choice(np.uint8([254, 255]), (3, 700)), rng.choice(np.int8([-128, 127]), (700, 5))
    w[:, 0], w[:, 1] = -128, 127
    model = parse(text, w=w, zero=np.uint8(1), other=np.int8(-3))
    y, z = Built(model, tmp_path, target=target).model.run(None, {"a": a, "b": w})
    assert np.abs(y).max() > 2**24
    np.testing.assert_array_equal(y, (a.astype(int) - 1) @ w.astype(int))
    np.testing.assert_array_equal(z, (a.astype(int) - 1) @ (w.astype(int) + 3))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the instruction is x86's")
@pytest.mark.parametrize(
    ("pair", "dot"),
    [
        ((64, 64), PAIRED),
        ((-128, 0), PAIRED),
        ((127, -128), PAIRED),
        ((127, 2), WIDENED),
        ((-1, -128), WIDENED),
    ],
)
def test_one_pair_of_weights_that_could_saturate_rules_the_instruction_out(pair, dot, tmp_path):
    text = "(uint8[3,41] a) => (int32[3,5] y) { y = MatMulInteger(a, w) }"
    a, w = np.full((3, 41), 255, np.uint8), np.zeros((41, 5), np.int8)
    w[38:40, 4], w[1:3, 0], w[40] = pair, 127, -128  # The last two are in no pair of their own.
    built = Built(parse(text, w=w), tmp_path, target=host_device().isa)
    assert [dot_of(kernel) for kernel in built.network.kernels if factors(kernel)] == [dot]
    np.testing.assert_array_equal(built.model.run(None, {"a": a})[0], a.astype(int) @ w)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the instruction is x86's")
@pytest.mark.parametrize("reduce_range", [False, True])
def test_only_a_file_with_large_weights_is_warned_of(reduce_range, tmp_path, recwarn):
    quantized(tmp_path, "convnet", "QDQ", "us", True, reduce_range)
    options = {"trials": 0, "target": host_device().isa}
    assert crosstune.tune(tmp_path / "int8.onnx", tmp_path / "out.ct", **options).checked
    assert any("with reduce_range" in str(x.message) for x in recwarn) != reduce_range


@pytest.mark.parametrize("rest", ["Identity", "NonZero"])
@pytest.mark.parametrize("runs", ["natively", "in ONNX Runtime"])
def test_no_sum_saturates_with_shared_weights_and_zero_points(runs, rest, tmp_path, monkeypatch):
    """With NonZero the model is in parts, and otherwise it is handed over whole or not at all."""
    last = "int32[3,5]" if rest == "Identity" else "int64[2,n]"
    text = f"""(uint8[3,40] a, uint8[3,40] b) => (int32[3,5] x, int32[3,5] y, int32[3,5] z,
        {last} r) {{ none = Constant<value = int8 {{0}}>()
        x = MatMulInteger(a, w, zero, none)  y = MatMulInteger(b, w, zero, none)
        z = MatMulInteger(a, v, zero, none)  r = {rest}(z) }}"""
    a, w = np.full((3, 40), 255, np.uint8), np.full((40, 5), 127, np.int8)
    onnx.save(parse(text, w=w, v=-w, zero=np.uint8(0)), tmp_path / "model.onnx")

    monkeypatch.setattr(pieces, "_LEAST_S", 0)  # However small, the products get to race.
    monkeypatch.setattr(pieces, "_LEAST_SHARE", 0)

    def native_s(model):
        return 0.1 if model.is_in_parts else 1 if runs == "natively" else 9

    def onnxruntime_s(session):
        multiplies = {"a", "b"} & {x.name for x in session.get_inputs()}
        return 0.1 if not multiplies else 9 if runs == "natively" else 1

    charge_runs(
        monkeypatch, {crosstune.Model: native_s, onnxruntime.InferenceSession: onnxruntime_s}
    )
    result = crosstune.tune(tmp_path / "model.onnx", tmp_path / "out.ct", trials=0)
    assert bool(result.native_share) == (runs == "natively")
    if runs == "natively":
        assert not any("MatMulInteger" in group.operators for group in result.handed_over)
    outputs = crosstune.load(result.path).run(["x", "y", "z"], {"a": a, "b": a - 1})
    assert [np.unique(x).tolist() for x in outputs] == [[40 * 127 * n] for n in (255, 254, -255)]


def test_an_input_is_rounded_half_to_even_before_its_zero_point(tmp_path):
    text = "(float[7] x) => (int8[7] y) { y = QuantizeLinear(x, scale, zero) }"
    model = Built(parse(text, scale=np.float32(2), zero=np.int8(3)), tmp_path).model
    (y,) = model.run(None, {"x": np.float32([1, 3, 5, -1, -3, 1e30, -np.inf])})
    assert y.tolist() == [3, 5, 5, 3, 1, 127, -128]


def test_tune_checks_it_and_so_does_bench(tmp_path, monkeypatch):
    quantized(tmp_path, "encoder", "dynamic", "us", True)
    result = crosstune.tune(path := tmp_path / "int8.onnx", tmp_path / "out.ct", trials=0)
    assert (result.checked, result.precision, result.max_error) == (True, "int8", None)
    assert [x.precision for x in info(result.path).layers].count("int8") == 5
    assert bench(result.path, str(path)).checked_against == "ONNX Runtime"
    quantized(tmp_path, "encoder", "dynamic", "uu", False)
    with pytest.raises(crosstune.MismatchError, match="from the same bytes"):
        bench(result.path, str(path))
    with pytest.raises(crosstune.UsageError, match="is quantised, and runs as it is"):
        crosstune.tune(path, tmp_path / "out.ct", precision="bfloat16")
