"""The right values, where the plain way to compute them goes wrong."""

import math

import numpy as np
import pytest

import crosstune
from crosstune.check import float64
from crosstune.measure.host import host_device
from crosstune.space.candidates import Space
from tests.compiling import Built, parse

F32, INF, NAN, HUGE = np.float32, np.inf, np.nan, np.finfo(np.float32).max
TYPES = {"float32": "float"}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=[None, "cuda"], ids=["cpu", "gpu"])
def target(request):
    if request.param:
        request.getfixturevalue("emulated")
    return request.param


@pytest.fixture
def build(tmp_path):
    def build(nodes, feed, outputs="float y", opset=20, target=None, **weights):
        def declared(name, x):
            return f"{TYPES.get(x.dtype.name, x.dtype.name)}[{','.join(map(str, x.shape))}] {name}"

        inputs = ", ".join(declared(*pair) for pair in feed.items())
        model = parse(f"({inputs}) => ({outputs}) {{ {nodes} }}", opset, **weights)
        for output in model.graph.output:
            output.type.tensor_type.ClearField("shape")
        return Built(model, tmp_path, target=target)

    return build


@pytest.fixture
def run(build):
    def run(nodes, feed, *more, **options):
        return build(nodes, feed, *more, **options).model.run(None, feed)

    return run


