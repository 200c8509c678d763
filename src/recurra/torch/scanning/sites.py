"""Looks up the Python stack to see whose code has called an operator."""

import os
import sys
from typing import Any

import torch

import recurra.base
from recurra.torch.scanning.recording import Site

_TORCH = os.path.dirname(torch.__file__) + os.sep
_RECURRA = os.path.dirname(recurra.base.__path__[0]) + os.sep
_LIBRARIES = _TORCH, _RECURRA
_CHECKERS = _TORCH + "distributions", os.path.join(_TORCH, "nn", "functional.py")


def users_site() -> Site | None:
    """The innermost line being run that is neither PyTorch's nor ours."""
    frame: Any = sys._getframe(2)
    while frame and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno) if frame else None


def in_an_argument_check() -> bool:
    """Whether the caller is a part of PyTorch that reads a boolean only to validate arguments."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_filename.startswith(_RECURRA):
        frame = frame.f_back
    return frame.f_code.co_filename.startswith(_CHECKERS)
