"""A whole ONNX model as one C function."""
