"""What models turn into. Each also has to match ONNX Runtime."""

import itertools

import numpy as np
import pytest

from benchmarks.networks import NETWORKS
from crosstune.frontend import zoo
from crosstune.frontend.importer import import_network
from crosstune.frontend.source import open_model
from tests.compiling import Built, parse


@pytest.fixture
def build(tmp_path):
    def build(model):
        built = Built(model, tmp_path)
        assert built.mismatch() is None
        return built

    return build


def steps(call):
    return [step.op for step in call.kernel.epilogue if step.args]


def test_batch_norm_residual_and_relu_join_the_convolution(build):
    text = """(float[1,8,9,7] x) => (float[1,8,1,1] y) {
        a = Conv<pads=[1,1,1,1]>(x, w)
        b = Conv<pads=[1,1,1,1]>(a, w, bias)
        c = BatchNormalization(b, gamma, bias, mean, variance)
        d = Add(c, a)
        e = Relu(d)
        y = GlobalAveragePool(e)
    }"""
    variance = np.linspace(0.5, 2, 8, dtype=np.float32)
    built = build(parse(text, w=(8, 8, 3, 3), bias=(8,), gamma=(8,), mean=(8,), variance=variance))
    assert built.ops == ["conv", "conv", "rows"]
    assert steps(built.network.calls[1]) == ["add", "add", "maximum"]
    assert built.network.calls[1].kernel.inputs[0].strides[3] == 1  # Channels last.


def test_a_value_that_two_kernels_need_is_not_folded_away(build):
    text = """(float[3,5] x) => (float[3,4] y, float[3,4] z) {
        z = MatMul(x, w)
        y = Mul(z, scale)
    }"""
    assert build(parse(text, w=(5, 4), scale=(4,))).ops == ["matmul", "rows"]


def test_equal_layers_are_one_kernel_whatever_their_weights(build):
    text = "(float[4,6] x) => (float[4,6] y) { a = MatMul(x, v)  y = MatMul(a, w) }"
    assert list(build(parse(text, v=(6, 6), w=(6, 6))).network.kernels.values()) == [2]


def test_a_transformer_layer_is_seven_kernels(build):
    shapes = {"input_ids": (2, 19)}
    built = build(zoo.build("bert-tiny", shapes))
    layer = ["attention", "matmul", "rows", "matmul", "matmul", "rows"]
    assert built.ops[-14:] == [*layer, "matmul", *layer, "matmul"]
    assert built.ops.count("matmul") == 9  # One for Q, K and V together.
    assert sum("gelu" in steps(call) for call in built.network.calls) == 2
    assert all(steps(call) for call in built.network.calls if call.kernel.op == "rows")  # No copy.


def test_attention_takes_scaled_queries_and_a_mask_that_varies_by_query(build):
    text = """(float[2,19,3,8] x) => (float[2,3,19,8] y) {
        v = Transpose<perm=[0,2,1,3]>(x)
        q = Mul(v, scale)
        k = Transpose<perm=[0,2,3,1]>(x)
        s = MatMul(q, k)
        m = Add(s, mask)
        p = Softmax(m)
        y = MatMul(p, v)
    }"""
    mask = np.triu(np.full((19, 19), -np.inf, np.float32), 1)
    assert build(parse(text, scale=np.float32(0.3), mask=mask)).ops == ["rows", "attention"]


def test_a_decomposed_layer_norm_is_one_kernel(build):
    text = """(float[5,37] x) => (float[5,37] y) {
        m = ReduceMean<axes=[-1]>(x)
        d = Sub(x, m)
        p = Pow(d, two)
        v = ReduceMean<axes=[-1]>(p)
        e = Add(v, epsilon)
        s = Sqrt(e)
        n = Div(d, s)
        y = Mul(n, gamma)
    }"""
    model = parse(text, two=np.float32(2), epsilon=np.float32(1e-5), gamma=(37,))
    assert build(model).ops == ["rows"]


def test_the_parts_of_a_concat_are_written_in_place(build):
    text = """(float[1,4,6,6] x) => (float[1,13,1,1] y) {
        a = Conv<pads=[1,1,1,1]>(x, v)
        b = Conv(x, w)
        c = Concat<axis=1>(a, b)
        y = GlobalMaxPool(c)
    }"""
    assert build(parse(text, v=(5, 4, 3, 3), w=(8, 4, 1, 1))).ops == ["conv", "matmul", "rows"]


