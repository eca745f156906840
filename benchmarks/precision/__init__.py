"""int8 and bfloat16 on a CPU, beside ONNX Runtime and OpenVINO at those precisions."""
