"""Operators outside the common path: the generic sketch, integers, and odd outputs."""

import numpy as np
import pytest

import crosstune
from tests.compiling import Built, parse

GENERIC = {
    "integer product": (
        "(int32[2,3,4] x) => (int32[2,3,5] y) { y = MatMul(x, w) }",
        {"w": np.arange(-10, 10, dtype=np.int32).reshape(4, 5)},
    ),
    "scatter": (
        "(float[2,3] x) => (float[4,3] y) { y = ScatterND(data, at, x) }",
        {"data": (4, 3), "at": np.array([[-1], [1]])},
    ),
}
NATIVE = {
    "3-D conv": (
        "(float[1,2,4,5,6] x) => (float[1,3,3,4,5] y) { y = Conv(x, w) }",
        {"w": (3, 2, 2, 2, 2)},
    ),
    "grouped 3-D conv": (
        """(float[2,4,7,5,6] x) => (float[2,6,3,5,3] y) {
            y = Conv<group=2, pads=[2,1,0,0,1,1], strides=[2,1,2], dilations=[2,1,1]>(x, w) }""",
        {"w": (6, 2, 3, 3, 3)},
    ),
    "depthwise 3-D conv": (
        """(float[1,5,4,5,6] x) => (float[1,5,4,5,6] y) {
            y = Conv<group=5, pads=[1,1,1,1,1,1]>(x, w) }""",
        {"w": (5, 1, 3, 3, 3)},
    ),
    "computed filters": (
        """(float[1,4,5,6] x, float[6,2,3,3] w) => (float[1,6,3,4] y) {
            y = Conv<group=2, pads=[1,2,1,0], strides=[2,1], dilations=[1,2]>(x, w) }""",
        {},
    ),
    "computed depthwise filters": (
        "(float[2,4,7,6] x, float[4,1,3,2] w) => (float[2,4,5,5] y) { y = Conv<group=4>(x, w) }",
        {},
    ),
    "300 of 24,000": (
        "(float[2,24000] x) => (float[2,300] y, int64[2,300] at) { y, at = TopK(x, k) }",
        {"k": np.array([300])},
    ),
    "the least integers, with ties": (
        """(int64[40,3] x) => (int64[7,3] y, int64[7,3] at) {
            y, at = TopK<axis=0, largest=0>(x, k) }""",
        {"k": np.array([7])},
    ),
    "a float64 table": (
        """(int64[5] at) => (float[5] y) {
            twice = Add(w, w)  row = Gather(twice, at)  y = Cast<to=1>(row) }""",
        {"w": np.linspace(0.1, 1, 2000)},
    ),
    "NonZero of a constant": (
        """(float[6] x) => (float[1,3] y) { at = NonZero(w)  y = Gather(x, at) }""",
        {"w": np.array([0, 1, 1, 0, 0, 1])},
    ),
    "an If on a size": (
        """(float[3,1] x) => (float[3] y) { shape = Shape<start=1>(x)  flat = Equal(shape, one)
            y = If(flat) <then_branch = a () => (float[3] s) { s = Squeeze(x, one) },
                else_branch = b () => (float[3] r) { r = RandomNormalLike(x) }> }""",
        {"one": np.array([1])},
    ),
    "sequences": (
        """(float[5,4] x) => (float[2,2,4] y, float[1,4] z) {
            parts = SplitToSequence(x, two)  z = SequenceAt(parts, last)
            fewer = SequenceErase(parts)  first = SequenceAt(parts, zero)  neg = Neg(first)
            more = SequenceInsert(fewer, neg, zero)  kept = SequenceErase(more, one)
            y = ConcatFromSequence<axis=1, new_axis=1>(kept) }""",
        {"two": np.int64(2), "last": np.int64(-1), "zero": np.int64(0), "one": np.int64(1)},
    ),
    "unsorted nodes": (
        "(float[3] x) => (float[3] y) { y = Add(a, b)  b = Neg(a)  a = Exp(x) }",
        {},
    ),
    "an unsupported node that nothing reads": (
        "(float[3] x) => (float[3] y) { unread = NonZero(x)  y = Exp(x) }",
        {},
    ),
    "transposed conv": (
        "(float[1,3,5,6] x) => (float[1,4,11,13] y) { y = ConvTranspose<strides=[2,2]>(x, w) }",
        {"w": (3, 4, 3, 3)},
    ),
    "resize": (
        '(float[1,3,4,5] x) => (float[1,3,8,10] y) { y = Resize<mode="linear">(x, , s) }',
        {"s": np.array([1, 1, 2, 2], np.float32)},
    ),
    "product and remainder": (
        "(float[5,19] x) => (float[5,1] y) { r = Mod<fmod=1>(x, w)  y = ReduceProd<axes=[1]>(r) }",
        {"w": (19,)},
    ),
    "argmax": ("(float[5,19] x) => (int64[5,1] y) { y = ArgMax<axis=1>(x) }", {}),
    "cumsum": ("(float[5,19] x) => (float[5,19] y) { y = CumSum(x, a) }", {"a": np.int64(1)}),
    "top k": (
        "(float[3,9] x) => (float[3,2] y, int64[3,2] at) { y, at = TopK(x, k) }",
        {"k": np.array([2])},
    ),
    "an empty output": (
        "(float[3] x) => (float[0] y) { y = Slice(x, one, one) }",
        {"one": np.array([1])},
    ),
    "1-D conv": (
        "(float[2,3,21] x) => (float[2,5,10] y) { y = Conv<strides=[2]>(x, w) }",
        {"w": (5, 3, 3)},
    ),
    "ceiling pool": (
        """(float[1,3,8,8] x) => (float[1,3,5,5] y) { y = AveragePool<kernel_shape=[3,3],
        strides=[2,2], pads=[1,1,1,1], ceil_mode=1, count_include_pad=1>(x) }""",
        {},
    ),
    "comparisons": (
        """(float[3,19] x) => (bool[3,19] y, float[3,19] z) {
            a = Greater(x, w)  b = LessOrEqual(x, one)  y = And(a, b)  z = Where(y, x, w) }""",
        {"w": (19,), "one": np.float32(1)},
    ),
    "integer division": (
        """(float[40] x) => (int64[40] y) { a = Mul(x, big)  b = Cast<to=7>(a)  y = Div(b, n) }""",
        {"big": np.float32(50), "n": np.array([-1, 3, -7, 2] * 10)},
    ),
    "vector times matrix": (
        "(float[7] x) => (float[2,5] y) { y = MatMul(x, w) }",
        {"w": (2, 7, 5)},
    ),
    "log softmax": ("(float[4,9,5] x) => (float[4,9,5] y) { y = LogSoftmax<axis=1>(x) }", {}),
    "scalars": ("(float x) => (float y) { y = Exp(x) }", {}),
    "input, constant and twins as outputs": (
        """(float[3] x) => (float[3] a, float[2] b, float[3] c, float[3] d) {
            a = Identity(x)  b = Neg(w)  c = Relu(x)  d = Identity(c) }""",
        {"w": (2,)},
    ),
}


