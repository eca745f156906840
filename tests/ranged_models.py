"""Small models with dimensions that vary, in the forms that exporters write."""

import numpy as np
import onnx
from onnxruntime import quantization

import crosstune
from crosstune.compiler.assemble import Variant, write_artifact
from crosstune.compiler.objects import CpuCompiler
from crosstune.frontend.importer import import_network, within_its_limits
from crosstune.frontend.source import open_model
from crosstune.measure.host import host_device
from crosstune.space.dispatch import programs_of
from crosstune.tuning.drafts import _first_choice
from tests.compiling import parse

INTEGERS = {"zero": 0, "one": 1, "two": 2, "last": -1, "zeros": [0], "ones": [1], "twos": [2]}
INTEGERS |= {"threes": [3], "rest": [-1], "end": [2**62], "heads": [3, 10], "middle": [1, 2]}
ENCODER = """(int64[batch,length] ids, int64[batch,length] mask)
    => (float[batch,length,30] y, float[batch,30] pooled, float[batch,30] final) {
    shape = Shape(ids)  n = Gather(shape, one)  places = Range(zero, n, one)
    words = Gather(table, ids)  where = Gather(positions, places)  x = Add(words, where)
    split = Concat<axis=0>(shape, heads)  joined = Concat<axis=0>(shape, rest)
    q0 = MatMul(x, wq)  q1 = Reshape(q0, split)  q = Transpose<perm=[0,2,1,3]>(q1)
    k0 = MatMul(x, wk)  k1 = Reshape(k0, split)  k = Transpose<perm=[0,2,3,1]>(k1)
    v0 = MatMul(x, wv)  v1 = Reshape(v0, split)  v = Transpose<perm=[0,2,1,3]>(v1)
    m0 = Cast<to=1>(mask)  m1 = Unsqueeze(m0, middle)  s0 = MatMul(q, k)  s1 = Add(s0, m1)
    p = Softmax(s1)  o0 = MatMul(p, v)  o1 = Transpose<perm=[0,2,1,3]>(o0)  o = Reshape(o1, joined)
    r = MatMul(o, wo)  a = Add(r, x)  y = LayerNormalization(a, gain)
    pooled = ReduceMean<axes=[1], keepdims=0>(y)  final = Gather<axis=1>(y, last) }"""
ENCODER_WEIGHTS = dict.fromkeys(("wq", "wk", "wv", "wo"), (30, 30))
ENCODER_WEIGHTS |= {"table": (50, 30), "positions": (70, 30), "gain": (30,)}
CONVNET = """(float[batch,3,height,width] x) => (float[batch,10] y, float[batch,18,h,w] map) {
    a = Conv<pads=[1,1,1,1], strides=[2,2]>(x, stem)  b = Relu(a)
    c = Conv<pads=[1,1,1,1]>(b, plain)  d = Conv(c, wide)  r = Relu(d)
    e = Conv<group=20, pads=[1,1,1,1]>(r, own)  f = Conv(e, back)  g = Add(f, c)
    h = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(g)
    i = Conv<group=12, auto_pad="SAME_UPPER", strides=[2,2]>(h, five)
    map = Conv<group=2, dilations=[2,1], pads=[2,0,0,1]>(i, grouped)
    o = GlobalAveragePool(map)  p = Flatten(o)  y = Gemm<transB=1>(p, head) }"""
CONV_WEIGHTS = {"stem": (9, 3, 3, 3), "plain": (12, 9, 3, 3), "wide": (20, 12, 1, 1)}
CONV_WEIGHTS |= {"own": (20, 1, 3, 3), "back": (12, 20, 1, 1), "five": (12, 1, 5, 5)}
CONV_WEIGHTS |= {"grouped": (18, 6, 2, 2), "head": (10, 18)}
UNET = """(float[1,8,height,width] x) => (float[1,8,height,width] y) {
    a = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)
    b = AveragePool<kernel_shape=[2,2], strides=[2,2]>(a)
    c = ConvTranspose<strides=[2,2]>(b, up)  d = Concat<axis=1>(a, c)
    e = Conv<pads=[1,1,1,1]>(d, mix)  f = Resize<mode="linear">(e, , twice)
    g = Resize(e, , twice)  h = Add(f, g)  i = InstanceNormalization(h, gain, gain)
    y = Add(i, x) }"""
