"""The sizes that a language model's step meets, and how often."""

from __future__ import annotations

from collections.abc import Sequence

from crosstune.frontend.ranges import Extent, Point, Ranges
from crosstune.graph.decoder.step import Step
from crosstune.kernel.types import Shape

_USUAL_PAST, _LATE = 256, 0.9  # Tokens, and a share of the context.
_PROMPT_WEIGHT = 0.1  # A whole step of a prompt takes as long as some twenty of one token.


class StepRanges(Ranges):
    @staticmethod
    def for_step(step: Step, caches: Sequence[Shape]) -> StepRanges:
        dims: list[tuple[Extent, ...]] = [("tokens",), ("tokens",), ("first",), ("kept",)]
        return StepRanges(("tokens", "first", "kept"), step.values, (*dims, *caches))

    @property
    def typical(self) -> Point:
        return 0, min(_USUAL_PAST, len(self.values[1]) // 2), 0

    @property
    def workload(self) -> dict[Point, float]:
        late = 0, int(_LATE * (len(self.values[1]) - 1)), 0
        prompt = len(self.values[0]) - 1, 0, 0
        return {late: 0.5, self.typical: 0.5, prompt: _PROMPT_WEIGHT}

    def spread(self, count: int) -> list[Point]:
        """Half are single tokens, and few keep more logits than the last token's."""
        points = enumerate(super().spread(count))
        varied = [
            (tokens * (n % 2), past, kept * (n % 10 == 1)) for n, (tokens, past, kept) in points
        ]
        return [*varied, *list(self.workload) * (count // 10)]
