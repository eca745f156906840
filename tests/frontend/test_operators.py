"""Operators outside the common path: the generic sketch, integers, and odd outputs."""

import numpy as np
import pytest

import crosstune
from tests.compiling import Built, parse

GENERIC = {
    "3-D conv": (
        "(float[1,2,4,5,6] x) => (float[1,3,3,4,5] y) { y = Conv(x, w) }",
        {"w": (3, 2, 2, 2, 2)},
    ),
    "computed filters": (
        """(float[1,4,5,6] x, float[6,2,3,3] w) => (float[1,6,3,4] y) {
            y = Conv<group=2, pads=[1,2,1,0], strides=[2,1], dilations=[1,2]>(x, w) }""",
        {},
    ),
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
