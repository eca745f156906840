"""The rounds of a tensor-core kernel: later tiles are copied while the present ones are used."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from crosstune.space.gpu.writer import CodeWriter

Fill = Callable[[str, str], None]  # From a round's number, and the byte where its stage starts.


class Pipeline(NamedTuple):
    rounds: int
    stages: int
    stage_bytes: int
    lag: int = 0  # Rounds for which a stage is still read after its own.

    @property
    def ahead(self) -> int:
        """The rounds that are copied before the first is used."""
        return self.rounds if self.stages >= self.rounds else self.stages - 1 - self.lag

    @property
    def size_bytes(self) -> int:
        return min(self.stages, self.rounds) * self.stage_bytes

    def start(self, s: CodeWriter, fill: Fill, closes: bool = True) -> None:
        """Without `closes`, these copies join the group that is closed next."""
        with s.loop("early", self.ahead, 1 if self.ahead > 2 else 0):
            fill("early", f"early * {self.stage_bytes}")
            if closes:
                s.add("CLOSE_GROUP();")

    def await_round(self, s: CodeWriter) -> None:
        s.add(f"AWAIT_COPIES({self.ahead - 1});")

    def stage(self, number: str) -> str:
        """The byte where that round's stage starts."""
        return f"({number}) % {self.stages} * {self.stage_bytes}"

    def refill(self, s: CodeWriter, fill: Fill) -> None:
        """Once in each `round`, after its barrier."""
        if self.ahead < self.rounds:
            later = f"round + {self.ahead}"
            with s.when(f"{later} < {self.rounds}"):
                fill(f"({later})", s.let("unsigned", self.stage(later), "filling"))
        s.add("CLOSE_GROUP();")
