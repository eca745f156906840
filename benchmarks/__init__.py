"""Benchmarks. Run them from the repository root, through `make` or `python -m`."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
