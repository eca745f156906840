import numpy as np
import onnx
import pytest
from onnx import helper

from crosstune.errors import ModelError
from crosstune.frontend import limits
from crosstune.frontend.importer import import_graph
from crosstune.frontend.source import open_model
from tests.compiling import Built
from tests.frontend.models import parse, write


def with_functions(depth, calls):
    """Each function calls the next that many times, and the last one negates."""
    model = parse("(float[3] x) => (float[3] y) { y = own.f0(x) }")
    model.opset_import.append(helper.make_opsetid("own", 1))
    for level in range(depth):
        op, domain = (f"f{level + 1}", "own") if level + 1 < depth else ("Neg", "")
        nodes = [
            helper.make_node(op, [f"v{n}"], [f"v{n + 1}"], domain=domain) for n in range(calls)
        ]
        sides = ["v0"], [f"v{calls}"]
        model.functions.append(
            helper.make_function("own", f"f{level}", *sides, nodes, model.opset_import)
        )
    return model


def test_a_models_own_functions_are_compiled(tmp_path):
    built = Built(with_functions(3, 3), tmp_path)
    assert (built.model.run(None, built.inputs)[0] == -built.inputs["x"]).all()


@pytest.mark.parametrize(
    ("depth", "calls", "message"),
    [(40, 2, "1,099,511,627,776 nodes, and the limit is 100,000"), (2000, 1, "more than 64 deep")],
)
def test_functions_are_counted_before_they_are_inlined(depth, calls, message, tmp_path):
    onnx.save(with_functions(depth, calls), tmp_path / "m.onnx")
    with pytest.raises(ModelError, match=message):
        open_model(tmp_path / "m.onnx")


def test_a_function_that_calls_itself_is_refused(tmp_path):
    model = with_functions(2, 1)
    model.functions[0].node[0].op_type = "f0"
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(ModelError, match="deep"):
        open_model(tmp_path / "m.onnx")


def test_too_many_nodes_are_refused(tmp_path):
    model = parse("(float[3] x) => (float[3] y) { y = Neg(x) }")
    model.graph.node.extend([model.graph.node[0]] * limits.MOST_NODES)
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(ModelError, match="100,001 nodes"):
        open_model(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("shape", "node", "message"),
    [
        ("65536,65536", "Neg(x)", "x is too large.*4,294,967,296 elements"),
        (",".join("1" * 17), "Neg(x)", "17 axes"),
        ("1", "Expand(x, huge)", "Expand.*elements"),
        ("1,1", "Tile(x, huge)", "Tile.*elements"),
        ("1", "ConstantOfShape(huge)", "ConstantOfShape.*elements"),
        ("1", "Range(one, far, one)", "Range.*elements"),
        ("1,1", "Resize(x, , , huge)", "Resize.*elements"),
        ("90000,1,1", "RNN<hidden_size=1>(x, w, w)", "RNN.*nodes"),
    ],
)
def test_what_is_too_large_is_refused_before_it_is_made(shape, node, message, tmp_path):
    weights = {"huge": np.array([1 << 20] * 2), "one": np.array(1), "far": np.array(1 << 40)}
    graph = f"(float[{shape}] x) => (float[?] y) {{ y = {node} }}"
    with pytest.raises(ModelError, match=message):
        import_graph(open_model(write(tmp_path, graph, weights | {"w": np.ones((1, 1, 1), "f")})))
