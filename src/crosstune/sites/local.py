"""This machine, whose agent needs no transport."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from crosstune.measure.agent import Agent
from crosstune.measure.host import Machine
from crosstune.sites.site import OneAgent


class LocalSite(OneAgent):
    def __init__(self, with_gpu: bool = False) -> None:
        # Another run here would disturb the timings with its builds anyway.
        self._agent, self._with_gpu = Agent(takes_turns=False), with_gpu

    def machines(self) -> list[Machine]:
        return [self._agent.describe(self._with_gpu)]

    def call(self, method: str, arguments: Sequence[Any]) -> Any:
        return getattr(self._agent, method)(*arguments)

    def close(self) -> None:
        self._agent.close()
