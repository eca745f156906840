"""What several commands share."""

from __future__ import annotations

import dataclasses
import json
import time
from pathlib import Path
from typing import Annotated, Any

import typer

STARTED = time.monotonic()  # A budget counts from here.

Artifact = Annotated[Path, typer.Argument(metavar="OUT", help="A file that `tune` wrote.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]
OutFile = Annotated[str, typer.Option("-o", "--out", metavar="FILE", help="The file to write.")]
Seed = Annotated[int, typer.Option(min=0, help="It fixes the result.")]
Budget = Annotated[
    str, typer.Option(metavar="TIME", help="Time for the whole command: 90, 90s, 5m or 1h.")
]
Shapes = Annotated[
    list[str] | None, typer.Option(metavar="NAME=1x128", help="Fix a dynamic input's shape.")
]
RunShapes = Annotated[
    list[str] | None, typer.Option(metavar="NAME=1x128", help="The sizes to run it at.")
]
Threads = Annotated[int | None, typer.Option(help="Default: the usable cores.")]
Target = Annotated[
    str | None,
    typer.Option(help="Such as x86-64-v3, x86-64-v4+vnni, aarch64 or cuda. Default: the CPU's."),
]
Targets = Annotated[
    str | None,
    typer.Option(
        "--target", help="Such as x86-64-v4+vnni, aarch64, cuda, or x86-64-v3,x86-64-v4 for both."
    ),
]
Precision = Annotated[
    str | None,
    typer.Option(metavar="TYPE", help="The lowest: int4, int8, bfloat16, float16 or tf32."),
]
On = Annotated[
    str | None,
    typer.Option(metavar="PLACE", help="Where to measure: local, ssh://HOST or ray://HOST:PORT."),
]
StoredDevice = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Build for a device whose records are in the store."),
]
Learn = Annotated[bool, typer.Option(help="Teach what is measured to your knowledge base.")]


def print_json(result: Any) -> None:
    def plain(value: Any) -> Any:
        return dataclasses.asdict(value) if hasattr(value, "__dataclass_fields__") else str(value)

    print(json.dumps(result, default=plain))
