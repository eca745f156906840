"""A difference from ONNX Runtime is a mismatch, unless it is a tie or the reference's fault."""

import numpy as np
import onnx
import pytest

from benchmarks.outputs import first_mismatch
from crosstune.check import verdict
from crosstune.check.cases import given_cases
from crosstune.check.reference import RUNTIME, Expected
from crosstune.errors import MismatchError
from crosstune.frontend.source import open_model
from tests.compiling import parse

F32 = np.float32


@pytest.fixture
def case_of(tmp_path):
    def case_of(text, x, opset=17, **weights):
        onnx.save(parse(text, opset, **weights), tmp_path / "m.onnx")
        source = open_model(tmp_path / "m.onnx")
        (case,) = given_cases(source, [{"x": np.asarray(x, F32)}], 1).cases
        return source, case, [output.copy() for output in case.expected.outputs]

    return case_of


@pytest.mark.parametrize(
    ("ours", "matches"),
    [
        ([100.1, 0.009, np.nan, np.inf], True),
        ([100.12, 0, np.nan, np.inf], False),
        ([100, 0.011, np.nan, np.inf], False),
        ([100, np.nan, np.nan, np.inf], False),
        ([100, 0, 0, np.inf], False),
        ([100, 0, np.nan, -np.inf], False),
        ([100, 0, np.nan], False),
    ],
)
def test_the_tolerance_is_the_stated_one(ours, matches):
    theirs = np.array([100, 0, np.nan, np.inf], F32)
    assert (first_mismatch(["y"], [np.array(ours, F32)], [theirs]) is None) == matches


@pytest.mark.parametrize("share", [0.001, 0.5, 0.95])
@pytest.mark.parametrize(("penalty", "size"), [(-1e9, 1), (-1e4, 3), (-3e38, 1e-3)])
def test_masked_values_do_not_widen_the_tolerance(share, penalty, size):
    rng = np.random.default_rng(0)
    theirs = size * rng.standard_normal(2000, F32)
    masked = np.arange(2000) < share * 2000
    theirs[masked] = penalty if share > 0.5 else theirs[masked] + F32(penalty)
    for error, matches in ((1e-5, True), (1e-2, False)):
        ours = theirs + F32(error * size)
        assert (first_mismatch(["y"], [ours], [theirs]) is None) == matches


def test_integers_too_large_for_a_float_still_have_to_be_equal():
    theirs = np.array([2**62, 5])
    assert "1 of 2" in first_mismatch(["y"], [theirs + np.array([1, 0])], [theirs])


def test_a_label_may_differ_only_where_its_scores_tie(case_of):
    text = "(float[3,3] x) => (int64[3] y) { s = Tanh(x)  y = ArgMax<axis=1, keepdims=0>(s) }"
    source, case, _ = case_of(text, [[0.5, 0.500001, 0], [0.5, 0.51, 0], [0, 0, 1]])
    assert verdict.judge(source, case, [np.array([0, 1, 2])]) == RUNTIME
    with pytest.raises(MismatchError, match=r"'y' differs .* 2 of 3"):
        verdict.judge(source, case, [np.array([0, 0, 2])])


def test_a_pixel_may_differ_by_one_and_only_at_a_whole_number(case_of):
    text = "(float[3] x) => (uint8[3] y) { s = Mul(x, top)  y = Cast<to=2>(s) }"
    source, case, (y,) = case_of(text, [0.2, 0.5, 0.1], top=F32(255))
    assert y.tolist() == [51, 127, 25]
    verdict.judge(source, case, [np.array([50, 127, 25], np.uint8)])
    for wrong in ([51, 128, 25], [40, 127, 25]):
        with pytest.raises(MismatchError):
            verdict.judge(source, case, [np.array(wrong, np.uint8)])


def test_floats_that_follow_from_a_tie_may_differ_too(case_of):
    text = """(float[2,2] x) => (float[2] y) {
        s = Sigmoid(x)  at = ArgMax<axis=1, keepdims=0>(s)  y = Gather(table, at) }"""
    source, case, _ = case_of(text, [[1, 1.000001], [0, 1]], table=np.array([10, 20], F32))
    verdict.judge(source, case, [np.array([10, 20], F32)])
    with pytest.raises(MismatchError):
        verdict.judge(source, case, [np.array([20, 10], F32)])


def test_a_fault_of_the_references_optimiser_is_not_ours(case_of):
    """It takes this for a layer norm, though the means broadcast along the other axis."""
    text = """(float[6,6] x) => (float[6,6] y) {
        m = ReduceMean<axes=[-1], keepdims=0>(x)  c = Sub(x, m)  p = Pow(c, two)
        v = ReduceMean<axes=[-1], keepdims=0>(p)  e = Add(v, small)  d = Sqrt(e)  n = Div(c, d)
        s = Mul(n, ones)  y = Add(s, ones) }"""
    x = np.random.default_rng(0).standard_normal((6, 6), F32)
    source, case, _ = case_of(text, x, 13, two=F32(2), small=F32(1e-5), ones=np.ones(6, F32))
    centred = x - x.mean(1)
    right = centred / np.sqrt((centred**2).mean(1) + F32(1e-5)) + 1
    wrong = case._replace(expected=Expected([right + 1], RUNTIME))
    assert verdict.judge(source, wrong, [right]) == RUNTIME


def test_a_result_that_is_nearer_the_truth_passes_and_one_that_is_further_does_not(case_of):
    text = """(float[64] x) => (float[64] y) { a = Add(x, large)  y = Sub(a, large) }"""
    x = np.random.default_rng(0).standard_normal(64, F32)
    source, case, (theirs,) = case_of(text, x, large=F32(3e5))
    error = np.abs(theirs - x).max()
    assert error > 1e-2
    assert (
        verdict.judge(source, case, [x])
        == verdict.judge(source, case, [x + error / 2])
        == verdict.FLOAT64
    )
    with pytest.raises(MismatchError):
        verdict.judge(source, case, [x + 6 * error])