@pytest.mark.parametrize("name", [*GENERIC, *NATIVE])
def test_it_matches(name, tmp_path):
    text, weights = (GENERIC | NATIVE)[name]
    built = Built(parse(text, **weights), tmp_path)
    assert built.mismatch() is None
    assert ("generic" in built.ops) == (name in GENERIC)


@pytest.mark.parametrize(
    ("node", "shape"), [("GatherElements<axis=1>", "2,2"), ("GatherND", "2"), ("Gather", "2,2,3")]
)
def test_every_kind_of_look_up_checks_its_indices(node, shape, tmp_path):
    text = f"(float[3,3] x, int64[2,2] at) => (float[{shape}] y) {{ y = {node}(x, at) }}"
    built = Built(parse(text), tmp_path)
    x = built.inputs["x"]
    assert built.mismatch({"x": x, "at": np.array([[2, -1], [0, -3]])}) is None
    for bad in (3, -4, 2**40):
        with pytest.raises(crosstune.UsageError, match=r"'at' is out of range.* -3 to 2"):
            built.model.run(None, {"x": x, "at": np.array([[0, 0], [bad, 0]])})


def microsoft(text, **weights):
    model = parse(text, **weights)
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


@pytest.mark.parametrize(
    "nodes",
    [
        "y = com.microsoft.QuickGelu(x)",
        "y = SimplifiedLayerNormalization(x, g)",
        "n, , , s = com.microsoft.SkipSimplifiedLayerNormalization(x, x, g, g)  y = Add(n, s)",
        """s = com.microsoft.FusedMatMul<transB=1, alpha=0.5>(x, x)
        y = com.microsoft.FusedMatMul<transA=1>(s, x)""",
        """k = Neg(x)  v = Abs(x)
        y = com.microsoft.MultiHeadAttention<num_heads=2>(x, k, v, bias, mask)""",
    ],
)
def test_what_onnx_runtimes_optimiser_writes(nodes, tmp_path):
    text = f"(float[2,5,8] x, int32[2,5] mask) => (float[2,5,8] y) {{ {nodes} }}"
    assert Built(microsoft(text, g=(8,), bias=(24,)), tmp_path).mismatch() is None


def test_an_initializer_that_is_an_input_may_be_fed(tmp_path):
    text = "(float[2,9] x, float[1] heat) => (float[2,9] y) { y = Div(x, heat) }"
    built = Built(parse(text, heat=np.float32([4])), tmp_path)
    x, session = built.inputs["x"], crosstune.InferenceSession(built.path)
    assert [spec.name for spec in built.model.get_inputs()] == ["x"]
    assert [spec.name for spec in session.get_overridable_initializers()] == ["heat"]
    np.testing.assert_allclose(built.model.run(None, {"x": x})[0], x / 4, 1e-6)
    np.testing.assert_allclose(session.run(None, {"x": x, "heat": [2]})[0], x / 2, 1e-6)


def test_weights_that_are_listed_as_inputs_are_built_in(tmp_path):
    text = "(float[2,9] x, float[9,9] w) => (float[2,9] y) { y = MatMul(x, w) }"
    built = Built(parse(text, w=(9, 9)), tmp_path)
    assert built.network.calls[0].kernel.inputs[1].constant
    with pytest.raises(crosstune.UsageError, match="tune with its name in --shape"):
        built.model.run(None, built.inputs | {"w": np.eye(9, dtype=np.float32)})
