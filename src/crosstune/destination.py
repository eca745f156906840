"""An output file: checked before any work is done, and replaced in one step at the end."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from crosstune.errors import UsageError
from crosstune.files import replacing


class Destination:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._real = Path(os.path.realpath(path))  # A link is written through, not replaced.
        with self.explained():
            if os.fspath(path).endswith("/") or (self._real.exists() and not self._real.is_file()):
                raise UsageError(f"{path}: it is not a regular file. Name a file to write.")
            if self._real.exists() and not os.access(self._real, os.W_OK):
                raise PermissionError(0, "it is read-only")
            self.new_draft().close()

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
    def explained(self) -> Iterator[None]:
        """Turns a failure to write beside OUT into an error that says what to do."""
        try:
            yield
        except OSError as error:
            raise UsageError(
                f"{self.path}: it cannot be written ({error.strerror}). Name a file in a "
                "folder that exists, is writable and has free space."
            ) from None

    def new_draft(self) -> IO[bytes]:
        """Returns a file beside OUT with no name, of which a killed run leaves nothing."""
        return tempfile.TemporaryFile(dir=self._real.parent)

    @contextmanager
    def replaced(self) -> Iterator[IO[bytes]]:
        """Yields a file that takes OUT's place once it is whole."""
        with self.explained(), replacing(self._real) as file:
            yield file

    @contextmanager
    def draft(self) -> Iterator[IO[bytes]]:
        """Yields a file with no name for slow work, which takes OUT's place at the end."""
        with self.explained(), self.new_draft() as draft:
            yield draft
            draft.seek(0)
            with self.replaced() as file:
                shutil.copyfileobj(draft, file, 1 << 22)

    def write(self, content: bytes) -> None:
        with self.replaced() as file:
            file.write(content)
