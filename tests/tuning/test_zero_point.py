"""A quantised file's zero point stands for exactly 0, as a mask such as `x != 0` needs."""

import numpy as np
import pytest

from crosstune.check import reference
from tests.compiling import Built, parse

BYTES = "q = QuantizeLinear(x, scale, zero)  d = DequantizeLinear(q, scale, zero)"
AFTER = {
    "nothing": "y = Identity(d)",
    "a scale and a ReLU": "a = Mul(d, other)  y = Relu(a)",
    "a pooling": "y = MaxPool<kernel_shape=[2,2]>(d)",
    "a sum": """p = QuantizeLinear(x, other, high)  e = DequantizeLinear(p, other, high)
        y = Add(d, e)""",
    "a convolution": "w = DequantizeLinear(steps, other, low)  y = Conv<pads=[1,1,1,1]>(d, w)",
}


@pytest.mark.parametrize("name", AFTER)
def test_zeros_stay_zeros(name, tmp_path):
    rng = np.random.default_rng(0)
    text = f"(float[1,6,8,8] x) => (float[1,c,h,w2] y) {{ {BYTES}  {AFTER[name]} }}"
    constants = {"scale": np.float32(0.0313), "other": np.float32(0.0217), "zero": np.uint8(97)}
    constants |= {"high": np.uint8(141), "low": np.int8(0)}
    constants["steps"] = rng.integers(-60, 60, (6, 6, 3, 3)).astype(np.int8)
    built = Built(parse(text, **{k: x for k, x in constants.items() if k in text}), tmp_path)
    x = rng.standard_normal((1, 6, 8, 8), "f")
    x[:, :, 3:] = 0
    (ours,) = built.model.run(None, {"x": x})
    part = reference.part_of(built.source)
    (theirs,) = reference.open_part(built.source, part, reference.RUNTIME)({"x": x})
    assert not ours[:, :, 4:].any()
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)
    if name == "nothing":
        np.testing.assert_array_equal(ours, theirs)
