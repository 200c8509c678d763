"""Whether PyTorch lets a CPU call round its products' operands, and what it would do so with."""

import functools

import torch
from torch import Tensor

from recurra.backends.cpu import hardware
from recurra.backends.dispatch.request import Rounding

_INSTRUCTION = hardware.bfloat16_instruction()
_SETTINGS = {"bf16": "medium", "tf32": "high"}  # as `set_float32_matmul_precision` leaves them


def allowed(x: Tensor, autocast: torch.dtype | None) -> Rounding | None:
    """For a call with input `x`. The global setting counts only where it does for PyTorch."""
    casts = (dtype := autocast or x.dtype) is torch.bfloat16
    if not ((casts or _INSTRUCTION) and x.is_cpu):
        return None
    setting = "bf16" if casts else torch._C._get_fp32_precision_getter("mkldnn", "matmul")
    if setting not in _SETTINGS or not (casts or dtype is torch.float32):
        return None
    stock = _stock() if torch._C._get_mkldnn_enabled() else ""
    return Rounding(_SETTINGS[setting], casts, stock, _ours())


@functools.cache
def _stock() -> str:
    """A build may lack oneDNN, and `ONEDNN_MAX_CPU_ISA` may hold it back."""
    usable = _INSTRUCTION and torch._C._has_mkldnn and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return _INSTRUCTION if usable else ""


@functools.cache
def _ours() -> str:
    return "" if hardware.obstacle() else hardware.host().isa.bfloat16_dot
