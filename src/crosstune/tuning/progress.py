"""What a tuning run tells whoever is watching."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from crosstune.kernel.types import Kernel


@dataclass(frozen=True)
class KernelProgress:
    kernel: Kernel
    calls: float
    trials: int
    best_s: float | None
    sketch: str


@dataclass(frozen=True)
class Progress:
    stage: str
    remaining_s: float
    trials: int = 0
    kernels: tuple[KernelProgress, ...] = ()

    @property
    def latency_s(self) -> float:
        """The sum over the kernels measured so far."""
        return sum(k.calls * k.best_s for k in self.kernels if k.best_s)


# Called between timings, never during one.
Observer = Callable[[Progress], None]
