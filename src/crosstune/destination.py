"""An output file: checked before any work is done, and replaced in one step at the end."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from crosstune.errors import UsageError
from crosstune.files import replacing


class Destination:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._real = Path(os.path.realpath(path))  # A link is written through, not replaced.
        with self._explained():
            if os.fspath(path).endswith("/") or (self._real.exists() and not self._real.is_file()):
                raise UsageError(f"{path}: it is not a regular file. Name a file to write.")
            if self._real.exists() and not os.access(self._real, os.W_OK):
                raise PermissionError(0, "it is read-only")
        with self.draft():
            pass

    def exists(self) -> bool:
        return self._real.exists()

    def refuse_if_same(self, source: Path, what: str) -> None:
        """Links are followed, and neither file has to exist yet."""
        is_same = self._real == Path(os.path.realpath(source))
        with suppress(OSError):
            is_same = self._real.samefile(source)
        if is_same:
            raise UsageError(f"{self.path}: it is {what} itself. Name another file.")

    def refuse_if_inside(self, folder: Path, what: str) -> None:
        if self._real.is_relative_to(os.path.realpath(folder)):
            raise UsageError(f"{self.path}: it is a file of {what} itself. Name another file.")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UsageError(
                f"{self.path}: it cannot be written ({error.strerror}). Name a file in a "
                "folder that exists, is writable and has free space."
            ) from None

    @contextmanager
    def draft(self) -> Iterator[IO[bytes]]:
        """A file beside OUT with no name, of which a killed run leaves nothing."""
        with self._explained(), tempfile.TemporaryFile(dir=self._real.parent) as file:
            yield file

    def write(self, content: bytes) -> None:
        with self._explained(), replacing(self._real) as file:
            file.write(content)

    def published(self) -> IO[bytes]:
        return self._real.open("rb")

    def publish(self, draft: IO[bytes]) -> None:
        draft.seek(0)
        with replacing(self._real) as file:
            shutil.copyfileobj(draft, file, 1 << 22)


class Withheld(Destination):
    """It keeps what is published for as long as `stack` lasts, and leaves the file as it is."""

    def __init__(self, whole: Destination, stack: ExitStack) -> None:
        super().__init__(whole.path)
        self._stack = stack

    def publish(self, draft: IO[bytes]) -> None:
        draft.flush()
        kept = self._stack.enter_context(os.fdopen(os.dup(draft.fileno()), "rb"))
        self.kept = Path(f"/proc/self/fd/{kept.fileno()}")

    def published(self) -> IO[bytes]:
        return self.kept.open("rb")
