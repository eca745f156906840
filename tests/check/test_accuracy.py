import math

import numpy as np
import pytest

from crosstune.check.accuracy import relative_error

F = np.float32


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([F([3, 4.5])], [F([3, 4])], 0.1),
        ([F([3]), F([4.5])], [F([3]), F([4])], 0.1),
        ([F([3, 4.5, -1e9, -np.inf, np.nan])], [F([3, 4, -1e9, -np.inf, np.nan])], 0.1),
        ([F([3, 4, 1.1e9])], [F([3, 4, 1e9])], 0.1),
        ([np.float16([6e4, -6e4])], [np.float16([6e4, 6e4])], math.sqrt(2)),
        ([F([3, np.inf])], [F([3, 4])], math.inf),
        ([F([3, 4])], [F([3, np.nan])], math.inf),
        ([F([0, 1e-9])], [F([0, 0])], math.inf),
        ([F([0, 0])], [F([0, 0])], 0),
        ([F([3, 4])], [F([[3, 4]])], math.inf),
        ([np.array([1, 2, 3, 900])], [np.array([1, 2, 3, 4])], 0.25),
        ([F(1.5)], [F(2)], 0.25),
    ],
)
def test_the_relative_error(actual, expected, error):
    assert relative_error(*([np.asarray(x) for x in side] for side in (actual, expected))) == (
        pytest.approx(error)
    )
