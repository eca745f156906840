"""Loads and runs an artifact, with NumPy alone.

These files are also the package `crosstune_runtime`, so they import by relative names.
"""
