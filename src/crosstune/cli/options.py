"""What several commands share."""

from __future__ import annotations

import dataclasses
import json
from typing import Annotated, Any

import typer

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]


def print_json(result: Any) -> None:
    def plain(value: Any) -> Any:
        return dataclasses.asdict(value) if hasattr(value, "__dataclass_fields__") else str(value)

    print(json.dumps(result, default=plain))
