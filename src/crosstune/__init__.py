"""Tunes a trained network into a checked native model."""

__version__ = "0.1.0"
