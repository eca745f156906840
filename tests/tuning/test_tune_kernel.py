import numpy as np
import onnx
import pytest
from tvm import te, tirx, topi

import crosstune
from crosstune.frontend.expressions.translation import stages, to_onnx
from crosstune.tuning import tune_kernel
from tests.compiling import Built

pytestmark = pytest.mark.usefixtures("without_workers")

A, B = te.placeholder((12, 20), name="A"), te.placeholder((20, 9), name="B")
X, W = te.placeholder((1, 4, 9, 10), name="X"), te.placeholder((6, 4, 3, 3), name="W")
AT = te.placeholder((5,), "int32", name="at")
K = te.reduce_axis((0, 20), "k")
PRODUCT = te.compute((12, 9), lambda i, j: te.sum(A[i, K] * B[K, j], axis=K), name="C")
RNG = np.random.default_rng(0)


def values(tensor):
    return RNG.standard_normal([int(n) for n in tensor.shape], np.float32)


EXPRESSIONS = {
    "product": lambda: PRODUCT,
    "convolution": lambda: topi.nn.conv2d_nchw(X, W, 2, 1, 1),
    "pooling": lambda: topi.nn.pool2d(X, (3, 3), (2, 2), (1, 1), (1, 1, 1, 1), "max"),
    "softmax": lambda: topi.nn.softmax(A),
    "diagonal, reversed": lambda: te.compute((12,), lambda i: A[11 - i, i] * i.astype("float32")),
    "folded axes": lambda: te.compute((240,), lambda n: te.rsqrt(te.abs(A[n // 20, n % 20]) + 1)),
    "look-up": lambda: te.compute((5, 20), lambda n, k: te.tanh(A[AT[n], k])),
    "guarded look-up": lambda: te.compute(
        (5,), lambda n: te.if_then_else(AT[n] < 6, A[AT[n] * 2, n], 0.0)
    ),
    "triangle": lambda: te.compute(
        (12,), lambda i: te.sum(te.if_then_else(i >= K, A[i, K], 0.0), axis=K)
    ),
    "integers": lambda: te.compute((5, 3), lambda n, m: (AT[n] - 7) // 3 + (AT[n] - 9) % (m + 2)),
    "scalar": lambda: topi.max(A),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_it_is_translated_as_tvm_builds_it(name, tmp_path):
    result = EXPRESSIONS[name]()
    inputs = {x.name: x for x in stages([result]) if isinstance(x.op, te.PlaceholderOp)}
    built = Built(to_onnx(inputs, {"y": result}, {}), tmp_path)
    arguments = [(x, built.inputs[name]) for name, x in inputs.items()]
    tune_kernel._check_translation(built.source, built.inputs, arguments, [result])
    assert built.mismatch() is None
    assert ("matmul" in built.ops) == (name in ("product", "convolution"))


def test_a_kernel_is_tuned_and_called_in_the_order_given():
    kernel = crosstune.tune_kernel([B, A, PRODUCT], trials=6, learn=False)
    a, b = values(A), values(B)
    assert kernel(b, a) == pytest.approx(a @ b, abs=1e-4) and kernel.result.trials == 6
    with pytest.raises(crosstune.UsageError, match=r"takes \['B', 'A'\]"):
        kernel(a)


def test_constants_are_built_in_and_the_file_is_kept(tmp_path):
    a, b, results = values(A), values(B), [PRODUCT, topi.nn.relu(PRODUCT)]
    kernel = crosstune.tune_kernel(results, tmp_path / "k.ct", constants={B: b}, trials=0)
    assert kernel(a)[1] == pytest.approx(np.maximum(a @ b, 0), abs=1e-4)
    assert crosstune.load(tmp_path / "k.ct").run(["C"], {"A": a})[0] == pytest.approx(
        a @ b, abs=1e-4
    )


def test_an_unfaithful_translation_is_refused(monkeypatch):
    def wrong(*arguments):
        model = to_onnx(*arguments)
        model.graph.node[-1].op_type = "Neg"
        onnx.checker.check_model(model)
        return model

    monkeypatch.setattr(tune_kernel, "to_onnx", wrong)
    with pytest.raises(crosstune.MismatchError, match="not faithful"):
        crosstune.tune_kernel(PRODUCT, trials=0)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: "C", {}, "te.placeholder and te.compute"),
        (lambda: A, {}, "nothing to compute"),
        (lambda: [A, PRODUCT], {}, r"\['B'\] are used"),
        (lambda: PRODUCT, {"constants": {B: np.zeros((20, 9))}}, "B needs .* float32"),
        (lambda: PRODUCT, {"example_inputs": [values(A)]}, "an array for each"),
        (lambda: te.compute((12,), lambda i: A[i + 1, 0]), {}, "reads outside A"),
        (lambda: te.compute((12,), lambda i: tirx.hypot(A[i, 0], A[i, 1])), {}, "uses hypot"),
        (lambda: te.compute((12,), lambda i: te.sum(A[i, K], K, i >= K)), {}, "`where`"),
        (lambda: topi.argmax(A, 1), {}, "one result"),
        (lambda: topi.exp(te.placeholder((te.var("n"),))), {}, "fixed sizes"),
        (lambda: topi.exp(te.placeholder((3,), "float64")), {}, "float64"),
    ],
)
def test_what_cannot_be_tuned_is_refused(make, options, message):
    with pytest.raises(crosstune.CrosstuneError, match=message):
        crosstune.tune_kernel(make(), trials=0, **options)
