"""The first code to run at the far end of ssh. It installs an agent, and then becomes it.

It travels as text, and must get as far as its greeting in any Python 3.
"""

import importlib
import io
import json
import os
import platform
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

GREETING = b"crosstune agent: "


def _has_numpy() -> bool:
    """Not by importing it, which would leave an old one loaded."""
    try:
        version = importlib.import_module("importlib.metadata").version("numpy")
    except ImportError:
        return False
    return int(version.split(".")[0]) >= 2


def _install(name: str, archive: bytes) -> None:
    """In one step, since another run may be doing the same."""
    draft = Path(tempfile.mkdtemp(dir="."))
    try:
        zipfile.ZipFile(io.BytesIO(archive)).extractall(str(draft))
        draft.rename(name)
    except OSError:
        if not Path(name).exists():
            raise
    finally:
        shutil.rmtree(str(draft), ignore_errors=True)


def main() -> None:
    order = json.loads(sys.stdin.buffer.readline().decode())
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "crosstune", "agent")
    folder = Path(order["folder"] or usual).expanduser()
    folder.mkdir(0o700, parents=True, exist_ok=True)
    os.chdir(str(folder))
    names = {"agent": order["agent"]}
    if not _has_numpy():
        names["numpy"] = "-".join(["numpy", str(sys.implementation.cache_tag), platform.machine()])
    needs = [part for part in names if not Path(names[part]).exists()]
    facts = {"python": sys.version_info[:2], "architecture": platform.machine(), "needs": needs}
    facts["libc"] = platform.libc_ver()
    sys.stdout.buffer.write(b"\n" + GREETING + json.dumps(facts).encode() + b"\n")
    sys.stdout.buffer.flush()
    for part in needs:
        _install(names[part], sys.stdin.buffer.read(int(sys.stdin.buffer.readline())))
    # Relative, because workers get them in a list that a colon in the folder's name would split.
    sys.path[:0] = names.values()
    importlib.import_module("crosstune.sites.wire").serve()


if __name__ == "__main__":
    main()
