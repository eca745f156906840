"""A repository's safetensors model, as `transformers` runs it and as an ONNX export."""
