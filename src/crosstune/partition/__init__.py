"""Cuts a model that cannot be compiled whole into native parts and parts for ONNX Runtime."""
