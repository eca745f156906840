import math
from dataclasses import replace

import numpy as np
import pytest

from crosstune.learn.features import Slots, encode
from crosstune.records.types import Primitive
from tests.learn.synthetic import DEVICE, matmul, trials

BASE = trials(64, 1)[0].features
LOOPS = tuple(f"loop{index}" for index in range(30))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (Primitive("split", (*range(20), 1)), Primitive("split", (*range(20), 2))),
        (
            Primitive("reorder", (), ("a", "b", *LOOPS)),
            Primitive("reorder", (), ("b", "a", *LOOPS)),
        ),
        (Primitive("compute_at", (-1,)), Primitive("compute_at", (1,))),
        (Primitive("unroll", (4,)), Primitive("unheard_of", (4,))),
    ],
)
def test_no_difference_is_cropped_away(first, second):
    prefix = BASE.primitives * 20
    rows = encode([replace(BASE, primitives=(*prefix, p)) for p in (first, second)], Slots())
    assert np.abs(rows.primitives[0] - rows.primitives[1]).max() > 0.1


def test_new_names_leave_earlier_slots_as_they_were():
    candidate = replace(BASE, derived={"z": 3, "fill": 0.5, "new": 0})
    slots = Slots(["z", "fill"])
    before = encode([candidate], slots).derived[0]
    slots.extend(["absent", "fill", "new"])
    after = encode([candidate], Slots(slots.names)).derived[0]
    np.testing.assert_array_equal(after[:2], before)
    assert not after[2].any()
    assert after[3].any()


@pytest.mark.parametrize("values", [(0.85, 1.0), (1e-4, 2e-4), (2**30, 2**31)])
def test_fractions_small_and_large_values_are_all_resolved(values):
    rows = encode([replace(BASE, derived={"x": v}) for v in values], Slots(["x"])).derived
    assert np.abs(rows[0] - rows[1]).max() > 0.2
    assert np.abs(rows).max() < 5


def test_a_device_is_seen_by_its_properties_and_not_its_name():
    devices = [DEVICE, replace(DEVICE, name="renamed"), replace(DEVICE, vector_bits=512)]
    own, renamed, wider = encode([replace(BASE, device=d) for d in devices], Slots()).device
    assert np.array_equal(own, renamed)
    assert not np.array_equal(own, wider)


def test_kernels_differ_by_shape_operator_and_attributes():
    kernels = [matmul(64), matmul(65), replace(matmul(64), op="fill", inputs=())]
    kernels += [replace(matmul(64), attrs=(("a", v),)) for v in ((1, 2), (2, 1), "x", -math.inf)]
    tokens = encode([replace(BASE, kernel=kernel) for kernel in kernels], Slots()).kernel
    assert np.isfinite(tokens).all()
    assert len(np.unique(tokens, axis=0)) == len(kernels)
