"""Times a model's pieces together, to see which native ones pay for their crossings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from crosstune.measure.compare import compare
from crosstune.partition.feeds import Feed
from crosstune.partition.graph_files import GraphFile
from crosstune.partition.layout import Layout
from crosstune.partition.pieces import Piece
from crosstune.partition.writer import Natives
from crosstune.runtime.loading import load
from crosstune.runtime.parts import Part, Pipeline

_ROUNDS = 7


def race_of(
    layout: Layout,
    pieces: Sequence[Piece],
    without: Sequence[Piece],
    natives: Natives,
    values: Feed,
    seconds: float,
) -> Callable[[], float]:
    """Returns a race, which gives the speed of the cut `without` a native piece over that with it.

    Only the pieces in which the cuts differ run, on the `values` that reach them.
    """
    calls = {}
    for name, cut, other in (("with", pieces, without), ("without", without, pieces)):
        pairs = zip(cut, layout.files(cut), strict=True)
        parts = [
            _part(layout, x, file, natives, len(cut) == 1) for x, file in pairs if x not in other
        ]
        calls[name] = partial(Pipeline(parts).run, values)
        calls[name]()
    return lambda: compare(calls, _ROUNDS, seconds, until_steady=True).speedup("without", "with")


def _part(layout: Layout, piece: Piece, file: GraphFile, natives: Natives, is_alone: bool) -> Part:
    native = None
    if piece.is_native:
        native = load(natives[piece.nodes].draft.path, threads=layout.threads)
    graph = file.runner(layout.threads_for(piece, is_alone), is_alone)
    return Part(file.inputs, file.outputs, native, graph)


def time_shares(layout: Layout, pieces: Sequence[Piece], natives: Natives) -> list[float]:
    """Returns each piece's share of a run on the first feed."""
    pairs = zip(pieces, layout.files(pieces), strict=True)
    pipeline = Pipeline([_part(layout, x, file, natives, False) for x, file in pairs])
    times_s = pipeline.part_times_s(layout.trace.feeds[0], 0.5)
    return [time_s / sum(times_s) for time_s in times_s]