UNET_WEIGHTS = {"up": (8, 8, 2, 2), "mix": (8, 16, 3, 3), "gain": (8,)}
UNET_WEIGHTS |= {"twice": np.float32([1, 1, 2, 2])}
SIGNAL = """(float[1,2,samples] x) => (float[1,frames,frames] y, float[1,2,samples] z) {
    a = Conv<strides=[3]>(x, frames)  b = Transpose<perm=[0,2,1]>(a)  s = MatMul(b, a)
    t = Trilu<upper=0>(s)  p = Softmax<axis=1>(t)  u = MatMul(p, s)  y = Softmax(u)
    m = ReduceMean<axes=[2]>(x)  c = Sub(x, m)  v = Mul(c, c)  w = ReduceMean<axes=[2]>(v)
    r = Sqrt(w)  z = Div(c, r) }"""
VOCODER = """(float[batch,6,frames] x) => (float[batch,4,samples] y, int64[batch,4,2] at) {
    a = Conv<pads=[3,3]>(x, first)  b = LeakyRelu(a)
    c = Conv<pads=[3,3], dilations=[3]>(b, apart)  d = Add(a, c)
    y = ConvTranspose<strides=[4], pads=[2,2]>(d, up)  best, at = TopK(y, twos) }"""
VOCODER_WEIGHTS = {"first": (20, 6, 7), "apart": (20, 20, 3), "up": (20, 4, 8)}
# Few rows of a deep product at one end of its range, and many keys at the other.
LONG = """(float[2,tokens,128] x) => (float[2,tokens,20] y) {
    q = MatMul(x, wq)  k0 = MatMul(x, wk)  k = Transpose<perm=[0,2,1]>(k0)  v = MatMul(x, wv)
    s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, v) }"""
LONG_WEIGHTS = {"wq": np.full((128, 6), 0.02, "f"), "wk": (128, 6), "wv": (128, 20)}
MODELS = {
    "long": (LONG, LONG_WEIGHTS, {"x": (2, range(1, 400), 128)}),
    "vocoder": (VOCODER, VOCODER_WEIGHTS, {"x": (range(1, 4), 6, range(1, 60))}),
    "encoder": (ENCODER, ENCODER_WEIGHTS, {"ids": (range(1, 5), range(1, 71))}),
    "convnet": (CONVNET, CONV_WEIGHTS, {"x": (range(1, 3), 3, range(1, 40), range(1, 70))}),
    "unet": (UNET, UNET_WEIGHTS, {"x": (1, 8, range(4, 30), range(4, 50))}),
    "signal": (SIGNAL, {"frames": (7, 2, 5)}, {"x": (1, 2, range(5, 200))}),
}


def saved(text, weights, path, opset=17):
    used = {name: np.array(x) for name, x in INTEGERS.items() if name in text}
    onnx.save(parse(text, opset, **used, **weights), path)
    return path


def model_file(name, folder):
    """A name may start with "int8", for the model as ONNX Runtime quantises it."""
    text, weights, shapes = MODELS[name.split()[-1]]
    path = saved(text, weights, folder / f"{name}.onnx")
    if name == "int8 encoder":
        quantization.quantize_dynamic(path, path, per_channel=True)
    elif name == "int8 convnet":
        feeds = iter([{"x": np.random.default_rng(0).standard_normal((2, 3, 30, 30), "f")}])

        class Reader(quantization.CalibrationDataReader):
            def get_next(self):
                return next(feeds, None)

        quantization.quantize_static(path, path, Reader(), per_channel=True)
    return path, shapes


def built(source, folder):
    """With each kernel's first choice, and no check."""
    device = host_device(None, 2)
    network = import_network(source, device)
    winners = {k: _first_choice(k, device, source.ranges.typical) for k in network.kernels}
    objects = [CpuCompiler(device).build(k, x) for k, y in winners.items() for x in programs_of(y)]
    with (folder / "m.ct").open("wb") as file:
        write_artifact(file, [Variant(source, network, {})], device, winners, objects)
    return crosstune.load(folder / "m.ct")


def opened(name, folder):
    return within_its_limits(open_model(*model_file(name, folder), ranged=True))
