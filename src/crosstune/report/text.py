"""Makes a path, or a name from a model or a log, safe to show."""

import re
from typing import TextIO

# Control characters, the separators of lines and paragraphs, the marks that turn the direction of
# all that follows, and the surrogates that stand for a file name's invalid bytes.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, kept: str = "") -> str:
    """Escapes what could command a terminal, as in `\\x1b`, but for the characters in `kept`.

    Joiners and spaces of every width are text, and stay as they are.
    """
    return _UNSAFE.sub(lambda x: x[0] if x[0] in kept else ascii(x[0])[1:-1], text)


def print_line(text: str, file: TextIO | None = None) -> None:
    print(printable(text), file=file, flush=True)
