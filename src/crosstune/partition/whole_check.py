"""Compares the outputs of a model in parts with those that it has when ONNX Runtime runs each part.

That each native part is right does not make the whole right. Errors add up, and a later part may
magnify them. Both sides open the same graphs anew, so they draw the same random numbers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from crosstune.arrays import Array
from crosstune.check import accuracy
from crosstune.errors import UsageError
from crosstune.partition.checking import as_array, difference
from crosstune.partition.feeds import Feed
from crosstune.partition.layout import Layout
from crosstune.partition.pieces import Piece
from crosstune.partition.writer import Natives
from crosstune.runtime.loading import load
from crosstune.runtime.parts import Part

_Run = Callable[[Feed], list[Any]]

_NUDGE, _NUDGED_RUNS = 1e-5, 4  # Of a value. It is about what a long sum's order does to it.


def errors_in_parts(
    layout: Layout, pieces: Sequence[Piece], natives: Natives, groups: Sequence[Sequence[Feed]]
) -> list[float]:
    """Returns the worst output's relative error on each group of feeds."""
    ours, theirs = _opened(layout, pieces, natives), _opened(layout, pieces, {})
    source, errors = layout.whole.source, []
    for feeds in groups:
        expected = [list(map(as_array, theirs(feed))) for feed in feeds]
        try:
            actual = [list(map(as_array, ours(feed))) for feed in feeds]
        except UsageError:  # A later part refuses what ours gave.
            errors.append(np.inf)
            continue
        errors.append(max(accuracy.errors_on(source, feeds, actual, expected), default=0.0))
    return errors


def is_wrong_in_parts(
    layout: Layout, pieces: Sequence[Piece], natives: Natives, feed: Feed
) -> bool:
    """Returns whether an output lies outside float32's tolerance, and not just at a tie.

    At a tie, ONNX Runtime's own output moves too, once the native parts' results move by a few
    last places.
    """
    names, expected = layout.whole.source.output_names, _opened(layout, pieces, {})(feed)

    def differing(run: _Run) -> set[str]:
        outputs = zip(names, run(feed), expected, strict=True)
        return {name for name, ours, theirs in outputs if difference(name, ours, theirs)}

    wrong = differing(_opened(layout, pieces, natives))
    for seed in range(_NUDGED_RUNS):
        if wrong:
            wrong -= differing(_opened(layout, pieces, {}, np.random.default_rng(seed)))
    return bool(wrong)


def _opened(
    layout: Layout,
    pieces: Sequence[Piece],
    natives: Natives,
    nudging: np.random.Generator | None = None,
) -> _Run:
    """Returns a function that runs the model. ONNX Runtime runs the pieces that `natives` lacks."""
    parts = []
    for piece, file in zip(pieces, layout.files(pieces), strict=True):
        found = natives.get(piece.nodes) if piece.is_native else None
        native = load(found.draft.path, threads=layout.threads) if found else None
        parts.append(Part(file.inputs, file.outputs, native, file.runner(layout.threads, False)))

    def run(feed: Feed) -> list[Any]:
        values = dict(feed)
        for piece, part in zip(pieces, parts, strict=True):
            outputs = part.run({name: values[name] for name in part.inputs})
            if nudging and piece.is_native:
                outputs = [_nudged(output, nudging) for output in outputs]
            values.update(zip(part.outputs, outputs, strict=True))
        return [values[name] for name in layout.whole.source.output_names]

    return run


def _nudged(values: Array, rng: np.random.Generator) -> Array:
    """Whole numbers stay as they are, since a program can and should give those exactly."""
    if values.dtype.kind != "f":
        return values
    moved = values * (1 + _NUDGE * rng.uniform(-1, 1, values.shape))
    return np.where(values == np.rint(values), values, moved).astype(values.dtype)
