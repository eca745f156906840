import json
import math

import numpy as np
import pytest

from crosstune.records import plain_data
from crosstune.records.types import Candidate
from crosstune.sizes import variable

CANDIDATE = Candidate("matmul", 1, (("rows", 6),))


def test_values_come_back_with_their_types():
    size = (variable(0, range(1, 9)) + 1) // 2
    numbers = 1, 1.0, True, -0.0, -math.inf, math.nan, np.float32(0.1), np.int64(3), 1 << 70
    value = [numbers, {("a", 1): {None}}, range(1, 9, 2), size, CANDIDATE, "tuple", ["tuple"], ()]
    text = json.dumps(plain_data.encode(value, (Candidate,)))
    again = plain_data.decode(json.loads(text), (Candidate,))
    assert repr(again) == repr(value) and again[3].bounds == size.bounds


def test_a_class_that_is_not_listed_is_refused_both_ways():
    with pytest.raises(plain_data.NotPlain):
        plain_data.encode(CANDIDATE, ())
    with pytest.raises(KeyError):
        plain_data.decode(plain_data.encode(CANDIDATE, (Candidate,)), ())
