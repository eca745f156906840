"""Reading a file's graph without its weights."""

import onnx

from crosstune.frontend.skeleton import read_skeleton
from tests.compiling import parse


def test_a_domain_that_the_file_leaves_out_is_declared(tmp_path):
    text = "(float[3] x) => (float[3] y) { a = com.microsoft.Gelu(x)  y = ai.onnx.ml.Binarizer(a) }"
    onnx.save(parse(text), tmp_path / "m.onnx")
    model = onnx.shape_inference.infer_shapes(read_skeleton(tmp_path / "m.onnx", "m"))
    assert {x.domain for x in model.opset_import} == {"", "com.microsoft", "ai.onnx.ml"}
