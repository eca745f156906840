"""Layers that run band by band give what they give whole, and do no work twice."""

import numpy as np
import pytest

from crosstune.frontend.importer import import_layered, import_network
from crosstune.graph.choices import has_bands
from crosstune.measure.host import host_device
from tests import ranged_models
from tests.compiling import Built, parse
from tests.graph.test_random_graphs import assert_right, random_model

UNET = """(float[1,8,68,12] x) => (float[1,3,68,12] y) {
    a = Conv<pads=[1,1,1,1]>(x, w)  skip = Relu(a)
    b = MaxPool<kernel_shape=[2,2], strides=[2,2]>(skip)  c = Conv<pads=[2,0,2,0]>(b, tall)
    d = Resize<mode="linear">(c, , twice)  e = ConvTranspose<strides=[2,2]>(c, up)
    f = Concat<axis=1>(skip, d, e)  g = Conv<pads=[1,1,1,1]>(f, mix)  h = Relu(g)
    y = Conv(h, last) }"""
UNET_WEIGHTS = {"w": (8, 8, 3, 3), "tall": (8, 8, 5, 1), "up": (8, 4, 2, 2), "mix": (8, 20, 3, 3)}
UNET_WEIGHTS |= {"last": (3, 8, 1, 1), "twice": np.float32([1, 1, 2, 2])}
RESIDUAL = """(float[1,8,70,6] x) => (float[1,8,35,3] y) {
    a = Conv<pads=[2,1,2,1], dilations=[2,1]>(x, w)  b = Conv<pads=[1,1,1,1]>(a, w)  c = Add(a, b)
    y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(c) }"""
INVERTED = """(float[1,8,64,6] x) => (float[1,8,64,6] y) {
    a = Conv(x, wide)  b = Relu(a)  c = Conv<group=24, pads=[1,1,1,1]>(b, own)
    y = Conv(c, back) }"""
INVERTED_WEIGHTS = {"wide": (24, 8, 1, 1), "own": (24, 1, 3, 3), "back": (8, 24, 1, 1)}
TOKENS = """(float[1,90,8] x) => (float[1,90,8] y) {
    n = LayerNormalization(x, gain)  a = MatMul(n, up)  b = Relu(a)  c = MatMul(b, down)
    y = Add(c, x) }"""
BATCH = """(float[9,8,5,5] x) => (float[9,8,3,3] y) {
    a = Conv<pads=[1,1,1,1]>(x, w)  y = Conv(a, w) }"""
MODELS = {
    "unet": (UNET, UNET_WEIGHTS),
    "residual": (RESIDUAL, {"w": (8, 8, 3, 3)}),
    "inverted": (INVERTED, INVERTED_WEIGHTS),
    "tokens": (TOKENS, {"gain": (8,), "up": (8, 32), "down": (32, 8)}),
    "batch": (BATCH, {"w": (8, 8, 3, 3)}),
}


def flops(network):
    return sum(call.kernel.flops for call in network.calls if call.kernel.op in ("conv", "matmul"))


@pytest.mark.parametrize("name", MODELS)
def test_bands_give_the_same_answer_for_the_same_arithmetic(name, tmp_path):
    built = Built(parse(MODELS[name][0], **MODELS[name][1]), tmp_path, band_bytes=1500)
    whole = import_network(built.source)
    assert built.mismatch() is None
    assert len(built.network.calls) > 3 * len(whole.calls)
    assert flops(built.network) == flops(whole)
    assert ("expand" in built.ops) == (name == "inverted")


def test_the_map_between_two_layers_never_exists_whole(tmp_path):
    text = """(float[1,400,8] x) => (float[1,400,8] y) {
        a = MatMul(x, up)  b = Relu(a)  y = MatMul(b, down) }"""
    built = Built(parse(text, up=(8, 64), down=(64, 8)), tmp_path, band_bytes=20 * 64 * 4)
    assert built.network.plan_memory()[1] == 20 * 64 * 4
    assert list(built.network.kernels.values()) == [20, 20]


@pytest.mark.parametrize("seed", range(12))
def test_a_random_graph_is_right_in_bands(seed, tmp_path):
    assert_right(Built(random_model(seed), tmp_path, seed, band_bytes=200), seed)


def test_small_maps_ranges_and_quantised_files_stay_whole(tmp_path):
    for name, band_bytes in (("unet", 1), ("int8 convnet", 1)):
        model = import_layered(ranged_models.opened(name, tmp_path), host_device())
        assert not has_bands(model, band_bytes)
    model = import_layered(Built(parse(BATCH, w=(8, 8, 3, 3)), tmp_path).source, host_device())
    assert not has_bands(model, 9 * 8 * 25 + 1) and has_bands(model, 9 * 8 * 25)
