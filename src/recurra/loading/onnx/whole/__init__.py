"""Translates a whole ONNX model, at fixed shapes, into the graph of steps with axes."""
