from crosstune import sizes
from crosstune.frontend.ranges import Multiple
from crosstune.partition.extents import Extents, ranges_of


def test_an_extent_is_fixed_a_multiple_of_a_known_size_or_new():
    extents = Extents({})
    length = extents.declare((10, 20, 40), range(1, 101))
    fixed, same, multiple, new = extents.shape([(3, 10, 21, 7), (3, 20, 41, 30), (3, 40, 81, 50)])
    assert (fixed, same, multiple) == (3, length, 2 * length + 1)
    assert new.variables.keys() == {1} and new.bounds == (1, 250)
    assert extents.shape([(2,), (2, 1), (2,)]) is None
    assert extents.shape([(0, 4)] * 3) is None


def test_a_parts_inputs_keep_their_ratios():
    frames = sizes.variable(3, range(2, 50))
    ranges = ranges_of([(1, 120 * frames + 1), (300 * frames, 4)])
    assert ranges.dims == ((1, "size0"), (Multiple("size0", 5, 2, -2), 4))
    assert ranges.taken == [(1, range(241, 5882, 120)), (range(600, 14701, 300), 4)]
    assert ranges.point_of([(1, 361), (900, 4)]) == (1,)
    assert ranges.point_of([(1, 361), (901, 4)]) is None
