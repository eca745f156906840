"""ONNX Runtime's products of bytes, on an emulated CPU whose own instruction for them saturates."""

import json
import os
import platform
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnx.parser
import pytest

from crosstune.frontend.exact_sums import keep_sums_exact
from tests.needs import require

HEADER = '<ir_version: 9, opset_import: ["": 17, "com.microsoft": 1]> g '
WEIGHTS = np.full((40, 16), 127, np.int8)
CONSTANTS = {"w": WEIGHTS, "filters": WEIGHTS.reshape(16, 40, 1, 1), "ones": np.ones(16, "f")}
CONSTANTS |= {"one": np.float32(1), "step": np.float32(20_000), "u0": np.uint8(0), "s0": np.int8(0)}
CONSTANTS |= {"s7": np.int8(7), "floats": WEIGHTS.astype("f")}
INPUTS = (
    "(uint8[3,40] u, int8[3,40] s, float[3,40] f, uint8[1,40,2,2] image, int8[40,16] fed, bool c)"
)
SUM, STEPS = 40 * 255 * 127, 65
SIGNED = "z = QLinearMatMul(s, one, s0, w, one, s0, step, s0)"
INPUT = "a = DequantizeLinear(u, one, u0)"
CASES = {  # The nodes that give y, and what each of its elements is.
    "y = MatMulInteger(u, w)": SUM,
    "y = MatMulInteger(u, w, u0, s0)  z = MatMulInteger(u, w, u0, s7)": SUM,
    "y = MatMulInteger(u, fed)": SUM,
    "y = MatMulInteger(u, fed, u0, s7)": 40 * 255 * 120,
    "y = MatMulInteger(s, fed)": 40 * 127 * 127,
    "y = QLinearMatMul(u, one, u0, fed, one, s0, step, u0)": STEPS,
    "y = com.microsoft.DynamicQuantizeMatMul(f, fed, ones)": SUM,
    "y = com.microsoft.MatMulIntegerToFloat(u, fed, one, one)": SUM,
    "y = com.microsoft.QGemm(u, one, u0, fed, one, s0)": SUM,
    f"y = MatMulInteger(u, w)  {SIGNED}": SUM,
    f"y = QLinearConv(image, one, u0, filters, one, s0, step, u0)  {SIGNED}": STEPS,
    f"{INPUT}  b = DequantizeLinear(w, one, s0)  y = MatMul(a, b)  {SIGNED}": SUM,
    f"{INPUT}  b = DequantizeLinear(fed, one, s0)  y = MatMul(a, b)": SUM,
    f"{INPUT}  b = DequantizeLinear(fed, ones)  y = MatMul(a, b)": SUM,
    f"{INPUT}  b = DequantizeLinear(w, one)  y = MatMul(a, b)": SUM,
    f"{INPUT}  b = DequantizeLinear(w, one, s0)  y = MatMul(a, b)  z = MatMul(f, b)": SUM,
    f"""{INPUT}  b = DequantizeLinear(w, one, s0)  y = MatMul(a, b)
        other = DequantizeLinear(u, step, u0)  z = MatMul(other, b)""": SUM,
    f"""{INPUT}  b = DequantizeLinear(w, one, s0)  y = MatMul(a, b)
        other = DequantizeLinear(u, step, u0)  t = Transpose(b)
        z = Gemm<transB = 1>(other, t)""": SUM,
    f"""{INPUT}  b = DequantizeLinear(w, one, s0)  t = Transpose(b)  back = Transpose(t)
        y = MatMul(a, back)""": SUM,
    f"""{INPUT}  q = QuantizeLinear(floats, one, s0)  b = DequantizeLinear(q, one, s0)
        y = MatMul(a, b)""": SUM,
    """y = If(c) <then_branch = t () => (int32[3,16] p) { p = MatMulInteger(u, w) },
        else_branch = e () => (int32[3,16] q) { q = MatMulInteger(s, w) }>""": SUM,
    """y = If(c) <then_branch = t () => (int32[3,16] p) { p = MatMulInteger(u, w) },
        else_branch = e () => (int32[3,16] q) { q = MatMulInteger(u, w, u0, s7) }>""": SUM,
}
UNPREPARED = {  # As earlier releases may have stored them.
    f"{INPUT}  b = DequantizeLinear(w, one, s0)  y = MatMul(a, b)  {SIGNED}": SUM,
    f"{INPUT}  b = DequantizeLinear(w, one, s0)  y = MatMul(a, b)  z = MatMul(f, b)": SUM,
    "y = MatMulInteger(u, w)  z = MatMulInteger(u, w, u0, s7)": "refused",
}
SCRIPT = """
import json, sys, numpy as np
from crosstune.runtime.exact_session import ArtifactError, cpu, exact_session, onnxruntime
cpu._flags = set  # The emulator shows the host's.
def options():
    made = onnxruntime.SessionOptions()
    made.intra_op_num_threads, made.log_severity_level = 1, 4
    return made
def values(session):
    return np.unique(session.run(["y"], dict(np.load("feed.npz")))[0]).tolist()
def exact_values(path):
    try:
        return values(exact_session(path, options))
    except ArtifactError:
        return ["refused"]
plain = onnxruntime.InferenceSession(sys.argv[1], options())
print(json.dumps([values(plain), *map(exact_values, sys.argv[1:])]))
"""


@pytest.mark.parametrize("cases", [CASES, UNPREPARED], ids=["prepared", "unprepared"])
def test_no_sum_saturates_in_any_kind_of_product(cases, tmp_path):
    require(platform.machine() == "x86_64" and shutil.which("qemu-x86_64"), "qemu on x86-64")
    full = np.full((3, 40), 255, np.uint8)
    feed = {"u": full, "s": (full // 2).astype(np.int8), "f": full.astype("f"), "fed": WEIGHTS}
    np.savez(tmp_path / "feed.npz", **feed, image=np.full((1, 40, 2, 2), 255, np.uint8), c=True)
    paths = [tmp_path / f"{number}.onnx" for number in range(len(cases))]
    for path, nodes in zip(paths, cases, strict=True):
        model = onnx.parser.parse_model(f"{HEADER}{INPUTS} => () {{ {nodes} }}")
        graph = model.graph
        graph.output.extend(onnx.ValueInfoProto(name=x) for x in "yz" if f"{x} = " in nodes)
        graph.initializer.extend(
            onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in CONSTANTS.items()
        )
        if cases is CASES:
            keep_sums_exact(model)
        onnx.save(model, path)
    command = ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-W", "error", "-c", SCRIPT]
    env = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run([*command, *paths], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    saturated, *found = json.loads(done.stdout)
    assert saturated != [SUM]
    assert dict(zip(cases, found, strict=True)) == {nodes: [x] for nodes, x in cases.items()}
