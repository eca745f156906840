"""Merges calls that pass over the same rows one after another, into one with several results.

A norm before a narrow layer is followed by a row's largest value, and by rounding the row. All
three results are needed later, so fusion, which gives a kernel one result, leaves three kernels.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace

from crosstune.graph.network import KernelCall, Network
from crosstune.graph.views import Buffer
from crosstune.kernel.types import Step

_MOST_OPERANDS, _MOST_STEPS = 48, 120


def with_merged_rows(network: Network) -> Network:
    reads = Counter(x.buffer for call in network.calls for x in call.inputs)
    calls: list[KernelCall] = []
    for call in network.calls:
        merged = _merged(calls[-1], call, reads) if calls else None
        calls[len(calls) - bool(merged) :] = [merged or call]
    return replace(network, calls=tuple(calls))


def _merged(first: KernelCall, second: KernelCall, reads: Counter[Buffer]) -> KernelCall | None:
    a, b = first.kernel, second.kernel
    if not a.op == b.op == "rows" or a.output.dtype != "float32":
        return None
    shape, axes = a.attr("shape"), a.attr("axes")
    if axes != (len(shape) - 1,) or len(a.epilogue) + len(b.epilogue) > _MOST_STEPS:
        return None
    views = [*second.inputs, second.output]
    if (b.attr("shape"), b.attr("axes")) != (shape, axes):
        if b.attr("axes") or math.prod(b.attr("shape")) != math.prod(shape):
            return None
        reshaped = [view.reshaped(shape) for view in views]
        if not all(reshaped):
            return None
        views = list(filter(None, reshaped))
    *loaded, output = views

    steps, inputs = list(a.epilogue), list(first.inputs)
    # What the first call writes, as the second would read it, and the step that each comes from.
    known = {inputs[int(x.value)].broadcast(shape): x.args[0] for x in steps if x.op == "store"}
    known[first.output.broadcast(shape)] = len(steps) - 1
    written = {view.buffer for view in known}
    if len(inputs) + len(loaded) > _MOST_OPERANDS or any(
        view.buffer in written and view not in known for view in loaded
    ):
        return None
    own_reads = sum(view.buffer is first.output.buffer for view in loaded)
    if first.output.buffer.kind != "arena" or reads[first.output.buffer] > own_reads:
        steps.append(Step("store", (len(steps) - 1,), len(inputs)))
        inputs.append(first.output)
    numbers: list[int] = []
    for step in b.epilogue:
        if step.op == "input" and (view := loaded[int(step.value)]) in known:
            numbers.append(known[view])
            continue
        if step.op == "input":
            step = step._replace(value=len(inputs))
            inputs.append(view)
        numbers.append(len(steps))
        steps.append(step._replace(args=tuple(numbers[arg] for arg in step.args)))
    if numbers[-1] != len(steps) - 1:  # The second only copies.
        steps.append(Step("cast", (numbers[-1],), dtype=steps[numbers[-1]].dtype))
    kernel = replace(
        b,
        inputs=tuple(view.operand for view in inputs),
        output=output.operand,
        attrs=tuple(sorted((dict(b.attrs) | dict(a.attrs)).items())),
        epilogue=tuple(steps),
    )
    return KernelCall(kernel, tuple(inputs), output)
