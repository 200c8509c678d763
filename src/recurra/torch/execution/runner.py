"""Runs a checked, time-major call on Recurra's kernels, on any device. Autograd sees none of it."""

from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor
from torch._C._profiler import _RecordFunctionFast as profiled

from recurra.backends.interface import Program
from recurra.stack.schedule import RESET, TAPE, Extent, Schedule
from recurra.torch.execution import cpu, gpu
from recurra.torch.execution.call import LayerCall
from recurra.torch.execution.errors import ArgumentError
from recurra.torch.execution.stack import Shape, Stack

Arrays = dict[str, Any]


class TensorMemory(Protocol):
    """How one type of device lends its tensors to a `Program`. See `cpu` and `gpu`."""

    def program(self, stack: Stack, schedule: Schedule, x: Tensor) -> Program: ...

    def readable(self, name: str, tensor: Tensor) -> Any:
        """The tensor's values as an array for the program."""

    def writable(self, tensor: Tensor) -> Any:
        """A contiguous tensor as an array for the program to write."""

    def weight(self, stack: Stack, name: str, tensor: Tensor) -> Any: ...

    def new(self, like: Tensor, shape: Shape, zeroed: bool = False) -> tuple[Tensor, Any]:
        """A fresh tensor, and the array through which the program writes it."""

    def new_tape(self, stack: Stack, x: Tensor, size: int) -> Tensor: ...

    def launch(
        self, program: Program, call: LayerCall, buffers: Arrays, weights: Arrays, gradients: Arrays
    ) -> None: ...


_MEMORIES: dict[str, TensorMemory] = {"cpu": cpu, "cuda": gpu}


def forward(call: LayerCall, tape: Tensor | None = None) -> list[Tensor]:
    """The call's results. With a `tape`, it also records what `backward` needs."""
    stack, operands, memory = call.stack, call.operands, _MEMORIES[call.stack.device]
    assert call.extent
    with profiled(stack.label):
        buffers, results = {}, []
        for k, port in stack.buffer_operands[: len(operands) - len(stack.weight_names)]:
            buffers[port] = memory.readable(port, operands[k])
        shapes = call.result_shapes(call.extent.batch)
        for port, shape in zip(stack.result_ports, shapes, strict=True):
            result, buffers[port] = memory.new(operands[0], shape)
            results.append(result)
        _run(call, stack.schedule if tape is None else stack.taping_schedule, tape, buffers, {})
    return results


def backward(
    call: LayerCall, tape: Tensor, cotangents: Sequence[Tensor | None], needed: tuple[bool, ...]
) -> list[Tensor | None]:
    """The gradient of each needed operand. An absent cotangent is zero."""
    stack, x, memory = call.stack, call.x, _MEMORIES[call.stack.device]
    assert call.extent
    with profiled(f"{stack.label}_backward"):
        buffers: Arrays = {}
        for k, (port, cotangent) in enumerate(zip(stack.cotangent_ports, cotangents, strict=True)):
            if cotangent is None and stack.is_per_step(k):
                shape = call.result_shapes(call.extent.batch)[k]
                cotangent = x.new_zeros(shape[-1]).expand(shape)
            if cotangent is not None:
                buffers[port] = memory.readable(port, cotangent)
        results: list[Tensor | None] = [None] * len(needed)
        gradients: Arrays = {}
        for k, need in enumerate(needed):
            if need:
                port, added_to, is_weight = stack.gradient_targets[k]
                arrays = gradients if is_weight else buffers
                results[k], arrays[port] = memory.new(x, tuple(call.operands[k].shape), added_to)
        _run(call, stack.backward_schedule(needed), tape, buffers, gradients)
    return results


def tape_size(call: LayerCall, extent: Extent) -> int:
    """The number of elements in the call's tape."""
    stack = call.stack
    return _MEMORIES[stack.device].program(stack, stack.taping_schedule, call.x).tape_size(extent)


def new_tape(call: LayerCall, size: int | None = None) -> Tensor:
    """An uninitialised tape of `size` elements, or else of just what the call needs."""
    assert call.extent
    size = tape_size(call, call.extent) if size is None else size
    return _MEMORIES[call.stack.device].new_tape(call.stack, call.x, size)


def check_tape(call: LayerCall, tape: Tensor) -> None:
    assert call.extent
    size, dtype = tape_size(call, call.extent), call.stack.dtype
    if tape.dim() != 1 or tape.numel() < size or tape.dtype is not dtype:
        raise ArgumentError(
            f"the tape is {tape.dtype} {tuple(tape.shape)}; expected {dtype} ({size},)"
        )
    if tape.device != call.x.device:
        raise ArgumentError(f"the tape has device {tape.device}, but input has {call.x.device}")


def _run(
    call: LayerCall, schedule: Schedule, tape: Tensor | None, buffers: Arrays, gradients: Arrays
) -> None:
    stack, memory = call.stack, _MEMORIES[call.stack.device]
    weights = {
        name: memory.weight(stack, name, call.operands[k])
        for k, name in enumerate(stack.weight_names, stack.first_weight)
    }
    if tape is not None:
        buffers[TAPE] = memory.writable(tape.contiguous())
    if call.reset is not None:
        buffers[RESET] = memory.readable(RESET, call.reset)[..., None]
    memory.launch(memory.program(stack, schedule, call.x), call, buffers, weights, gradients)
