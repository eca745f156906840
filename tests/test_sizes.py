"""Formulas of sizes, against the same arithmetic on every value of their variables."""

import operator
import random

import numpy as np
import pytest

from crosstune import sizes
from crosstune.frontend.ranges import Ranges
from crosstune.sizes import Constraint, Undecided, larger, largest, smaller, smallest, value_at

RANGES = range(1, 30), range(16, 200, 8)
A, B = map(sizes.variable, (0, 1), RANGES)
GRID = np.ix_(*(np.arange(len(own)) for own in RANGES))
PAIRS = [(op, op) for op in (operator.add, operator.sub, operator.mul)]
PAIRS += [(smaller, np.minimum), (larger, np.maximum)]


def drawn(rng, depth):
    """A formula, and its values."""
    if not depth:
        number = rng.randrange(3)
        if number == 2:
            return (n := rng.randint(-9, 9)), n
        return (A, B)[number], np.array(RANGES[number])[GRID[number]]
    a, x = drawn(rng, depth - 1)
    if rng.random() < 0.4:
        op = rng.choice((operator.floordiv, operator.mod))
        b, y = rng.choice([(n, n) for n in (2, 3, 4, 16)] + [(A, GRID[0] + 1)])
        return op(a, b), op(x, y)
    (ours, theirs), (b, y) = rng.choice(PAIRS), drawn(rng, rng.randrange(depth))
    return ours(a, b), theirs(x, y)


def test_any_formula_has_the_right_values_and_keeps_to_its_bounds():
    rng = random.Random(0)
    for _ in range(1500):
        size, values = drawn(rng, 4)
        assert np.all(value_at(size, GRID) == values), repr(size)
        assert smallest(size) <= np.min(values) and np.max(values) <= largest(size), repr(size)


def test_equal_extents_have_one_formula():
    assert ((A + 1) // 2 + 1) // 2 == (A + 3) // 4 == -(-A // 4) and B // 2 // 4 * 8 == B
    assert (A * B * 12) // (B * 3) == 4 * A and (A // 2 + 3) * B % B == 0
    assert smaller(A, 29) == A == larger(A, 1) and A != B and A // 32 == 0


@pytest.mark.parametrize(
    "use",
    [int, float, range, lambda x: x < 9, lambda x: x >= B, lambda x: x / 2, lambda x: x * 0.5],
)
def test_nothing_takes_a_size_for_one_number(use):
    with pytest.raises(Undecided):
        use(A)


@pytest.mark.parametrize(
    ("demand", "left"),
    [
        (lambda h, w: sizes.at_least(100, h), [range(3, 101), range(3, 201)]),
        (lambda h, w: sizes.equal(w // 16 * 2, w // 8), [range(3, 201), range(16, 193, 16)]),
        (lambda h, w: sizes.equal(h // 2 * 2 * w, h * w), [range(4, 201, 2), range(3, 201)]),
        (lambda h, w: sizes.equal(h, w), [range(3, 201)]),
        (lambda h, w: sizes.at_least(w - 2 * -(-w // 3), 1), [range(3, 201), range(5, 201)]),
    ],
)
def test_what_a_model_demands_narrows_its_ranges(demand, left):
    ranges = Ranges(("h", "w"), (range(3, 201),) * 2, (("h", "w"),))
    with pytest.raises(Constraint) as raised:
        demand(*ranges.shapes[0])
    narrower = ranges.within(raised.value)
    assert list(narrower.values) == left and demand(*narrower.shapes[0])


@pytest.mark.parametrize("last", [100, 100_000])
def test_a_constraint_between_two_sizes_rules_out_no_value_that_can_meet_it(last):
    a, b = (sizes.variable(number, range(1, last + 1)) for number in (0, 1))
    with pytest.raises(Undecided):
        sizes.at_least(a, b)
    with pytest.raises(Constraint) as raised:
        sizes.equal(a, 2 * b)
    assert raised.value.number == 0 and raised.value.allowed[1::2].all()


def test_a_size_that_is_tied_to_another_follows_it():
    ranges = Ranges(("a", "b"), (range(1, 9), range(3, 18, 2)), (("a",), ("b",)))
    (a,), (b,) = ranges.shapes
    with pytest.raises(Constraint) as raised:
        sizes.equal(2 * a + 1, b)
    assert ranges.within(raised.value).shapes_at((4,)) == [(5,), (11,)]
