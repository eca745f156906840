"""This machine, whose agent needs no transport."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from crosstune.measure.agent import Agent
from crosstune.measure.host import Machine
from crosstune.measure.sites.site import Site
from crosstune.records.types import Device


class LocalSite(Site):
    def __init__(self, with_gpu: bool = False) -> None:
        # Another run here would disturb the timings with its builds anyway.
        self._agent, self._with_gpu = Agent(takes_turns=False), with_gpu

    def machines(self) -> list[Machine]:
        return [self._agent.describe(self._with_gpu)]

    def ask(
        self, device: Device, method: str, jobs: Sequence[Sequence[Any]], stop: Callable[[], bool]
    ) -> Iterator[Any]:
        for job in jobs:
            if stop():
                return
            yield getattr(self._agent, method)(*job)

    def close(self) -> None:
        self._agent.close()
