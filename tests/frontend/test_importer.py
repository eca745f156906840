import subprocess
import sys

import numpy as np
import onnx
import pytest

from crosstune.errors import ModelError
from crosstune.frontend.importer import import_graph
from crosstune.frontend.source import open_model
from tests.compiling import Built
from tests.frontend.models import parse, write

BOUNDS = {"low": np.array(-0.5, np.float32), "high": np.array(1, np.float32)}
TABLE = {"table": np.arange(15, dtype=np.float32).reshape(5, 3)}


def operators(source):
    return [node.op for node in import_graph(source).nodes if node.args]


def matching(model, folder, inputs=None):
    """The model's source, once its outputs are seen to match ONNX Runtime's."""
    built = Built(model, folder)
    assert built.mismatch(inputs) is None
    return built.source


def test_ordinary_networks_are_imported_without_tvm():
    script = """
import sys
from crosstune.frontend.importer import import_network
from crosstune.frontend.source import open_model
for name in ("mobilenetv2", "bert-tiny"):
    assert import_network(open_model(f"zoo:{name}")).calls
sys.exit("tvm" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_shape_arithmetic_leaves_no_operator(tmp_path):
    graph = """(float[2, 5, 6] x) => (float[?, ?, ?] y) {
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
    assert operators(matching(parse(graph), tmp_path)) == ["reshape"]


def test_external_weights_and_several_outputs_keep_their_values_and_order(tmp_path):
    graph = """(float[2, 32] b, float[2, 32] a, float[1] unused) => (float[2, 32] z,
        float[2, 32] y, int64[2] shape) { y = MatMul(a, w)  z = Sub(y, b)  shape = Shape(a) }"""
    model = parse(graph, {"w": np.random.default_rng(0).standard_normal((32, 32), np.float32)})
    onnx.external_data_helper.convert_model_to_external_data(model)
    assert [spec.name for spec in matching(model, tmp_path).inputs] == ["b", "a", "unused"]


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
    source = matching(parse(graph, BOUNDS | {"three": np.array(3)}, opset), tmp_path)
    assert set(operators(source)) <= {"maximum", "minimum"}


def test_gather_is_one_operator_that_takes_negative_indices(tmp_path):
    model = parse("(int64[4] ids) => (float[4, 3] y) { y = Gather(table, ids) }", TABLE)
    source = matching(model, tmp_path, {"ids": np.array([-5, -1, 0, 4])})
    assert operators(source) == ["gather", "reshape"]


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ("MatMul(x, table)", "the shapes [2, 4] and [5, 3] cannot be multiplied"),
        ("Add(x, table)", "the shapes [2, 4] and [5, 3] do not broadcast"),
        ("Add(x, four)", "it mixes float32 with int64"),
        ("Gather(x, four)", "it indexes past the end of an axis of 2"),
        ("Reshape(x, four)", "a tensor of shape [2, 4] cannot become [4]"),
        ("Transpose<perm=[0, 0]>(x)", "[0, 0] is no order of 2 axes"),
        ("Concat<axis=0>(x, table)", "its parts differ in more than axis 0"),
        ("Softmax<axis=2>(x)", "it names axis 2 of a tensor that has 2"),
        (
            "Conv(x, table)",
            "filters of shape [5, 3] in 1 groups do not fit an input of shape [2, 4]",
        ),
        ("MaxPool<kernel_shape=[2]>(x)", "its window has 1 axes, and its input 0"),
        ("Cast<to=11>(x)", "it computes in float64"),
        ("MaxPool(x)", "its inputs or its attributes are not valid for this operator"),
        ("Einsum(x)", "its inputs or its attributes are not valid for this operator"),
    ],
)
def test_a_refusal_is_our_own_sentence_and_names_its_node(tmp_path, capfd, node, cause):
    graph = f"(float[2, 4] x) => (float[?] y) {{ [head] y = {node} }}"
    source = open_model(write(tmp_path, graph, TABLE | {"four": np.array([4])}))
    with pytest.raises(ModelError) as refusal:
        import_graph(source)
    operator = onnx.load(source.path).graph.node[0].op_type
    assert f"model.onnx: node head ({operator}) cannot be imported: {cause}. " in str(refusal.value)
    assert capfd.readouterr() == ("", "")


def test_a_node_that_no_output_needs_is_never_converted(tmp_path):
    graph = "(float[2, 4] x) => (float[2, 4] y) { wide = Cast<to=11>(x)  y = Neg(x) }"
    assert operators(open_model(write(tmp_path, graph))) == ["negative"]


def test_awkward_names_import_without_a_warning(tmp_path, recwarn):
    model = parse("(float[n] x) => (float[n] y) { y = Relu(x) }")
    model.graph.input[0].name = model.graph.node[0].input[0] = "0.in:put"
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n/0"
    onnx.save(model, tmp_path / "m.onnx")
    source = open_model(tmp_path / "m.onnx", {"0.in:put": (3,)})
    assert (operators(source), len(recwarn)) == (["maximum"], 0)
