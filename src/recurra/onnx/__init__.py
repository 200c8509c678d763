"""Recurra for ONNX models: `InferenceSession`, as in onnxruntime; `backend`, as in onnx; `save`.

Each is imported on first use: a session never needs `onnx`, which is slow to import.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from recurra.onnx import backend
    from recurra.onnx.session import InferenceSession
    from recurra.onnx.writing import save

__all__ = ["InferenceSession", "backend", "save"]
_MODULES = {"InferenceSession": "session", "backend": "backend", "save": "writing"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = import_module(f"{__name__}.{_MODULES[name]}")
    return module if name == "backend" else getattr(module, name)
