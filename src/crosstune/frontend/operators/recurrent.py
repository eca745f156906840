"""LSTM, GRU and RNN, unrolled. The inputs of all steps are projected in one product."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from crosstune.frontend.limits import check_nodes
from crosstune.frontend.operators.call import Call, Converter
from crosstune.frontend.operators.movement import checked_lengths
from crosstune.frontend.operators.tensor import Tensor, apply, clip, constant, stack, where

Activation = Callable[[Tensor], Tensor]
Step = Callable[[Tensor, Sequence[Tensor]], Sequence[Tensor]]  # From a projected input and states.

_NODES_PER_STEP = 20
# The defaults of alpha and beta, for those that take them.
_ACTIVATIONS: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"), ()),
    **{"LeakyRelu": (0.01,), "ThresholdedRelu": (1.0,), "Elu": (1.0,)},
    **{"HardSigmoid": (0.2, 0.5), "Affine": (1.0, 0.0), "ScaledTanh": (1.0, 1.0)},
}


class _Direction(NamedTuple):
    recurrent: Tensor  # Hidden units by gates.
    input_bias: Tensor
    recurrent_bias: Tensor
    peepholes: Tensor | None
    activations: Sequence[Activation]
    clipped: Activation


def _activations(c: Call, usual: Sequence[str]) -> Iterator[Activation]:
    given = [iter(c.attr(f"activation_{name}", ())) for name in ("alpha", "beta")]
    names = {name.lower(): name for name in _ACTIVATIONS}
    for text in [name.decode() for name in c.attr("activations", ())] or usual:
        name = names[text.lower()]
        numbers = [next(own, x) for own, x in zip(given, _ACTIVATIONS[name], strict=False)]
        yield partial(_activate, c, name, numbers)


def _activate(c: Call, name: str, numbers: Sequence[float], x: Tensor) -> Tensor:
    if name == "Affine":
        return x * numbers[0] + numbers[1]
    if name == "ScaledTanh":
        return apply("tanh", x * numbers[1]) * numbers[0]
    return c.onnx(name, x, **dict(zip(("alpha", "beta"), numbers, strict=False)))


def _rnn(c: Call, d: _Direction) -> tuple[Tensor, Step]:
    def step(x: Tensor, states: Sequence[Tensor]) -> Sequence[Tensor]:
        return [d.activations[0](d.clipped(states[0] @ d.recurrent + x))]

    return d.input_bias + d.recurrent_bias, step


def _gru(c: Call, d: _Direction) -> tuple[Tensor, Step]:
    (f, g), size = d.activations, d.recurrent.shape[0]
    gates, rest = range(2 * size), range(2 * size, 3 * size)
    weights, biases = ([x.slice(-1, part) for part in (gates, rest)] for x in (d[0], d[2]))

    def step(x: Tensor, states: Sequence[Tensor]) -> Sequence[Tensor]:
        (h,) = states
        update, reset = f(d.clipped(h @ weights[0] + biases[0] + x.slice(1, gates))).split(2, 1)
        if c.attr("linear_before_reset"):
            carried = (h @ weights[1] + biases[1]) * reset
        else:
            carried = (h * reset) @ weights[1] + biases[1]
        return [g(d.clipped(carried + x.slice(1, rest))) * (1 - update) + update * h]

    return d.input_bias, step


def _lstm(c: Call, d: _Direction) -> tuple[Tensor, Step]:
    f, g, squash = d.activations
    peepholes = d.peepholes.split(3, 0) if d.peepholes else ()

    def gate(number: int, x: Tensor, cell: Tensor) -> Tensor:
        return f(d.clipped(x + cell * peepholes[number] if peepholes else x))

    def step(x: Tensor, states: Sequence[Tensor]) -> Sequence[Tensor]:
        h, cell = states
        enter, leave, keep, new = (h @ d.recurrent + x).split(4, 1)
        enter = gate(0, enter, cell)
        keep = 1 - enter if c.attr("input_forget") else gate(2, keep, cell)
        cell = keep * cell + enter * g(d.clipped(new))
        return [gate(1, leave, cell) * squash(cell), cell]

    return d.input_bias + d.recurrent_bias, step


def _unrolled(
    cell: Callable[[Call, _Direction], tuple[Tensor, Step]], usual: Sequence[str], c: Call
) -> list[Tensor]:
    batch_first, limit, lengths = c.attr("layout", 0), c.attr("clip"), c.optional(4)
    x = c[0].move(0, 1) if batch_first else c[0]
    (steps, batch, _), (ways, gates, size) = x.shape, c[2].shape
    check_nodes(steps * ways * _NODES_PER_STEP)
    lengths = lengths and checked_lengths(lengths, steps)
    zero = constant(0, x.dtype)
    biases = (c.optional(3) or zero.broadcast(ways, 2 * gates)).unstack(0)
    peepholes = [None] * ways if c.optional(7) is None else c[7].unstack(0)
    starts = [
        start.unstack(batch_first) if start else [zero.broadcast(batch, size)] * ways
        for start in map(c.optional, (5, 6) if cell is _lstm else (5,))
    ]
    activations, histories, ends = list(_activations(c, list(usual) * ways)), [], []

    def clipped(value: Tensor) -> Tensor:
        return value if limit is None else clip(value, -limit, limit)

    for way, (weights, recurrent) in enumerate(zip(c[1].unstack(0), c[2].unstack(0), strict=True)):
        own = activations[way * len(usual) : (way + 1) * len(usual)]
        input_bias, recurrent_bias = biases[way].split(2, 0)
        parts = recurrent.transpose(1, 0), input_bias, recurrent_bias, peepholes[way]
        bias, step = cell(c, _Direction(*parts, own, clipped))
        projected = (x @ weights.transpose(1, 0) + bias).unstack(0)
        states: Sequence[Tensor] = [start[way] for start in starts]
        history = {}
        for t in range(steps)[:: -1 if way or c.attr("direction") == "reverse" else 1]:
            new = step(projected[t], states)
            history[t] = new[0]
            if lengths:
                live = lengths.reshape(batch, 1) > t
                history[t] = where(live, new[0], 0)
                new = [where(live, *pair) for pair in zip(new, states, strict=True)]
            states = new
        histories.append(stack([history[t] for t in range(steps)], 0))
        ends.append([where(lengths.reshape(batch, 1) > 0, s, 0) if lengths else s for s in states])
    history_of_all = stack(histories, 1)
    return [
        history_of_all.move(2, 0) if batch_first else history_of_all,
        *(stack(parts, batch_first) for parts in zip(*ends, strict=True)),
    ]


CONVERTERS: dict[str, Converter] = {
    "RNN": partial(_unrolled, _rnn, ("Tanh",)),
    "GRU": partial(_unrolled, _gru, ("Sigmoid", "Tanh")),
    "LSTM": partial(_unrolled, _lstm, ("Sigmoid", "Tanh", "Tanh")),
}
