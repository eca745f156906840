import os

import numpy as np
import onnx
import pytest

from crosstune.frontend import graph_cache
from crosstune.frontend.conversion import Conversion
from crosstune.frontend.importer import import_graph, tensor_sizes
from crosstune.frontend.source import open_model
from tests.compiling import parse

pytestmark = pytest.mark.usefixtures("empty_cache")
TEXT = """(float[N,64] x) => (float[N,256] y, float[M,64] z) {
    a = Gemm<transB=1>(x, w, b)
    q = QuantizeLinear(a, scale)
    d = DequantizeLinear(q, scale)
    twice = Add(shift, shift)
    y = Add(d, twice)
    z = Slice(x, one, far)
}"""
WEIGHTS = {"w": (256, 64), "b": (256,), "shift": (2, 1, 256), "scale": np.float32(0.1)}


@pytest.fixture
def path(tmp_path):
    model = parse(TEXT, **WEIGHTS, one=np.array([1]), far=np.array([1 << 40]))
    onnx.save(model, tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def opened(path, rows=3):
    return open_model(path, {"x": (rows, 64)}, ranged=True)


def described(graph):
    def shown(x):
        return (x.dtype, x.shape, x.strides, x.tobytes()) if isinstance(x, np.ndarray) else repr(x)

    nodes = [
        (x.op, x.shape, x.dtype, [graph.position[arg] for arg in x.args], [*x.attrs])
        for x in graph.nodes
    ]
    attrs = [shown(x) for node in graph.nodes for x in node.attrs.values()]
    ends = [graph.position[x] for x in (*graph.outputs, *graph.probes.values())]
    return nodes, attrs, ends, list(graph.probes)


@pytest.mark.parametrize("rows", [3, range(2, 9)], ids=str)
def test_a_second_import_converts_nothing_and_gives_the_same(rows, path, empty_cache, monkeypatch):
    source = opened(path, rows)
    first, sizes = import_graph(source), tensor_sizes(source)
    monkeypatch.delattr(Conversion, "add")
    assert described(import_graph(source)) == described(first) and first.probes
    assert tensor_sizes(source) == sizes
    assert sum(entry.stat().st_size for entry in empty_cache.iterdir()) < 256 * 64 * 4 / 4


def test_an_operator_that_tvm_defines_is_cached_too(tmp_path, monkeypatch):
    text = "(int32[2,3] a, int32[3,4] b) => (int32[2,4] y) { y = MatMul(a, b) }"
    onnx.save(parse(text), tmp_path / "m.onnx")
    first = import_graph(source := open_model(tmp_path / "m.onnx"))
    monkeypatch.delattr(Conversion, "add")
    assert described(import_graph(source)) == described(first)
    assert "generic" in {node.op for node in first.nodes}


def test_other_shapes_are_converted_anew(path):
    for rows in (3, 4):
        assert import_graph(opened(path, rows)).outputs[1].shape == (rows - 1, 64)


@pytest.mark.parametrize("settled_s", [-1, 1e9])
def test_weights_that_keep_their_files_size_and_time_are_read_anew(settled_s, path, monkeypatch):
    def folded():
        constants = (x for x in import_graph(opened(path)).nodes if x.op == "const")
        return next(x.attrs["value"] for x in constants if x.size == 512)

    monkeypatch.setattr(graph_cache, "_SETTLED_S", settled_s)
    status, before = path.stat(), folded()
    while path.stat().st_ctime_ns == status.st_ctime_ns:
        path.write_bytes(path.read_bytes().replace((before / 2).tobytes(), before.tobytes()))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert np.array_equal(folded(), 2 * before)
