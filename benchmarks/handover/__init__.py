"""Models that are refused natively or have no ONNX export, whole, beside ONNX Runtime."""
