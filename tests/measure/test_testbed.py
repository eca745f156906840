import numpy as np
import pytest

from crosstune.kernel.types import Kernel, Operand
from crosstune.measure import testbed


@pytest.fixture
def bed():
    """A product whose output has a gap after each row, filled with the right answer."""
    inputs = Operand.dense((3, 5)), Operand.dense((5, 4), constant=True)
    bed = testbed.Testbed(Kernel("matmul", inputs, Operand((3, 4), (6, 1))))
    bed.clear_output()
    for row, values in enumerate(bed.inputs[0].reshape(3, 5) @ bed.inputs[1].reshape(5, 4)):
        bed.output[6 * row : 6 * row + 4] = values
    return bed


def test_the_right_answer_passes(bed):
    assert bed.fault() is None


@pytest.mark.parametrize("error", [0.002, np.nan, np.inf])
def test_one_wrong_element_is_found(bed, error):
    bed.output[7] += error
    assert "output (1, 1)" in bed.fault()


def test_a_write_between_rows_is_found(bed):
    bed.output[4] = 0
    assert bed.fault() == "it wrote outside its output"
