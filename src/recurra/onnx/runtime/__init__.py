"""Runs our kernels inside ONNX Runtime, as custom operators in a rewritten model."""
