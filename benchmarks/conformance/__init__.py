"""ONNX's own node tests, through `tune --trials 0` and `run`."""
