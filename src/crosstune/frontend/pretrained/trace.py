"""What is kept beside an export about the trace that made it."""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple

from crosstune.frontend.export_cache import exports_folder

_FILE = "trace.json"


class TracedSizes(NamedTuple):
    """A trace follows one way through the model's code, which other sizes may leave."""

    sizes: dict[str, int]  # That it was made at, by the names of the axes that vary.
    # For each test of a size on that way: the axis, and the sizes that take the other way.
    branches: list[tuple[str, list[int]]]

    def write(self, export: Path) -> None:
        export.with_name(_FILE).write_text(json.dumps(self._asdict()), "utf-8")

    @staticmethod
    def read(export: Path) -> TracedSizes | None:
        """Returns None for an ONNX file that is not our export."""
        path = export.with_name(_FILE)
        is_ours = export.is_relative_to(exports_folder()) and path.exists()
        return TracedSizes(**json.loads(path.read_bytes())) if is_ours else None
