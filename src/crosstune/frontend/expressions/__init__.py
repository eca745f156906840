"""TVM's tensor expressions as ONNX models, so that the sketches can take them."""
