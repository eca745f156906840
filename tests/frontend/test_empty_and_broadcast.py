"""Ranges whose tensors may be empty, and sizes that may be 1 in a broadcast."""

import ctypes
import itertools

import numpy as np
import pytest

import crosstune
from benchmarks.outputs import first_mismatch
from crosstune.check import reference
from crosstune.frontend.importer import import_network, within_its_limits
from crosstune.frontend.source import open_model
from crosstune.runtime import formulas
from tests.ranged_models import built, saved

WEIGHTS = {"filters": (3, 4, 3), "dense": (4, 5), "gain": (4,), "five": (5, 4)}
RANGES = {"b": range(3), "n": range(12), "z": range(4), "m": range(1, 7), "k": range(1, 7)}
RANGES |= {"few": range(1, 4), "many": range(2, 40)}
TURNED = "t = Transpose<perm=[0,2,1]>(x)"
EMPTY = {
    "sum": ("b,4,n", "y = ReduceSum(x, twos)"),
    "mean": ("b,4,n", "y = ReduceMean(x, twos)"),
    "maximum": ("b,4,n", "y = ReduceMax(x, twos)"),
    "all extents 0": ("n", "y = ReduceSum(x)"),
    "product over nothing": ("b,4,n", f"{TURNED}  y = MatMul(x, t)"),
    "dense": ("b,4,n", f"{TURNED}  l = LayerNormalization(t, gain)  y = MatMul(l, dense)"),
    "attention": ("b,4,n", f"{TURNED}  s = MatMul(t, x)  p = Softmax(s)  y = MatMul(p, t)"),
    "only padding": ("b,4,n", "y = Conv<pads=[2,2]>(x, filters)"),
    "history": ("1,4,n;1,4,m", "c = Concat<axis=2>(x, u)  y = Conv<pads=[2,0]>(c, filters)"),
    "split": ("n,5", "a, b, c = Split<num_outputs=3>(x)  y = Concat<axis=0>(c, a, b)"),
    "flip": ("b,4,n", "e = Neg(end)  y = Slice(x, rest, e, twos, rest)"),
    "top k": ("b,4,m", "y, at = TopK<axis=1>(x, twos)"),
}
BROADCAST = {
    "either": ("m,4;k,4", "y = Mul(x, u)"),
    "unlike ranges": ("few,4;many,4", "y = Mul(x, u)"),
    "last axis": ("4,m;k", "y = Sub(x, u)"),
    "three": ("m,4;k,4;few,1", "a = Add(x, u)  c = Mul(a, v)  y = Sub(c, x)"),
    "batch of a product": ("m,3,4;k,4,2", "y = MatMul(x, u)"),
    "expand": ("m,4;k,4", "s = Shape(u)  e = Expand(x, s)  y = Concat<axis=1>(e, u)"),
    "only one": ("m,4;k,4", "a = Add(x, u)  s = Shape(x)  y = Reshape(a, s)"),
    "neither": ("m,4;k,4", "a = Add(x, u)  y = Concat<axis=1>(a, x, u)"),
    "a constant": ("m,4", "y = Mul(x, five)"),
    "mask": (
        "m,4,6;k,1,6",
        f"{TURNED}  s = MatMul(t, x)  a = Add(s, u)  p = Softmax(a)  y = MatMul(p, t)",
    ),
}


def opened(inputs, body, folder):
    """It also returns each input's axes."""
    dims = {name: text.split(",") for name, text in zip("xuv", inputs.split(";"), strict=False)}
    declared = ", ".join(f"float[{','.join(axes)}] {name}" for name, axes in dims.items())
    weights = {name: x for name, x in WEIGHTS.items() if name in body}
    path = saved(f"({declared}) => (y) {{ {body} }}", weights, folder / "m.onnx", opset=19)
    shapes = {name: [RANGES.get(x) or int(x) for x in axes] for name, axes in dims.items()}
    return within_its_limits(open_model(path, shapes, ranged=True)), dims


def feeds(dims):
    """One at each size of the ranges as they were given."""
    rng = np.random.default_rng(0)
    names = [name for name in RANGES if any(name in axes for axes in dims.values())]
    for values in itertools.product(*map(RANGES.get, names)):
        sizes = dict(zip(names, values, strict=True))
        shapes = {name: [int(sizes.get(x, x)) for x in axes] for name, axes in dims.items()}
        yield {name: rng.standard_normal(shape, "f") for name, shape in shapes.items()}


@pytest.mark.parametrize("name", EMPTY | BROADCAST)
def test_it_takes_every_size_that_onnxruntime_takes(name, tmp_path):
    source, dims = opened(*(EMPTY | BROADCAST)[name], tmp_path)
    model, theirs = built(source, tmp_path), reference.open_session(source.path, 1, False)
    compared = 0
    for feed in feeds(dims):
        shapes = [x.shape for x in feed.values()]
        try:
            expected = theirs(feed)
        except Exception:
            if name in BROADCAST:
                with pytest.raises(crosstune.UsageError, match=r"have to be equal|the model takes"):
                    model.run(None, feed)
            continue
        assert first_mismatch(["y"], model.run(None, feed), expected) is None, shapes
        compared += 1
    assert compared > 1


@pytest.mark.parametrize("case", [EMPTY["attention"], BROADCAST["mask"]])
def test_attention_is_still_one_kernel(case, tmp_path):
    network = import_network(opened(*case, tmp_path)[0])
    assert "attention" in {kernel.op for kernel in network.kernels}


def test_a_size_that_is_left_out_follows_the_one_that_it_meets(tmp_path):
    manifest = built(opened(*BROADCAST["unlike ranges"], tmp_path)[0], tmp_path).executor.stored
    assert formulas.shapes_for(manifest, {"u": [3, 4]}) == [[3, 4], [3, 4]]
    assert formulas.shapes_for(manifest, {"u": [30, 4]}) == [[1, 4], [30, 4]]


def test_the_typical_sizes_leave_no_part_of_a_split_empty(tmp_path):
    path = opened(*EMPTY["split"], tmp_path)[0].path
    source = within_its_limits(open_model(path, {"x": (range(1, 17), 5)}, ranged=True))
    assert source.inputs[0].shape == (5, 5)


def test_in_c_only_an_empty_tensor_may_be_null(tmp_path):
    engine = built(opened("n", "y = ReduceSum(x)", tmp_path)[0], tmp_path).executor.engine
    y, message = np.ones(1, "f"), ctypes.c_char_p()

    def status(extent):
        tensors = (ctypes.c_void_p * 1)(None), (ctypes.c_void_p * 1)(y.ctypes.data)
        arguments = (ctypes.c_int64 * 1)(extent), *tensors, ctypes.byref(message)
        return engine.c.model_run_shaped(engine.handle, *arguments)

    assert status(0) == 0 and y[0] == 0
    assert status(3) != 0 and message.value == b"a tensor is NULL"
