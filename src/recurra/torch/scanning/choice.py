"""Says when PyTorch's own loop is faster than the compiled one.

That happens only with large matrices. The kernel packs them at each call, which a few steps do not
repay, and its threads divide rows, where PyTorch's also divide a matrix.
"""

import functools

import torch

from recurra.graph.axes.recurrence import Recurrence
from recurra.graph.operations import Op
from recurra.torch.scanning.plan import Plan
from recurra.torch.scanning.recording import Unsupported

_LARGE = 1 << 18  # weights in all
# Nanoseconds for one weight, as measured on Zen 3 with AVX2.
_PACKING, _GRADIENT_AT_EACH_STEP = 1.2, 0.6
_OUR_READ, _OUR_PRODUCT, _STOCK_READ, _STOCK_PRODUCT = 1 / 12, 1 / 45, 1 / 7, 1 / 33
_OPERATION = 1500  # nanoseconds of the Python loop, for each node
_READING_THREADS = 4  # more do not read memory faster


class LoopIsFaster(Unsupported):
    """It is logged, and is no cause for a warning."""


def check_gain(plan: Plan, steps: int) -> None:
    if (weights := _weights(plan.recurrence)) < _LARGE:
        return
    threads, passes = torch.get_num_threads(), 3 if torch.is_grad_enabled() else 1
    ours = _PACKING + steps * max(_OUR_READ, -(-plan.rows // threads) * _OUR_PRODUCT)
    stock = max(_STOCK_READ / min(threads, _READING_THREADS), plan.rows * _STOCK_PRODUCT / threads)
    stock += _OPERATION * len(plan.recurrence.nodes) / weights
    stock += (passes > 1) * _GRADIENT_AT_EACH_STEP / passes / min(threads, _READING_THREADS)
    if steps * stock < ours:
        raise LoopIsFaster(f"has {weights:,} weights, for {steps} steps of {plan.rows} row(s)")


@functools.lru_cache(maxsize=256)
def _weights(recurrence: Recurrence) -> int:
    tables = {node.args[0] for node in recurrence.nodes if node.op is Op.TAKE}
    shared = (node for node in recurrence.leaves.values() if node.op is Op.VECTOR)
    return sum(node.width for node in shared if len(node.shape) > 1 and node not in tables)
