"""Writes artifacts that are not published yet, and runs them wherever the device is."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any

from crosstune.compiler.assemble import Variant, write_artifact
from crosstune.destination import Destination
from crosstune.kernel.types import Kernel
from crosstune.measure.agent import Feed, ModelRun, run_once
from crosstune.records.types import Candidate, Device
from crosstune.runtime.model import Model, load
from crosstune.search.initialisers import by_estimate
from crosstune.sites.placement import Placement
from crosstune.sites.runner import LiveRunner
from crosstune.space.candidates import Space

# The sketches that round differently enough to carry a sensitive model out of tolerance.
LESS_EXACT = ("winograd",)

Winners = Mapping[Kernel, Candidate]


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
            model = load(f"/proc/self/fd/{draft.fileno()}", threads=self.place.device.threads)
            return model, (run_once(model, feed) for feed in feeds)
        draft.seek(0)
        return None, self.runner.run_model(draft.read(), feeds, timing_s)

    def run_untuned(
        self, variant: Variant, feeds: Sequence[Feed], known: Winners
    ) -> Iterator[ModelRun]:
        """Kernels that have no `known` winner get the estimate's choice."""
        device = self.place.device
        winners = {k: known.get(k) or _first_choice(k, device) for k in variant.network.kernels}
        with self.written([variant], winners) as draft:
            yield from self.run(draft, feeds)[1]


@functools.lru_cache(maxsize=1 << 10)
def _first_choice(kernel: Kernel, device: Device) -> Candidate:
    return next(c for c in by_estimate(Space(kernel, device)) if c.sketch not in LESS_EXACT)
