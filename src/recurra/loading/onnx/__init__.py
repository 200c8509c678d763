"""Reads ONNX files: their protocol buffers, graphs, constants and recurrent nodes."""
