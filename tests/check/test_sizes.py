"""The sizes that a model for ranges is checked at."""

import math

from crosstune.check.sizes import points_to_check
from crosstune.frontend.source import open_model
from tests.ranged_models import saved

WIDE = """(float[b,3,h,w] x) => (float[b,1,1,1] y) {
    a = Conv(x, filters)  y = ReduceMean<axes=[1,2,3]>(a) }"""


def shapes_checked(text, shape, folder, **weights):
    source = open_model(saved(text, weights, folder / "m.onnx"), {"x": shape}, ranged=True)
    return [source.at(x).inputs[0].shape for x in points_to_check(source, lambda _: 0)]


def test_small_ranges_are_checked_at_both_ends(tmp_path):
    shape = range(1, 5), 3, range(2, 41), range(2, 41)
    shapes = shapes_checked(WIDE, shape, tmp_path, filters=(64, 3, 1, 1))
    assert {(1, 3, 2, 2), (4, 3, 40, 40)} < set(shapes)


def test_wide_ranges_reach_each_top_without_a_large_tensor(tmp_path):
    shape = range(1, 33), 3, range(64, 4097), range(64, 4097)
    shapes = shapes_checked(WIDE, shape, tmp_path, filters=(64, 3, 1, 1))
    assert tuple(map(max, zip(*shapes, strict=True))) == (32, 3, 4096, 4096)
    assert 1 << 26 < max(64 * b * h * w for b, _, h, w in shapes) <= 1 << 27


def test_the_inputs_and_outputs_that_are_kept_stay_small(tmp_path):
    text = "(float[h,w] x) => (float[h,w] y) { y = Relu(x) }"
    shapes = shapes_checked(text, (range(1, 1 << 15), range(1, 1 << 15)), tmp_path)
    assert 1 << 23 < sum(map(math.prod, shapes)) < 1 << 25
