"""A bundle's `__main__`. It finds NumPy, and must get as far as its refusals in any Python 3."""

import importlib
import io
import sys
import tempfile
import zipfile
from pathlib import Path


def _has_numpy() -> bool:
    try:
        return int(importlib.import_module("importlib.metadata").version("numpy")[0]) >= 2
    except ImportError:
        return False


def main() -> None:
    if tuple(sys.version_info) < (3, 11):
        sys.exit("This bundle needs Python 3.11 or later.")
    bundle, python = Path(__file__).parent, sys.version_info[:2]
    with tempfile.TemporaryDirectory() as packages:
        if not _has_numpy():
            with zipfile.ZipFile(str(bundle)) as archive:
                tag = "-cp" + "".join(map(str, python)) + "-"
                wheels = [x for x in archive.namelist() if x.endswith(".whl") and tag in x]
                if not wheels:
                    option = "--python " + ".".join(map(str, python))
                    sys.exit("This Python has no NumPy 2. Make the bundle with " + option + ".")
                zipfile.ZipFile(io.BytesIO(archive.read(wheels[0]))).extractall(packages)
            sys.path.insert(0, packages)
        importlib.import_module("crosstune.sites.offline").main(bundle)


if __name__ == "__main__":
    main()
