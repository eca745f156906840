"""Makes a path, or a name from a model or a log, safe to show."""

from typing import TextIO


def printable(text: str, kept: str = "") -> str:
    """Control characters, which could steer a terminal, become escapes such as `\\x1b`."""
    return "".join(x if x.isprintable() or x in kept else ascii(x)[1:-1] for x in text)


def print_line(text: str, file: TextIO | None = None) -> None:
    print(printable(text), file=file, flush=True)
