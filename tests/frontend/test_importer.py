import gc

import numpy as np
import onnx
import pytest
import tvm
from tvm import relax
from tvm.relax.frontend.onnx import onnx_frontend

from crosstune.check.inputs import sample_inputs
from crosstune.errors import ModelError
from crosstune.frontend import support
from crosstune.frontend.importer import import_model
from crosstune.frontend.operators import CONVERTERS
from crosstune.frontend.source import open_model
from tests.frontend.models import parse, run_reference, write

CLIP = "(float[64] x) => (float[64] y) { y = Clip(x, low, high) }"
BOUNDS = {"low": np.array(-0.5, np.float32), "high": np.array(1, np.float32)}
GATHER = "(int64[4] ids) => (float[4, 3] y) { y = Gather(table, ids) }"
TABLE = {"table": np.arange(15, dtype=np.float32).reshape(5, 3)}


def operators(module):
    values = [binding.value for block in module["main"].body.blocks for binding in block.bindings]
    return [v.op.name.removeprefix("relax.") for v in values if isinstance(v, tvm.ir.Call)]


def import_and_compare(source, inputs=None):
    """The imported module, once its outputs are seen to match ONNX Runtime's."""
    inputs = inputs or sample_inputs(source, 0)
    module = import_model(source)
    machine = relax.VirtualMachine(relax.build(module, "llvm"), tvm.cpu())
    result = machine["main"](*(tvm.runtime.tensor(inputs[spec.name]) for spec in source.inputs))
    outputs = [result] if len(source.output_names) == 1 else list(result)
    for actual, expected in zip(outputs, run_reference(source.path, inputs), strict=True):
        np.testing.assert_allclose(actual.numpy(), expected, rtol=1e-4, atol=2e-5, strict=True)
    return module


def test_bert_matches_onnx_runtime_and_is_not_lowered():
    module = import_and_compare(open_model("zoo:bert-tiny", {"input_ids": (2, 5)}))
    assert [p.name for p in module["main"].params] == [
        "input_ids",
        "attention_mask",
        "token_type_ids",
    ]
    assert len(module.functions) == 1
    assert operators(module).count("nn.layer_norm") == 5


def test_convolutional_layers_stay_whole():
    names = operators(import_model(open_model("zoo:mobilenetv2")))
    counts = [names.count(name) for name in ("nn.conv2d", "nn.batch_norm", "minimum", "call_tir")]
    assert counts == [52, 52, 35, 0]


def test_shape_arithmetic_leaves_no_operator(tmp_path):
    graph = """(float[n, s, 6] x) => (float[?, ?, ?] y) {
        zero = Constant<value_int=0>()
        first = Constant<value_ints=[0]>()
        rest = Constant<value_ints=[-1]>()
        two = Constant<value_ints=[2]>()
        shape = Shape(x)
        n = Gather(shape, zero)
        batch = Unsqueeze(n, first)
        last = Gather(shape, rest)
        half = Div(last, two)
        rows = Max(half, two)
        target = Concat<axis=0>(batch, rest, rows)
        y = Reshape(x, target)
    }"""
    module = import_and_compare(open_model(write(tmp_path, graph), {"x": (2, 5, 6)}))
    assert operators(module) == ["reshape"]


def test_external_weights_and_several_outputs_keep_their_values_and_order(tmp_path):
    graph = """(float[2, 32] b, float[2, 32] a, float[1] unused) => (float[2, 32] z,
        float[2, 32] y, int64[2] shape) { y = MatMul(a, w)  z = Sub(y, b)  shape = Shape(a) }"""
    weights = {"w": np.random.default_rng(0).standard_normal((32, 32), np.float32)}
    onnx.save(parse(graph, weights), tmp_path / "m.onnx", save_as_external_data=True)
    module = import_and_compare(open_model(tmp_path / "m.onnx"))
    assert [p.name for p in module["main"].params] == ["b", "a", "unused"]


@pytest.mark.parametrize(
    ("dtype", "call", "opset"),
    [
        ("float", "Clip(x, low, high)", 17),
        ("float", "Clip(x, high, low)", 17),
        ("float", 'Clip(x, "", high)', 17),
        ("float", "Clip<min=0.0>(x)", 10),
        ("int64", "Clip(x, three)", 17),
    ],
)
def test_clip_is_elementwise(tmp_path, dtype, call, opset):
    graph = f"({dtype}[64] x) => ({dtype}[64] y) {{ y = {call} }}"
    source = open_model(write(tmp_path, graph, BOUNDS | {"three": np.array(3)}, opset))
    assert set(operators(import_and_compare(source))) <= {"maximum", "minimum"}


def test_gather_is_one_operator_that_takes_negative_indices(tmp_path):
    source = open_model(write(tmp_path, GATHER, TABLE))
    assert operators(import_and_compare(source, {"ids": np.array([-5, -1, 0, 4])})) == ["take"]


def test_no_operator_reads_a_shape_at_run_time(tmp_path):
    graph = "(int64[2, 3] ids) => (float[2, 3] y) { y = GatherElements(table, ids) }"
    module = import_and_compare(open_model(write(tmp_path, graph, TABLE)))
    assert not {"shape_of", "shape_to_tensor"} & set(operators(module))


@pytest.mark.parametrize(
    ("graph", "weights", "unwanted"), [(CLIP, BOUNDS, "call_tir"), (GATHER, TABLE, "shape_of")]
)
def test_tvm_still_needs_our_clip_and_gather(graph, weights, unwanted):
    assert unwanted in operators(onnx_frontend.from_onnx(parse(graph, weights)))


@pytest.mark.parametrize(
    ("graph", "cause"),
    [
        (
            "(float[2, 4] x) => (float[2, 3] y) { [head] y = MatMul(x, table) }",
            r"node head \(MatMul\) cannot be imported",
        ),
        (
            "(float[3] x) => (float y) { i = Constant<value_int=3>()  y = Gather(x, i) }",
            "Gather .* past the end of an axis of 3",
        ),
    ],
)
def test_a_failure_names_its_node_and_prints_nothing(tmp_path, capfd, graph, cause):
    source = open_model(write(tmp_path, graph, TABLE))
    with pytest.raises(ModelError, match=f"model.onnx: .*{cause}"):
        import_model(source)
    gc.collect()
    assert capfd.readouterr() == ("", "")


def test_awkward_names_import_without_a_warning(tmp_path, recwarn):
    model = parse("(float[n] x) => (float[n] y) { y = Relu(x) }")
    model.graph.input[0].name = model.graph.node[0].input[0] = "0.in:put"
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n/0"
    onnx.save(model, tmp_path / "m.onnx")
    module = import_model(open_model(tmp_path / "m.onnx", {"0.in:put": (3,)}))
    assert (operators(module), len(recwarn)) == (["nn.relu"], 0)


def test_the_operator_table_follows_tvm():
    converted = set(onnx_frontend._get_convert_map())
    accepted = support.OPERATORS | support.MICROSOFT_OPERATORS
    assert accepted <= converted | CONVERTERS.keys() and CONVERTERS.keys() - accepted == {
        "FlexAttention"
    }
    families = ("Sequence", "Optional", "uantize", "Integer")
    left_out = {op for op in converted - accepted if not any(part in op for part in families)}
    assert left_out == {"AllClassNMS", "Compress", "NonMaxSuppression", "NonZero", "Unique"}
