"""When PyTorch's bfloat16 products beat Recurra's kernels on the CPU.

On AMX, PyTorch's fused LSTM was measured at 1.4 to 3.2 times the speed of our float32 kernels,
from 1.6 million multiply-adds a step upwards. The other limits are estimates from those figures.
"""

import math

from recurra.backends.dispatch import vendor
from recurra.backends.dispatch.request import Request, Tensors

LEAST_ROWS = 8  # with fewer, both wait for the weights, and PyTorch's steps cost more
_LEAST_CALL_WORK = 16_000_000  # multiply-adds; PyTorch first casts and reorders every weight
# Multiply-adds in one step of one layer. Vector instructions at most double float32's rate.
_LEAST_STEP_WORK = {"amx": 1_000_000, "vdpbf16ps": 4_000_000, "bfdot": 4_000_000}
_UNFUSED = 8  # times as many, where a step is a dozen of PyTorch's operations


def advantage(request: Request, tensors: Tensors) -> str | None:
    """Why PyTorch's operators are the faster, for a call that they can run."""
    rounding, spec, (steps, rows) = tensors.rounding, tensors.spec, request.size or (0, 0)
    if not rounding or not rounding.stock or rounding.precision != "medium":
        return None
    if rows < LEAST_ROWS or "lengths" in tensors.arguments:
        return None
    if rounding.ours == rounding.stock and steps > 1:  # one step cannot pay for our packing
        return None
    plain = "packed" not in tensors.arguments and not tensors.single_step
    fused = plain and vendor.mode(spec) == "LSTM" and spec.state_sizes[0] == spec.hidden_size
    # A permission alone reaches only PyTorch's plain products, and not through vdpbf16ps.
    if not rounding.casts and (fused or rounding.stock == "vdpbf16ps"):
        return None
    if fused and rounding.stock == "bfdot":  # oneDNN's LSTM has bfloat16 products only on x86-64
        return None
    work = rows * sum(math.prod(p.shape) for p in spec.parameters.values() if len(p.shape) == 2)
    least = _LEAST_STEP_WORK[rounding.stock] * (1 if fused else _UNFUSED)
    if work < least * spec.num_layers * spec.directions or steps * work < _LEAST_CALL_WORK:
        return None
    return f"PyTorch's bfloat16 products ({rounding.stock}) are the faster for a call of this size"
