"""Benchmarks. Run them from the repository root, through `make` or `python -m`."""