def test_functions_keep_their_relative_accuracy_and_their_limits(build, target):
    sizes = np.concatenate([np.geomspace(1e-30, 1e30, 601), np.linspace(0, 2, 401), [89, INF]])
    x = np.concatenate([sizes, -sizes, [NAN]]).astype(F32)
    functions = {
        **{
            name: getattr(np, name.lower()) for name in ("Sin", "Cos", "Tan", "Sinh", "Cosh", "Log")
        },
        **{f"A{n}": getattr(np, f"arc{n}") for n in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
        "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
        "Softplus": lambda x: np.logaddexp(x, 0),
        "Round": np.rint,
        "ThresholdedRelu": lambda x: np.where(x > 1, x, 0),
    }
    nodes = " ".join(f"y{name} = {name}(x)" for name in functions)
    built = build(nodes, {"x": x}, ", ".join(f"float y{name}" for name in functions), target=target)
    assert set(built.ops) == {"rows"} and len(built.ops) == len(functions)
    for name, y in zip(functions, built.model.run(None, {"x": x}), strict=True):
        with np.errstate(all="ignore"):
            exact = functions[name](x.astype(float)).astype(F32)
        np.testing.assert_allclose(y, exact, rtol=3e-6, atol=3e-38, err_msg=name)


def test_sines_and_roundings_fuse_into_the_layer_before(build, rng):
    feed = {"x": rng.standard_normal((5, 24), F32)}
    nodes = "a = MatMul(x, w)  s = Sin(a)  c = Cos(s)  r = Round(c)  y = Add(r, s)"
    built = build(nodes, feed, w=(24, 20))
    assert built.ops == ["matmul"] and built.mismatch() is None


def test_bit_operations_are_one_kernel(build, rng, target):
    a, b = rng.integers(0, 2**32, (2, 37), np.uint32)
    nodes = """n = BitwiseNot(a)  x = BitwiseXor(n, b)  s = BitShift<direction="RIGHT">(x, five)
        l = BitShift<direction="LEFT">(a, five)  o = BitwiseOr(s, l)  y = BitwiseAnd(o, b)"""
    built = build(nodes, {"a": a, "b": b}, "uint32 y", target=target, five=np.uint32(5))
    assert built.ops == ["rows"]
    assert (built.model.run(None, {"a": a, "b": b})[0] == ((~a ^ b) >> 5 | a << 5) & b).all()


def test_an_absent_bound_of_clip_is_the_largest_finite_value(run):
    x = np.array([-INF, -1, 60, INF, NAN], F32)
    nodes = 'y = Clip(x, "", bound)  z = Clip(x, bound)'
    y, z = run(nodes, {"x": x}, "float y, float z", bound=F32(50))
    np.testing.assert_array_equal([y, z], [[-HUGE, -1, 50, 50, NAN], [50, 50, 60, HUGE, NAN]])


@pytest.mark.parametrize(
    ("rest", "kind", "expected"),
    [
        ("y = Greater(d, limit)", "bool", lambda d: d > F32(0.2)),
        ("y = LessOrEqual(d, limit)", "bool", lambda d: d <= F32(0.2)),
        ("e = Sub(limit, d)  y = Sqrt(e)", "float", lambda d: np.sqrt(F32(0.2) - d)),
        ("e = Sub(limit, d)  y = Reciprocal(e)", "float", lambda d: 1 / (F32(0.2) - d)),
        ("e = Sub(limit, d)  y = Sign(e)", "float", lambda d: np.sign(F32(0.2) - d)),
    ],
)
def test_a_division_stays_one_where_its_last_place_matters(rest, kind, expected, run):
    x = np.arange(256, dtype=F32)
    (y,) = run(f"d = Div(x, n)  {rest}", {"x": x}, f"{kind} y", n=F32(255), limit=F32(0.2))
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(y, expected(x / F32(255)))


def test_a_scale_is_not_folded_into_weights_before_a_threshold(run):
    x = np.stack(np.divmod(np.arange(400, dtype=F32), 20), axis=1)
    nodes = "a = MatMul(x, w)  b = Mul(a, tenth)  y = Greater(b, limit)"
    weights = {
        "w": np.array([[1], [3]], F32),
        "tenth": F32(0.1),
        "limit": np.arange(80, dtype=F32) * F32(0.1),
    }
    (y,) = run(nodes, {"x": x}, "bool y", **weights)
    np.testing.assert_array_equal(y, x @ weights["w"] * F32(0.1) > weights["limit"])


NORMS = {
    "LayerNormalization<epsilon=1e-12>(x, by_column)": (-1,),
    "LayerNormalization<axis=1>(x, by_column, zero)": (1, 2, 3),
    "GroupNormalization<num_groups=6>(x, ones, zeros)": (2, 3),
    "InstanceNormalization(x, ones, zeros)": (2, 3),
    "MeanVarianceNormalization<axes=[2,3]>(x)": (2, 3),
}


@pytest.mark.parametrize("norm", NORMS)
def test_a_norm_is_stable_on_constant_rows_and_under_a_large_mean(norm, build, rng, target):
    x = np.broadcast_to(rng.uniform(200, 900, (9, 1, 1, 1)), (9, 6, 5, 37)).astype(F32)
    vectors = {"by_column": np.ones(37, F32), "ones": np.ones(6, F32), "zeros": np.zeros(6, F32)}
    built = build(f"y = {norm}", {"x": x}, opset=21, target=target, zero=F32(0), **vectors)
    assert not built.model.run(None, {"x": x})[0].any()
    x = x + 3 * rng.standard_normal(x.shape, F32)
    centred = x - x.mean(NORMS[norm], float, keepdims=True)
    exact = centred / centred.std(NORMS[norm], keepdims=True)
    np.testing.assert_allclose(built.model.run(None, {"x": x})[0], exact, atol=3e-5)


def test_a_batch_norm_does_not_cancel_a_large_mean(run, rng):
    mean, one = np.full(3, 1e6, F32), np.ones(3, F32)
    x = mean + rng.standard_normal((20, 3), F32)
    nodes = "y = BatchNormalization<epsilon=0.0>(x, scale, one, mean, one)"
    (y,) = run(nodes, {"x": x}, scale=one * F32(0.7), one=one, mean=mean)
    np.testing.assert_allclose(y, (x - mean) * 0.7 + 1, atol=1e-6)


LONG_SUMS = {
    "a norm after a convolution": "c = Conv(x, w)  y = InstanceNormalization(c, one, one)",
    "a mean along the rows": "y = GlobalAveragePool(x)",
    "a mean across the rows": "c = Conv(x, w)  y = GlobalAveragePool(c)",
    "a pooling": "y = AveragePool<kernel_shape=[300,1000], strides=[300,1000]>(x)",
    "a product": "f = Reshape(x, flat)  t = Transpose(f)  y = MatMul(f, t)",
    "a dense layer": "f = Reshape(x, rows)  y = MatMul(f, wide)",
}


@pytest.mark.parametrize("case", LONG_SUMS)
def test_a_long_sum_stays_near_the_truth(case, build, rng, target):
    x = np.full((1, 2, 600, 1000), 200.7, F32)
    x[..., :20, :] += rng.integers(0, 12, (20, 1000))
    weights = {"w": (3, 2, 1, 1), "one": np.ones(3, F32), "wide": np.full((20_000, 3), 0.1, F32)}
    shapes = {"flat": np.array([2, -1]), "rows": np.array([60, -1])}
    built = build(LONG_SUMS[case], {"x": x}, target=target, **weights, **shapes)
    (y,), (truth,) = built.model.run(None, {"x": x}), float64.evaluate(built.source, {"x": x})
    if case == "a pooling":  # That evaluation leaves a large pooling to ONNX Runtime.
        truth = x.reshape(1, 2, 2, -1, 1).mean(3, float, keepdims=True)[..., 0]
    np.testing.assert_allclose(y, truth, rtol=6e-5, atol=3e-4 * case.startswith("a norm"))


def test_powers_of_integers_are_exact(run, target):
    x, exponent = (
        np.array([4097, 99_999, 3_037_000_499, 10**14, -3]),
        np.array([2, 3, 2, 0.5, 39], F32),
    )
    nodes = "y = Pow(x, e)  z = Pow(x, one)"
    y, z = run(nodes, {"x": x, "e": exponent}, "int64 y, int64 z", target=target, one=F32(1))
    assert y.tolist() == [4097**2, 99_999**3, 3_037_000_499**2, 10**7, -(3**39)] and (z == x).all()


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint64"])
def test_means_and_lengths_of_integers_do_not_overflow(dtype, run, rng, target):
    top, low = np.iinfo(dtype).max, np.iinfo(dtype).min
    x = rng.integers(low, top, (20, 7), dtype)
    x[:2] = np.array([[top], [low]], dtype)
    v = rng.integers(50_000, 10**7, (20, 7), dtype)
    side = min(top // 2, 2**50)  # Lengths of a whole number, and just beside one.
    v[:3], v[:2, 0], v[1, 1] = 0, side, 1
    v[2, :2] = 2 * 20_000**2, 2 * 20_000
    nodes = "y = ReduceMean<axes=[1], keepdims=0>(x)  z = ReduceL2<axes=[1], keepdims=0>(v)"
    y, z = run(nodes, {"x": x, "v": v}, f"{dtype} y, {dtype} z", opset=17, target=target)
    totals = map(sum, x.tolist())
    assert y.tolist() == [abs(total) // 7 * (-1 if total < 0 else 1) for total in totals]
    assert z.tolist() == [math.isqrt(sum(n * n for n in row)) for row in v.tolist()]


@pytest.mark.parametrize(("op", "expected"), [("Div", [-3, -(2**63), 3]), ("Mod", [-1, 0, 1])])
def test_an_integer_divisor_of_zero_is_an_error(op, expected, build, target):
    feed = {"a": np.array([7, -(2**63), 7]), "b": np.array([-2, -1, 2])}
    built = build(f"y = {op}(a, b)", feed, "int64 y", target=target)
    with pytest.raises(crosstune.UsageError, match="input 'b', an integer is divided by zero"):
        built.model.run(None, feed | {"b": np.array([1, 0, 1])})
    assert built.model.run(None, feed)[0].tolist() == expected
    with pytest.raises(crosstune.ModelError, match=rf"{op} node .* divided by zero"):
        build(f"y = {op}(a, zero)", feed, "int64 y", zero=np.array(0))


BOXES = np.array(
    [[32, 48, 300, 400], [-40, -9, 90, 700], [100, 100, 104, 101], [20, 9, 90, 70]], F32
)


@pytest.mark.parametrize(
    ("settings", "opset"),
    [
        ('sampling_ratio=2, mode="avg"', 16),
        ('sampling_ratio=0, mode="max"', 16),
        ('sampling_ratio=3, mode="max", coordinate_transformation_mode="output_half_pixel"', 16),
        ("sampling_ratio=0", 10),
    ],
)
def test_roi_align_is_the_standards_and_checks_its_images(settings, opset, build, rng, target):
    feed = {"x": rng.standard_normal((2, 3, 20, 32), F32), "b": BOXES, "n": np.array([1, 0, 1, 1])}
    node = (
        f"y = RoiAlign<output_height=2, output_width=3, spatial_scale=0.0625, {settings}>(x, b, n)"
    )
    built = build(node, feed, opset=opset, target=target)
    assert built.mismatch(feed) is None
    for bad in (1_000_000, 2, -1, 2**32):
        with pytest.raises(crosstune.UsageError, match="batch index is not from 0 to 1"):
            built.model.run(None, feed | {"n": np.array([0, bad, 0, 0])})


def test_roi_align_ends_on_boxes_that_are_not_finite(build, rng):
    feed = {"x": rng.standard_normal((1, 3, 8, 8), F32), "b": BOXES, "n": np.zeros(4, np.int64)}
    built = build("y = RoiAlign(x, b, n)", feed, opset=16)
    for bad in (NAN, INF, 1e30):
        with pytest.raises(crosstune.UsageError, match="not finite, or is far too large"):
            built.model.run(None, feed | {"b": BOXES * np.array([1, 1, bad, 1], F32)})


def test_max_roi_pool_matches_and_checks_its_images(build, rng, target):
    boxes = np.column_stack([[1, 0, 1, 0], BOXES]).astype(F32)
    feed = {"x": rng.standard_normal((2, 3, 20, 32), F32), "b": boxes}
    built = build(
        "y = MaxRoiPool<pooled_shape=[2,3], spatial_scale=0.0625>(x, b)", feed, target=target
    )
    assert built.mismatch(feed) is None
    with pytest.raises(crosstune.UsageError, match="batch index"):
        built.model.run(None, feed | {"b": boxes + F32(1e6)})
    assert built.mismatch(feed | {"b": boxes - F32(0.25)}) is None


@pytest.mark.parametrize(
    "node", ["y = ReverseSequence(x, n)", "y = RNN<hidden_size=4>(x, w, w, , m)"]
)
def test_a_length_beyond_its_sequence_is_an_error(node, build, rng):
    feed = {"x": rng.standard_normal((5, 2, 4), F32), "n": np.array([5, 2])}
    built = build(f"m = Cast<to=6>(n)  {node}", feed, w=(1, 4, 4))
    assert built.mismatch() is None and built.mismatch(feed) is None
    for bad in (6, -1):
        with pytest.raises(crosstune.UsageError, match="length is not from 0 to 5"):
            built.model.run(None, feed | {"n": np.array([1, bad])})


def test_the_fused_embedding_gives_each_sequences_length(tmp_path):
    text = """(int32[2,8] a, int32[2,8] b, int32[2,8] c) => (float[2,8,16] y, int32[2] n) {
        y, n = com.microsoft.EmbedLayerNormalization(a, b, words, places, kinds, v, v, c) }"""
    model = parse(text, words=(5, 16), places=(8, 16), kinds=(2, 16), v=(16,))
    model.opset_import.add(domain="com.microsoft", version=1)
    built = Built(model, tmp_path)
    assert built.mismatch() is None
    assert built.model.run(["n"], built.inputs)[0].tolist() == built.inputs["c"].sum(1).tolist()


@pytest.mark.parametrize("rounding", ["floor", "round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize("mode", ["asymmetric", "half_pixel"])
def test_a_nearest_resize_falls_on_onnx_runtimes_side_of_a_tie(mode, rounding, build, rng):
    settings = f'mode="nearest", nearest_mode="{rounding}", coordinate_transformation_mode="{mode}"'
    sizes = {
        f"s{n}": np.array([1, 2, *x])
        for n, x in enumerate([(46, 44), (62, 64), (19, 22), (39, 57)])
    }
    nodes = " ".join(f"y{name} = Resize<{settings}>(x, , , {name})" for name in sizes)
    feed, outputs = {"x": rng.standard_normal((1, 2, 14, 26), F32)}, (f"float y{x}" for x in sizes)
    assert build(nodes, feed, ", ".join(outputs), **sizes).mismatch() is None


def test_a_product_is_rounded_before_anything_is_added_to_it(run, rng, target):
    """Fused with the sum in some of a kernel's passes, it would not equal its own maximum."""
    x, y = rng.standard_normal((2, 40, 17), F32)
    nodes = """p = Mul(x, y)  a = Sub(p, rounded)
        q = Mul(x, x)  b = LogSoftmax(q)  r = Mul(y, y)  s = Add(r, x)  c = ArgMax<axis=1>(s)"""
    outputs = "float a, float b, int64 c"
    a, b, c = run(nodes, {"x": x, "y": y}, outputs, target=target, rounded=x * y)
    assert not a.any() and (c[:, 0] == (y * y + x).argmax(1)).all()
    np.testing.assert_allclose(np.exp(b).sum(1), 1, rtol=1e-5)


@pytest.mark.parametrize("last", ["y = Equal(b, zero)", "r = Sqrt(b)  y = IsNaN(r)"])
def test_filters_that_count_before_a_threshold_or_a_root_never_use_winograd(last, build, rng):
    x = (rng.random((1, 16, 20, 20)) > 0.999).astype(F32)
    nodes = f"""t = Conv<pads=[1,1,1,1]>(x, trained)  z = Relu(t)
        a = Conv<pads=[1,1,1,1]>(x, box)  b = Conv<pads=[1,1,1,1]>(a, box)  {last}"""
    weights = {"trained": (16, 16, 3, 3), "box": np.ones((16, 16, 3, 3), F32), "zero": F32(0)}
    built = build(nodes, {"x": x}, "float z, bool y", **weights)
    convolutions = (call.kernel for call in built.network.calls if call.kernel.op == "conv")
    assert ["winograd" in Space(k, host_device()).sketches for k in convolutions] == [
        True,
        False,
        False,
    ]
    assert built.mismatch({"x": x}) is None


@pytest.mark.parametrize("op", ["Max", "Min"])
def test_a_nan_is_not_lost_in_a_maximum_or_a_minimum(op, run, rng, target):
    x = np.where(np.eye(21, 19), NAN, rng.standard_normal((21, 19))).astype(F32)
    nodes = f"y = Reduce{op}<axes=[1], keepdims=0>(x)  z = Arg{op}<axis=1, keepdims=0>(x)"
    y, z = run(nodes, {"x": x}, "float y, int64 z", opset=17, target=target)
    np.testing.assert_array_equal(y, getattr(np, op.lower())(x, 1))
    np.testing.assert_array_equal(z, getattr(np, f"arg{op.lower()}")(x, 1))


@pytest.mark.parametrize(
    ("node", "error"), [("Pow(a, b)", "divided by zero"), ("ReduceL2(a)", "too large")]
)
def test_an_integer_result_that_does_not_exist_is_an_error(node, error, build):
    feed = {"a": np.array([0, 2**31 - 1, 2**31 - 1], np.int32), "b": np.array([-1, 1, 1], np.int32)}
    with pytest.raises(crosstune.UsageError, match=error):
        build(f"y = {node}", feed, "int32 y").model.run(None, feed)
