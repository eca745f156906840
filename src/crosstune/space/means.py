"""Makes the mean in a norm as exact as float32 allows, for both kinds of device.

A sum divided by its count can miss by a few last places. A norm magnifies that by the mean over
the deviation, without bound where a row is constant. So the mean m becomes m + mean(x - m).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from crosstune.kernel.types import Kernel, Step
from crosstune.sizes import is_variable


def with_corrected_means(kernel: Kernel) -> Kernel:
    """A `rows` kernel of the same meaning."""
    count = math.prod(kernel.attr("shape")[axis] for axis in kernel.attr("axes"))
    centred = _centred_values(kernel.epilogue, count)
    steps: list[Step] = []
    numbers: list[int] = []  # What each of the old steps has become.

    def add(op: str, *args: int, value: Any = 0) -> int:
        steps.append(Step(op, args, value))
        return len(steps) - 1

    for number, step in enumerate(kernel.epilogue):
        steps.append(step._replace(args=tuple(numbers[arg] for arg in step.args)))
        result = len(steps) - 1
        if number in centred:
            rest = add("sum", add("subtract", numbers[centred[number]], result))
            op, by = ("divide", count) if is_variable(count) else ("multiply", 1 / count)
            result = add("add", result, add(op, rest, add("const", value=by)))
        numbers.append(result)
    return replace(kernel, epilogue=tuple(steps))


def _centred_values(steps: Sequence[Step], count: int) -> dict[int, int]:
    """For each mean that is taken off before a square, the step that it is the mean of."""
    squared = {step.args[0] for step in steps if step.op == "multiply" and len({*step.args}) == 1}
    found = {}
    for step in (steps[number] for number in squared):
        if step.op != "subtract" or step.dtype != "float32":
            continue
        mean = step.args[1]
        if steps[mean].op in ("multiply", "divide"):
            total, factor = (steps[arg] for arg in steps[mean].args)
            if is_variable(count) or is_variable(factor.value):
                counts = (steps[mean].op, factor.value) == ("divide", count)
            else:
                wanted = count if steps[mean].op == "divide" else 1 / count
                counts = factor.op == "const" and math.isclose(factor.value, wanted, rel_tol=2e-7)
            if counts and total.op == "sum":
                found[mean] = total.args[0]
    return found