def test_a_division_before_a_floor_stays_exact(tmp_path):
    text = "(float[200] x) => (float[200] y) { d = Div(x, n)  y = Floor(d) }"
    built = Built(parse(text, n=np.float32(41)), tmp_path)
    multiples = np.arange(200, dtype=np.float32)
    np.testing.assert_array_equal(built.model.run(None, {"x": multiples * 41})[0], multiples)


@pytest.mark.parametrize(
    ("name", "kernels"),
    [("resnet18", 18), ("resnet50", 27), ("resnext50", 27), ("mobilenetv2", 26)],
)
def test_zoo_networks_need_no_copy_and_no_generic_kernel(name, kernels):
    network = import_network(open_model(f"zoo:{name}"))
    assert len(network.kernels) == kernels
    assert [call.kernel.attr("axes") for call in network.calls if call.kernel.op == "rows"] == [
        (0,)
    ]
    assert "generic" not in {kernel.op for kernel in network.kernels}


@pytest.mark.parametrize("name", ["resnet18", "mobilenetv2"])
def test_zoo_networks_match_on_an_odd_image(name, build):
    built = build(zoo.build(name, {"input": (1, 3, 45, 70)}))
    assert ("expand" in built.ops) == (name == "mobilenetv2")


def test_a_pre_norm_encoder_gets_its_attention_fused(build):
    built = build(NETWORKS["vit"]())
    assert built.ops.count("attention") == 6
    assert built.ops.count("rows") == 13 + 2  # The norms, the class token and the positions.


def test_buffers_that_are_alive_together_never_overlap():
    network = import_network(open_model("zoo:resnet18"))
    offsets, size = network.plan_memory()
    uses = [{view.buffer for view in (*call.inputs, call.output)} for call in network.calls]
    for now in range(len(uses)):
        alive = set().union(*uses[: now + 1]) & set().union(*uses[now:]) & offsets.keys()
        spans = sorted((offsets[buffer], offsets[buffer] + buffer.size_bytes) for buffer in alive)
        assert all(a[1] <= b[0] for a, b in itertools.pairwise([*spans, (size, size)]))
    assert size < sum(buffer.size_bytes for buffer in offsets) / 2


def test_pytorchs_guard_for_unseeing_queries_stays_inside_attention(tmp_path):
    text = """(float[2,5,8] q, float[2,8,7] k, float[2,7,8] v, float[2,5,7] m) => (float[2,5,8] y) {
        s = MatMul(q, k)  masked = Add(s, m)  p = Softmax(masked)
        lost = IsNaN(p)  kept = Where(lost, zero, p)  y = MatMul(kept, v) }"""
    built = Built(parse(text, zero=np.float32(0)), tmp_path)
    built.inputs["m"][1, 3] = built.inputs["m"][0, 1, :4] = -np.inf
    assert built.mismatch() is None and "attention" in built.ops
    assert not built.model.run(None, built.inputs)[0][1, 3].any()


@pytest.mark.parametrize(
    ("pads", "fill", "folded"),
    [
        ((0, 1, 1, 2), 0, True),
        ((2, 0, 0, 0), 0, True),
        ((1, 1, 1, 1), 3, False),
        ((0, 4, 0, 0), 0, False),
    ],
)
@pytest.mark.parametrize("first", ["Identity(x)", "Conv(x, v)"])
def test_a_pad_of_zeros_becomes_the_convolutions_own(pads, fill, folded, first, tmp_path):
    text = f"""(float[1,4,9,10] x) => (float[1,5,?,?] y) {{
        a = {first}  b = Pad(a, pads, fill)  y = Conv<strides=[2,1], pads=[0,1,1,0]>(b, w) }}"""
    amounts = {"pads": np.array([0, 0, *pads[:2], 0, 0, *pads[2:]]), "fill": np.float32(fill)}
    built = Built(parse(text, v=(4, 4, 1, 1), w=(5, 4, 3, 3), **amounts), tmp_path)
    assert built.mismatch() is None and ("rows" not in built.ops[:-1]) == folded
