"""ONNX Runtime, which reports on its use unless a variable forbids that before it is imported."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

__all__ = ["onnxruntime"]
