"""Times a model's pieces together, to see which native ones pay for their crossings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from crosstune.measure.compare import compare
from crosstune.partition.feeds import Feed
from crosstune.partition.graph_files import GraphFile
from crosstune.partition.layout import Layout
from crosstune.partition.pieces import Piece, handed_over
from crosstune.partition.whole_check import Natives
from crosstune.runtime.loading import load
from crosstune.runtime.parts import Part, Pipeline

SLOWER = "it was no faster natively, with the crossings counted"
_ROUNDS = 7


def faster_pieces(
    layout: Layout, pieces: list[Piece], natives: Natives, seconds: float
) -> list[Piece]:
    """From the smallest on, each races with its neighbours against one graph of all three."""
    contenders = sorted((x for x in pieces if x.is_native), key=layout.time_s)
    (values,) = layout.reached(pieces, layout.trace.feeds[:1]) if contenders else ({},)
    for piece in contenders:
        without = handed_over(pieces, piece, SLOWER)
        calls = {
            name: _changed_parts(layout, own, other, natives, values)
            for name, own, other in (("with", pieces, without), ("without", without, pieces))
        }
        race = compare(calls, _ROUNDS, seconds / len(contenders), until_steady=True)
        if race.speedup("with", "without") <= 1:
            pieces = without
    return pieces


def _changed_parts(
    layout: Layout, own: Sequence[Piece], other: Sequence[Piece], natives: Natives, values: Feed
) -> Callable[[], object]:
    """A run of the pieces that the other cut does not have. It has been made once."""
    pairs = zip(own, layout.files(own), strict=True)
    parts = [_part(layout, x, file, natives, len(own) == 1) for x, file in pairs if x not in other]
    call = partial(Pipeline(parts).run, values)
    call()
    return call


def _part(layout: Layout, piece: Piece, file: GraphFile, natives: Natives, is_alone: bool) -> Part:
    native = load(natives[piece.nodes].path, threads=layout.threads) if piece.is_native else None
    graph = file.runner(layout.threads_for(piece, is_alone), is_alone)
    return Part(file.inputs, file.outputs, native, graph)


def time_shares(layout: Layout, pieces: Sequence[Piece], natives: Natives) -> list[float]:
    """Of a run on the first feed."""
    pairs = zip(pieces, layout.files(pieces), strict=True)
    pipeline = Pipeline([_part(layout, x, file, natives, False) for x, file in pairs])
    times_s = pipeline.part_times_s(layout.trace.feeds[0], 0.5)
    return [time_s / sum(times_s) for time_s in times_s]
