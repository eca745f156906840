"""Small quantised files in each form, as ONNX Runtime's own tools write them."""

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

from tests.compiling import parse

CONVNET = """(float[1,3,14,18] x) => (float[1,10] y) {
    a = Conv<pads=[1,1,1,1]>(x, stem, bias)  b = Relu(a)
    c = MaxPool<kernel_shape=[2,2], strides=[2,2]>(b)
    d = Conv(c, wide)  r = Relu(d)  e = Conv<group=20, pads=[1,1,1,1]>(r, own)  f = Conv(e, back)
    g = Add(f, c)  s = Sigmoid(g)  m = Mul(g, s)  h = Conv<pads=[1,1,1,1]>(m, last)
    j = Concat<axis=1>(h, g)  k = AveragePool<kernel_shape=[2,2]>(j)
    n = Conv<group=2, strides=[2,2]>(k, grouped)  o = GlobalAveragePool(n)  p = Flatten(o)
    y = Gemm<transB=1>(p, head) }"""
CONV_WEIGHTS = {"stem": (7, 3, 3, 3), "bias": (7,), "wide": (20, 7, 1, 1), "own": (20, 1, 3, 3)}
CONV_WEIGHTS |= {"back": (7, 20, 1, 1), "last": (5, 7, 3, 3), "grouped": (18, 6, 2, 2)}
CONV_WEIGHTS |= {"head": (10, 18)}
ENCODER = """(int64[2,11] ids) => (float[2,11,18] y) {
    x = Gather(table, ids)  q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
    t = Transpose<perm=[0,2,1]>(k)  s = MatMul(q, t)  p = Softmax(s)  o = MatMul(p, v)
    r = MatMul(o, wo)  b = Add(r, bias)  a = Add(b, x)  n = LayerNormalization(a, gain)
    y = MatMul(n, out) }"""
ENCODER_WEIGHTS = dict.fromkeys(("wq", "wk", "wv", "wo", "out"), (18, 18))
ENCODER_WEIGHTS |= {"table": (300, 18), "bias": (18,), "gain": (18,)}
# It takes pixels of 0 to 255, and has a residual block, an inverted one and a strided shortcut.
BOTTLENECK = """(float[batch,3,18,22] x) => (float[batch,12,h,w] y) {
    unit = Div(x, brightest)  a = Conv<pads=[1,1,1,1]>(unit, stem)  b = Relu(a)
    c = Conv(b, narrow)  d = Relu(c)  e = Conv<pads=[1,1,1,1]>(d, middle)  f = Relu(e)
    g = Conv(f, back)  h = Add(g, b)  i = Relu(h)
    j = Conv(i, wide)  k = Relu(j)  l = Conv<group=40, pads=[1,1,1,1]>(k, own)
    m = Conv(l, project)  n = Add(m, i)  y = Conv<strides=[2,2]>(n, last) }"""
BOTTLENECK_WEIGHTS = {"stem": (20, 3, 3, 3), "narrow": (8, 20, 1, 1), "middle": (8, 8, 3, 3)}
BOTTLENECK_WEIGHTS |= {"back": (20, 8, 1, 1), "wide": (40, 20, 1, 1), "own": (40, 1, 3, 3)}
BOTTLENECK_WEIGHTS |= {"project": (20, 40, 1, 1), "last": (12, 20, 1, 1)}
BOTTLENECK_WEIGHTS |= {"brightest": np.float32(255)}
BOTTLENECK_SHAPES = {"x": (range(1, 5), 3, 18, 22)}
MODELS = {"convnet": (CONVNET, CONV_WEIGHTS), "encoder": (ENCODER, ENCODER_WEIGHTS)}
MODELS["bottleneck"] = BOTTLENECK, BOTTLENECK_WEIGHTS
TYPES = {"u": QuantType.QUInt8, "s": QuantType.QInt8}


def float_model(name):
    return parse(MODELS[name][0], **MODELS[name][1])


def feeds(name, count=8):
    rng = np.random.default_rng(5)
    if name == "encoder":
        return [{"ids": rng.integers(0, 300, (2, 11))} for _ in range(count)]
    return [{"x": rng.standard_normal((1, 3, 14, 18), np.float32)} for _ in range(count)]


def quantized(folder, name, form, types, per_channel, reduce_range=False):
    """`types` has a letter for the activations and one for the weights."""
    source, path, remaining = folder / "float.onnx", folder / "int8.onnx", iter(feeds(name))
    onnx.save(float_model(name), source)
    options = {"per_channel": per_channel, "weight_type": TYPES[types[1]]}
    options["reduce_range"] = reduce_range
    if form == "dynamic":
        quantization.quantize_dynamic(source, path, **options)
        return onnx.load(path)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(remaining, None)

    options |= {"quant_format": QuantFormat[form], "activation_type": TYPES[types[0]]}
    quantization.quantize_static(source, path, Reader(), **options)
    return onnx.load(path)
