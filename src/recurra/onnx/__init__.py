"""Recurra for ONNX models: `InferenceSession`, as in onnxruntime, and `backend`, as in onnx.

Each is imported on first use: a session never needs `onnx`, which is slow to import.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from recurra.onnx import backend
    from recurra.onnx.session import InferenceSession

__all__ = ["InferenceSession", "backend"]


def __getattr__(name: str) -> Any:
    if name == "backend":
        return import_module("recurra.onnx.backend")
    if name == "InferenceSession":
        return import_module("recurra.onnx.session").InferenceSession
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
