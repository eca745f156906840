"""What every transport offers."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from crosstune.compiler.builders import Builders, LocalBuilders
from crosstune.measure.host import Machine
from crosstune.records.types import Device


class Site(Protocol):
    def machines(self) -> Sequence[Machine]:
        """One for each agent, and at least one."""
        ...

    def builders(self, device: Device) -> Builders:
        return LocalBuilders(device)

    def ask(
        self, device: Device, method: str, jobs: Sequence[Sequence[Any]], stop: Callable[[], bool]
    ) -> Iterator[Any]:
        """Calls an `Agent` of that device with each job's arguments, and answers in their order."""
        ...

    def close(self) -> None:
        """It may be called twice."""


class OneAgent(Site):
    """A site of one machine."""

    @abstractmethod
    def call(self, method: str, arguments: Sequence[Any]) -> Any: ...

    def ask(
        self, device: Device, method: str, jobs: Sequence[Sequence[Any]], stop: Callable[[], bool]
    ) -> Iterator[Any]:
        for job in jobs:
            if stop():
                return
            yield self.call(method, job)
