import numpy as np
import pytest
import torch

from crosstune.rounding import rounded, stored, widened


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_half_type_rounds_as_pytorchs_does(dtype):
    """Every pattern of the high half, with a low half just below, at and above a tie."""
    lows = np.uint32([0, 0xFFF, 0x1000, 0x1001, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    values = (np.arange(1 << 16, dtype=np.uint32)[:, None] << 16 | lows).view(np.float32)
    expected = torch.from_numpy(values).to(getattr(torch, dtype)).float().numpy()
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(widened(stored(values, dtype), dtype), expected)
        np.testing.assert_array_equal(rounded(values, dtype), expected)


def test_tf32_keeps_eleven_bits_and_rounds_ties_away_from_zero():
    values = [1 + 2**-10, 1 + 2**-11, -1 - 2**-11, 1 + 2**-12, np.inf, np.nan]
    expected = [1 + 2**-10, 1 + 2**-10, -1 - 2**-10, 1, np.inf, np.nan]
    np.testing.assert_array_equal(rounded(np.array(values), "tf32"), expected)
