"""PyTorch's modules and exported programs as ONNX files, by its own exporter."""
