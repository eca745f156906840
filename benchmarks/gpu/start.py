"""python3 check.py OUT, in the folder that `make gpu-check` prepares."""

from pathlib import Path

if __name__ == "__main__":
    from benchmarks.gpu.check import main

    main(Path(__file__).resolve().parent)
