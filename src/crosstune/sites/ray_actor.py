"""What runs in a Ray actor: an agent, and build workers where the node has a code generator."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from importlib.metadata import PackageNotFoundError
from typing import Any

from crosstune.compiler.backends import BACKENDS
from crosstune.compiler.builders import LocalBuilders
from crosstune.errors import CrosstuneError
from crosstune.measure.agent import Agent
from crosstune.records.types import Choice, Device, Failure


class NodeAgent(Agent):
    def call(self, method: str, *arguments: Any) -> tuple[str, Any]:
        """Ray fetches a stored object only if it is an argument of its own."""
        return self.answer(method, arguments)

    def start_builders(self, device: Device, cores: int, versions: Mapping[str, str]) -> bool:
        """False if its code would not be that of the machine that asks."""
        try:
            # A GPU's generic kernels need TVM as well.
            BACKENDS["cpu"].versions()
            if BACKENDS[device.kind].versions() != versions:
                return False
        except (PackageNotFoundError, CrosstuneError):
            return False
        self._builders = LocalBuilders(device, cores)
        return True

    def wait_for_builders(self) -> None:
        self._builders.wait_until_ready()

    def build(self, programs: Sequence[Choice]) -> list[bytes | Failure]:
        """In their order: a kernel that holds a NaN would not equal its own copy."""
        built = dict(self._builders.build(programs, lambda: False))
        return [built[program] for program in programs]
