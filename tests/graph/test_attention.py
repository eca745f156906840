"""Every form of attention becomes the one node, and so the one kernel."""

import numpy as np
import onnx
import pytest
import torch

from benchmarks.outputs import first_mismatch
from crosstune.check import float64
from tests.compiling import Built
from tests.frontend.models import parse

RNG = np.random.default_rng(0)


def copies(built):
    """The sizes of what is copied and not computed."""
    kernels = (call.kernel for call in built.network.calls)
    return [np.prod(k.output.shape) for k in kernels if k.op == "rows" and len(k.epilogue) == 1]


def standard(inputs, call, outputs="y"):
    declared = ", ".join(f"float[?] {name}" for name in outputs.split(", ") if name)
    model = parse(f"({inputs}) => ({declared}) {{ {outputs} = Attention{call} }}", opset=24)
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    return model


GROUPED = "float[2,6,5,8] q, float[2,2,7,8] k, float[2,2,7,4] v"
FORMS = {
    "plain": ("float[2,3,5,8] q, float[2,3,7,8] k, float[2,3,7,4] v", "(q, k, v)"),
    "grouped": (GROUPED, "<is_causal=1>(q, k, v)"),
    "one head of keys": ("float[2,6,5,8] q, float[2,1,7,8] k, float[2,1,7,4] v", "(q, k, v)"),
    "flat": (
        "float[2,5,48] q, float[2,7,16] k, float[2,7,8] v",
        "<q_num_heads=6, kv_num_heads=2, scale=0.3>(q, k, v)",
    ),
    "flags": (f"{GROUPED}, bool[2,1,1,7] mask", "(q, k, v, mask)"),
    "a bias for each head": (f"{GROUPED}, float[6,5,7] b", "<softcap=2.0>(q, k, v, b)"),
    "lengths": (f"{GROUPED}, int64[2] n", "<is_causal=1>(q, k, v, , , , n)"),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_standard_operator_is_one_kernel_that_copies_no_keys(form, tmp_path):
    built = Built(standard(*FORMS[form]), tmp_path)
    truth = float64.evaluate(built.source, built.inputs)
    assert first_mismatch("y", built.model.run(None, built.inputs), truth) is None
    assert built.ops.count("attention") == 1 and "matmul" not in built.ops
    (call,) = (call for call in built.network.calls if call.kernel.op == "attention")
    assert [view.buffer.kind for view in call.inputs[:3]] == ["input"] * 3


def test_a_query_that_may_see_nothing_gets_zeros(tmp_path):
    built = Built(standard(f"{GROUPED}, bool[5,7] mask", "(q, k, v, mask)"), tmp_path)
    built.inputs["mask"][3] = False
    (y,) = built.model.run(None, built.inputs)
    assert not y[:, :, 3].any() and y[:, :, 2].all() and "attention" in built.ops


def test_the_written_out_pattern_and_the_operator_are_the_same_kernel(tmp_path):
    inputs, _ = FORMS["plain"]
    text = f"""({inputs}) => (float[2,3,5,4] y) {{
        t = Transpose<perm=[0,1,3,2]>(k)  s = MatMul(q, t)  scaled = Mul(s, scale)
        p = Softmax(scaled)  y = MatMul(p, v) }}"""
    written = Built(parse(text, {"scale": np.float32(8**-0.5)}), tmp_path).network.kernels
    assert written == Built(standard(inputs, "(q, k, v)"), tmp_path).network.kernels


@pytest.mark.parametrize(
    ("mask", "values"),
    [
        ("2,6", [[0, 0, 1, 0, 1, 1], [1, 1, 0, 1, 0, 0]]),
        ("2,6,6", RNG.integers(0, 2, (2, 6, 6)) | np.eye(6, dtype=int)),
        ("2", [4, 6]),
        ("4", [5, 6, 2, 0]),
    ],
)
@pytest.mark.parametrize("causal", [0, 1])
def test_microsofts_operator_is_that_kernel_with_any_mask(mask, values, causal, tmp_path):
    text = f"""(float[2,6,16] x, int32[{mask}] mask) => (float[2,6,16] y) {{
        y = com.microsoft.Attention<num_heads=2, unidirectional={causal}>(x, w, bias, mask) }}"""
    weights = {"w": RNG.standard_normal((16, 48), "f") / 4, "bias": RNG.standard_normal(48, "f")}
    built = Built(parse(text, weights), tmp_path)
    assert built.mismatch() is None
    assert built.mismatch(built.inputs | {"mask": np.array(values, np.int32)}) is None
    assert [op for op in built.ops if op != "rows"] == ["matmul", "attention"]


class Grouped(torch.nn.Module):
    def forward(self, q, k, v, mask):
        k, v = (x[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2) for x in (k, v))
        y = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)
        return y.transpose(1, 2).flatten(2)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("dynamo", "opset"), [(False, 17), (True, 18), (True, 23)])
def test_heads_that_an_exporter_repeats_are_not_copied(dynamo, opset, tmp_path):
    shapes = (2, 6, 5, 16), (2, 2, 7, 16), (2, 2, 7, 16), (2, 1, 5, 7)
    path, options = tmp_path / "exported.onnx", {"dynamo": dynamo, "opset_version": opset}
    examples = tuple(map(torch.randn, shapes))
    torch.onnx.export(Grouped().eval(), examples, path, verbose=False, **options)
    built = Built(onnx.load(path), tmp_path)
    assert built.mismatch() is None and built.ops[-1] == "attention"
    assert max(copies(built), default=0) <= 2 * 5 * 7  # The mask, turned.
