"""What an agent is made of: some of crosstune's own files, and NumPy where that is missing."""

from __future__ import annotations

import io
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from crosstune.errors import RemoteError

OLDEST_PYTHON = (3, 11)

_PACKAGE = Path(__file__).parents[1]
_PARTS = (
    "*.py",
    *(f"{name}/**/*.py" for name in ("kernel", "measure", "records", "runtime", "sites", "space")),
)
_OLDEST_GLIBC = 17  # Of the manylinux wheels.


def agent_files() -> Iterator[tuple[zipfile.ZipInfo, bytes]]:
    """With no dates, so that the same files make the same archive."""
    for path in sorted(path for pattern in _PARTS for path in _PACKAGE.glob(pattern)):
        info = zipfile.ZipInfo(f"crosstune/{path.relative_to(_PACKAGE)}")
        info.compress_type = zipfile.ZIP_DEFLATED
        yield info, path.read_bytes()


@cache
def agent_archive() -> bytes:
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for member in agent_files():
            archive.writestr(*member)
    return file.getvalue()


def numpy_wheel(python: str, architecture: str, glibc: int = 28) -> tuple[str, bytes]:
    """Its file's name and content, by pip. `glibc` is that library's minor version."""
    tags = ["2014", *(f"_2_{minor}" for minor in range(_OLDEST_GLIBC, glibc + 1))]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "pip", "download", "--only-binary=:all:", "--no-deps"]
        command += [f"--platform=manylinux{tag}_{architecture}" for tag in tags]
        command += [f"--python-version={python}", f"--dest={folder}", "numpy>=2"]
        done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        if done.returncode:
            reason = (done.stderr.strip().splitlines() or ["no reason is given"])[-1]
            raise RemoteError(
                f"pip cannot fetch NumPy for Python {python} on {architecture} ({reason}). "
                "Install NumPy 2 on that machine."
            )
        (wheel,) = Path(folder).iterdir()
        return wheel.name, wheel.read_bytes()
