"""The two ways to run a call under `torch.vmap`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from recurra.torch.execution.call import AUXILIARY
from recurra.torch.execution.stack import Stack

Axes = Sequence[int | None]  # of each argument, the axis that is mapped over


def looped(
    function: Callable[..., Sequence[Tensor]], size: int, axes: Axes, arguments: Sequence[Any]
) -> list[Tensor]:
    """One call for each sample. The results are mapped over their first axis."""
    pairs = list(zip(arguments, axes, strict=True))
    samples = [
        function(*(value if axis is None else value.select(axis, k) for value, axis in pairs))
        for k in range(size)
    ]
    return [torch.stack(each) for each in zip(*samples, strict=True)]


def can_fold(stack: Stack, axes: Axes) -> bool:
    """Rows share their weights, and the masks of dropout depend on the row."""
    weights = axes[AUXILIARY:][stack.first_weight : stack.first_state]
    return not stack.packed and not stack.random and all(axis is None for axis in weights)


def folded(
    function: Callable[..., Sequence[Tensor]],
    stack: Stack,
    size: int,
    axes: Axes,
    arguments: Sequence[Any],
) -> list[Tensor]:
    """One call, with the samples as more rows. `arguments` are the call's tensors."""
    first_weight = AUXILIARY + stack.first_weight
    merged = list(arguments)
    for k, (value, axis) in enumerate(zip(arguments, axes, strict=True)):
        if value is not None and not 0 <= k - first_weight < len(stack.weight_names):
            value, rows = value.expand(size, *value.shape) if axis is None else value, min(k, 1)
            merged[k] = value.movedim(axis or 0, rows).flatten(rows, rows + 1)
    return [torch.unflatten(result, 1, (size, -1)).movedim(1, 0) for result in function(*merged)]
