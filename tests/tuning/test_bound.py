"""The bound on the error holds for a model's own outputs: at every size, and in parts too."""

import numpy as np
import pytest

import crosstune
from crosstune.commands.bench import bench
from crosstune.partition import races
from crosstune.tuning.mix_trials import MixTrials
from tests.compiling import parse
from tests.tuning.test_handover import change_native_outputs, races_end
from tests.tuning.test_uncalibrated import error_on, int8_is_fastest, tuned  # noqa: F401

pytestmark = [
    pytest.mark.usefixtures("without_workers", "int8_is_fastest"),
    pytest.mark.filterwarnings("ignore:.*no dot product"),
]

# The second layer loses nearly nothing, since its result is small beside the first one's.
TWO_LAYERS = """(float[n,32] x) => (float[n,32] y) {
    a = MatMul(x, w)  r = Tanh(x)  b = MatMul(r, small)  y = Add(a, b) }"""


def two_layers(text=TWO_LAYERS):
    w, small = np.random.default_rng(0).standard_normal((2, 32, 32), "f")
    w[1] = -1.004 * w[0]
    return parse(text, w=w, small=small / 1000)


def rows(count, width=32, seed=0):
    return {"x": np.random.default_rng(seed).standard_normal((count, width), "f")}


def cancelling():
    """Two large values, whose products cancel and leave only their rounding."""
    feed = rows(4)
    feed["x"][:, :2] = 1000
    return feed


@pytest.mark.parametrize("is_seen_early", [True, False])
def test_layers_are_widened_until_the_held_back_inputs_keep_it(
    is_seen_early, tmp_path, monkeypatch
):
    if not is_seen_early:  # Only the finished model then shows it.
        adopt, missed = MixTrials.adopt, iter([True])
        monkeypatch.setattr(MixTrials, "adopt", lambda *x: not next(missed, False) and adopt(*x))
    calibrate = (rows(4, seed=seed) for seed in range(4))
    result = tuned(two_layers(), tmp_path, inputs=cancelling(), calibrate=calibrate)
    assert sorted(layer.precision == "int8" for layer in result.layers) == [False, True]
    assert error_on(result, cancelling()) < 0.1


def test_it_holds_at_the_end_of_a_range(tmp_path):
    """The layer's share of the output grows with the number of rows."""
    text = """(float[n,32] x) => (float[n,32] y) { a = MatMul(x, w)  size = Size(x)
        count = Cast<to=1>(size)  share = Mul(count, step)  b = Mul(a, share)  y = Add(b, x) }"""
    model = parse(text, w=(32, 32), step=np.float32(1 / 32 / 900))
    options = {"shapes": {"x": (range(1, 901), 32)}, "max_error": 0.003}
    assert error_on(tuned(model, tmp_path, **options), rows(900)) < 0.003
    loose = tuned(model, tmp_path, **options | {"max_error": 0.02})
    assert error_on(loose, rows(30)) < 0.001 and 0.003 < error_on(loose, rows(900)) < 0.009


def test_a_bound_that_float32_cannot_keep_is_refused(tmp_path):
    with pytest.raises(crosstune.MismatchError, match="No wider layers keep that bound"):
        tuned(
            two_layers(TWO_LAYERS.replace("Add(a, b)", "Tanh(b)")),
            tmp_path,
            inputs=rows(4),
            max_error=1e-12,
        )
    assert not (tmp_path / "model.ct").exists()


# What follows the native layer takes nearly all of its result away again.
IN_PARTS = """(float[500,256] x) => (float[500,256] y) { a = MatMul(x, w)
    same = Loop(at, , a) <body = b (int64 i, bool on, float[500,256] v)
        => (bool go, float[500,256] more) { go = Identity(on)  more = Identity(v) }>
    left = Sub(same, x)  gain = GAIN(left)  y = Mul(left, gain) }"""


@pytest.mark.parametrize("is_random", [False, True])
@pytest.mark.parametrize(("rest", "precision"), [(1, "int8"), (0.002, "float32")])
def test_it_holds_for_the_outputs_of_a_model_in_parts(
    rest, precision, is_random, tmp_path, monkeypatch
):
    races_end(monkeypatch, races, **{"with": 1, "without": 2})
    text = IN_PARTS.replace("GAIN", "RandomUniformLike" if is_random else "Abs")
    w = np.eye(256, dtype="f") + rest * rows(256, 256, 1)["x"] / 16
    feed = rows(500, 256)
    result = tuned(parse(text, w=w, at=np.int64(1)), tmp_path, inputs=feed)
    assert result.native_share and result.error_inputs == "real" and result.error < 0.1
    assert (result.layers[0].precision == "int8") == (precision == "int8")
    if not is_random:
        assert result.error == pytest.approx(error_on(result, feed), abs=1e-4)
        np.savez(tmp_path / "real.npz", **feed)
        found = bench(result.path, str(tmp_path / "model.onnx"), inputs=tmp_path / "real.npz")
        assert found.error == pytest.approx(result.error, abs=1e-4)


@pytest.mark.parametrize("zero", [0, 1e-9])
def test_a_part_whose_rounding_changes_a_float32_output_is_handed_over(zero, tmp_path, monkeypatch):
    races_end(monkeypatch, races, **{"with": 1, "without": 2})
    change_native_outputs(monkeypatch, lambda y: y + np.float32(zero))
    text = "(float[500,256] x) => (int64[2,n] y) { a = MatMul(x, w)  b = Relu(a)  y = NonZero(b) }"
    result = tuned(parse(text, w=np.eye(256, dtype="f")), tmp_path, precision=None)
    assert (result.native_share == 0) == bool(zero)
