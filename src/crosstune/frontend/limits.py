"""How large a model may be. Each limit lies well above real models, and is checked early."""

import math
from collections.abc import Sequence

from crosstune.frontend.refusal import Refusal, TooLarge
from crosstune.sizes import smallest

MOST_NODES = 100_000
MOST_ELEMENTS = 1 << 30
MOST_AXES = 16
DEEPEST_NESTING = 64  # Of a model's own functions.


def check_size(shape: Sequence[int]) -> None:
    if len(shape) > MOST_AXES:
        raise Refusal(f"a tensor has {len(shape)} axes, and the limit is {MOST_AXES}")
    if (size := math.prod(map(smallest, shape))) > MOST_ELEMENTS:
        raise TooLarge(f"a tensor has {size:,} elements, and the limit is {MOST_ELEMENTS:,}")


def check_nodes(count: int) -> None:
    if count > MOST_NODES:
        raise Refusal(f"it comes to {count:,} nodes, and the limit is {MOST_NODES:,}")
