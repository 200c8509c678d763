"""What autograd and the operators need from Recurra's kernels, on the CPU or on a GPU."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from recurra.stack.schedule import Extent
from recurra.torch.execution import gpu, native
from recurra.torch.execution.checks import ArgumentError
from recurra.torch.execution.stack import Stack, Timing


class Kernels(Protocol):
    def tape_size(self, stack: Stack, x: Tensor, extent: Extent | int) -> int:
        """The elements that a call needs, or that so many steps of all rows do."""

    def new_tape(self, stack: Stack, x: Tensor, size: int) -> Tensor: ...

    def forward(
        self,
        stack: Stack,
        extent: Extent,
        timing: Timing,
        operands: Sequence[Tensor],
        tape: Tensor | None = None,
    ) -> list[Tensor]: ...

    def backward(
        self,
        stack: Stack,
        extent: Extent,
        timing: Timing,
        operands: Sequence[Tensor],
        tape: Tensor,
        cotangents: Sequence[Tensor | None],
        needed: tuple[bool, ...],
    ) -> list[Tensor | None]:
        """The gradient of each needed operand. An absent cotangent is zero."""


def kernels_of(stack: Stack) -> Kernels:
    if stack.device == "cuda":
        return gpu
    return native


def tape_for(stack: Stack, x: Tensor, extent: Extent) -> Tensor:
    kernels = kernels_of(stack)
    return kernels.new_tape(stack, x, kernels.tape_size(stack, x, extent))


def check_tape(stack: Stack, x: Tensor, tape: Tensor, extent: Extent) -> None:
    size = kernels_of(stack).tape_size(stack, x, extent)
    if tape.dim() != 1 or tape.numel() < size or tape.dtype is not stack.dtype:
        raise ArgumentError(
            f"the tape is {tape.dtype} {tuple(tape.shape)}; expected {stack.dtype} ({size},)"
        )
    if tape.device != x.device:
        raise ArgumentError(f"the tape has device {tape.device}, but input has {x.device}")
