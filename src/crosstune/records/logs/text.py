"""A log's lines, whatever its compression and encoding."""

from __future__ import annotations

import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Generator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, NamedTuple, cast

_LONGEST_LINE = 1 << 24  # In characters. It bounds the memory that one line can take.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # Before UTF-16's, with which it starts.
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class Line(NamedTuple):
    number: int
    text: str
    fault: str = ""  # Why the text cannot be trusted.


def _encoding(head: bytes) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if head[:2].count(0) == 1:  # A log starts with an ASCII character.
        return "utf-16-le" if head[0] else "utf-16-be"
    return "utf-8"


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
            head = data.read(4)
            data.seek(0)
            text = files.enter_context(io.TextIOWrapper(data, _encoding(head), "replace"))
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
