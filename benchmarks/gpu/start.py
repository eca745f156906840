"""python3 check.py OUT, in the folder that `make gpu-check` prepares."""

import importlib.util
import sys
import tempfile
import zipfile
from pathlib import Path

if __name__ == "__main__":
    folder = Path(__file__).resolve().parent
    with tempfile.TemporaryDirectory() as packages:
        if not importlib.util.find_spec("numpy"):
            for wheel in folder.glob("numpy-*.whl"):
                zipfile.ZipFile(wheel).extractall(packages)
            sys.path.append(packages)
        from benchmarks.gpu.check import main

        main(folder)
