"""A command's wall-clock time, which Ctrl-C ends early."""

from __future__ import annotations

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real

from crosstune.errors import UsageError


def _is_positive(value: object) -> bool:
    return isinstance(value, Real) and 0 < float(value) < math.inf


class Budget:
    def __init__(self, seconds: float, started: float) -> None:
        """`started` and `deadline` are readings of `time.monotonic()`."""
        if not _is_positive(seconds):
            raise UsageError(f"The budget must be a positive number of seconds: {seconds!r}.")
        self.seconds, self.deadline = seconds, started + seconds
        self.interrupted, self._abort_from = False, 0.0

    def remaining_s(self) -> float:
        return self.deadline - time.monotonic()

    def elapsed_s(self) -> float:
        return self.seconds - self.remaining_s()

    def was_interrupted(self) -> bool:
        return self.interrupted

    def spent(self, but_s: float = 0.0) -> bool:
        """Whether to stop, if `but_s` are needed for what follows."""
        return self.interrupted or self.remaining_s() < but_s

    @contextmanager
    def deferring_interrupt(self) -> Iterator[None]:
        """The first Ctrl-C spends the budget, and a second one ends the command."""
        before = signal.getsignal(signal.SIGINT)
        if threading.current_thread() is not threading.main_thread() or before is None:
            yield
            return

        def note(*_: object) -> None:
            if self.interrupted and time.monotonic() > self._abort_from:
                raise KeyboardInterrupt
            # A wrapper such as `timeout` may pass on a signal that this process also got itself.
            self.interrupted, self._abort_from = True, time.monotonic() + 0.2

        signal.signal(signal.SIGINT, note)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, before)
