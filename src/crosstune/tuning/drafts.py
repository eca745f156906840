"""Writes artifacts that are not published yet, and runs them wherever the device is."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

from crosstune.compiler.assemble import Variant, write_artifact
from crosstune.destination import Destination
from crosstune.frontend.ranges import Point
from crosstune.kernel.types import Kernel
from crosstune.measure.agent import Feed, ModelRun, run_once
from crosstune.measure.race import race
from crosstune.records.types import Device
from crosstune.runtime.loading import load
from crosstune.runtime.model import Model
from crosstune.search.initialisers import by_estimate
from crosstune.search.ranged import for_any_size
from crosstune.sites.placement import Placement
from crosstune.sites.runner import LiveRunner
from crosstune.space.candidates import Space
from crosstune.space.dispatch import Choice

# The sketches that round differently enough to carry a sensitive model out of tolerance.
LESS_EXACT = ("winograd",)

Winners = Mapping[Kernel, Choice]


class Build(NamedTuple):
    variants: Sequence[Variant]
    winners: Winners


@dataclass(frozen=True)
class Drafts:
    place: Placement
    runner: LiveRunner
    destination: Destination

    @contextlib.contextmanager
    def written(
        self, variants: Sequence[Variant], winners: Winners, *about: Any
    ) -> Iterator[IO[bytes]]:
        """`about` are the last arguments of `write_artifact`."""
        objects = self.runner.objects(winners)
        with self.destination.draft() as draft:
            write_artifact(draft, variants, self.place.device, winners, objects, *about)
            draft.flush()
            yield draft

    def run(
        self, draft: IO[bytes], feeds: Sequence[Feed], timing_s: float | None = None
    ) -> tuple[Model | None, Iterable[ModelRun]]:
        if self.place.is_local:
            model = self._loaded(draft)
            return model, (run_once(model, feed, timing_s) for feed in feeds)
        draft.seek(0)
        return None, self.runner.run_model(draft.read(), feeds, timing_s)

    def race(self, old: Build, new: Build, feeds: Sequence[Feed], seconds: float) -> float:
        """The new build's speed over the old one's."""
        with self.written(*old) as first, self.written(*new) as second:
            if self.place.is_local:
                return race([self._loaded(first), self._loaded(second)], feeds, seconds)
            first.seek(0)
            second.seek(0)
            return self.runner.race_models([first.read(), second.read()], feeds, seconds)

    def _loaded(self, draft: IO[bytes]) -> Model:
        return load(f"/proc/self/fd/{draft.fileno()}", threads=self.place.device.threads)

    def run_untuned(
        self, variant: Variant, feeds: Sequence[Feed], known: Winners
    ) -> Iterator[ModelRun]:
        """Kernels that have no `known` winner get the estimate's choice."""
        at = self.place.device, ranges.typical if (ranges := variant.source.ranges) else ()
        winners = {k: known.get(k) or _first_choice(k, *at) for k in variant.network.kernels}
        with self.written([variant], winners) as draft:
            yield from self.run(draft, feeds)[1]


@functools.lru_cache(maxsize=1 << 10)
def _first_choice(kernel: Kernel, device: Device, typical: Point) -> Choice:
    best = next(
        x for x in by_estimate(Space(kernel.at(typical), device)) if x.sketch not in LESS_EXACT
    )
    return for_any_size(kernel, device, best) if kernel.is_ranged else best
