"""A log's lines, whatever its compression and encoding."""

from __future__ import annotations

import gzip
import io
import json
import lzma
import zlib
from collections.abc import Generator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, NamedTuple, cast

_LONGEST_LINE = 1 << 24  # In characters. It bounds the memory that one line can take.


class Line(NamedTuple):
    number: int
    text: str
    fault: str = ""  # Why the text cannot be trusted.


def content_lines(path: Path) -> Generator[Line, None, None]:
    """Streams the lines that are neither blank nor comments."""
    number = 0
    with ExitStack() as files:
        data: IO[bytes] = files.enter_context(path.open("rb"))
        magic = data.read(6)
        data.seek(0)
        if magic.startswith(b"\x1f\x8b"):
            data = cast(IO[bytes], files.enter_context(gzip.open(data)))
        elif magic == b"\xfd7zXZ\0":
            data = files.enter_context(lzma.open(data))
        try:
            encoding = json.detect_encoding(data.read(4))  # Each line of a log is JSON.
            data.seek(0)
            text = files.enter_context(io.TextIOWrapper(data, encoding, "replace"))
            while raw := text.readline(_LONGEST_LINE):
                number += 1
                # Joined files have byte order marks in the middle, and DOS ends a file in ^Z.
                line = raw.strip().lstrip("\ufeff").rstrip("\x1a").strip()
                fault = "it is not valid text" if "\ufffd" in line else ""
                while len(raw) == _LONGEST_LINE and not raw.endswith("\n"):
                    raw, fault = text.readline(_LONGEST_LINE), "it is too long"
                if line and not line.startswith(("#", "//")):
                    yield Line(number, line, fault)
        except (EOFError, lzma.LZMAError, zlib.error, gzip.BadGzipFile):
            yield Line(number + 1, "", "the compressed data is cut off or damaged from here")
