"""What several commands share."""

from __future__ import annotations

import dataclasses
import json
from typing import Annotated, Any

import typer

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]
OutFile = Annotated[str, typer.Option("-o", "--out", metavar="FILE", help="The file to write.")]
Seed = Annotated[int, typer.Option(min=0, help="It fixes the result.")]


def print_json(result: Any) -> None:
    def plain(value: Any) -> Any:
        return dataclasses.asdict(value) if hasattr(value, "__dataclass_fields__") else str(value)

    print(json.dumps(result, default=plain))
