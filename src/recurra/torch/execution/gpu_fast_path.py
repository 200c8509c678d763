"""Fast path for plain CUDA tensors, with or without gradients.

The general route's Python would take longer than a small layer's kernels. Here all that follows
from the input's shape is worked out once. A call that is in any way unusual or wrong gets no
results, and is left to that route.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, is_grad_enabled, strided
from torch._C._functorch import is_legacy_batchedtensor
from torch._C._profiler import _RecordFunctionFast as profiled
from torch.cuda import _DeviceGuard as current_device

from recurra.backends.dispatch import gpu
from recurra.backends.dispatch.request import precision
from recurra.backends.interface import CannotRun
from recurra.stack.schedule import TAPE, Extent, Schedule
from recurra.torch.execution import choice, context, derivatives
from recurra.torch.execution.call import LayerCall
from recurra.torch.execution.context import PLAIN, never_traced
from recurra.torch.execution.gpu import TensorDevice
from recurra.torch.execution.stack import Shape, Stack, stack_of

if TYPE_CHECKING:
    from recurra.backends.cuda.program import BoundRun, CudaProgram


@never_traced
def sequence(
    description: str,
    training: bool,
    batch_first: bool,
    x: Tensor,
    weights: Sequence[Tensor],
    states: Sequence[Tensor],
) -> Sequence[Tensor]:
    """The output and the final states of a layer. Call it only where `context.on_gpu` holds."""
    operands = [x, *weights, *states]
    if choice.listener.get() is not None or not PLAIN.issuperset(map(type, operands)):
        return ()
    x, *_ = operands = context.unwrapped(operands)
    recording = is_grad_enabled() and not torch.is_inference_mode_enabled()
    gradients = recording and any(tensor.requires_grad for tensor in operands)
    stack = stack_of(description, training, False, False, False)
    facts = x.shape, batch_first, x.dtype, x.device, context.allows_tf32(), len(operands), gradients
    if (layer := _prepared(stack, *facts)) is None or x.layout is not strided:
        return ()
    # With frozen weights a stock layer lets the caller change x, so the general route copies it.
    if gradients and not (weights and weights[0].requires_grad and weights[-1].requires_grad):
        return ()
    operands[0] = (x.transpose(0, 1) if batch_first else x).contiguous()
    if not layer.takes(operands, layer.operand_shapes):
        return ()
    results = _apply(layer, *operands) if gradients else layer.forward(operands)
    return [results[0].transpose(0, 1), *results[1:]] if batch_first else results


@functools.lru_cache(maxsize=1024)
def _prepared(
    stack: Stack,
    shape: Shape,
    batch_first: bool,
    dtype: torch.dtype,
    place: torch.device,
    tf32: bool,
    operands: int,
    gradients: bool,
) -> _SizedLayer | None:
    if len(shape) != 3 or 0 in shape or stack.random or stack.first_weight > 1:
        return None
    if operands not in (stack.first_state, len(stack.operand_ports)):
        return None
    if dtype not in (torch.float16, torch.bfloat16, torch.float32):
        return None
    size = shape[bool(batch_first)], shape[not batch_first]
    try:
        chosen = choice.ask(stack, ("cuda", place.index or 0, tf32), dtype, size, gradients)
    except CannotRun:
        return None
    if chosen.backend != "cuda":
        return None
    return _SizedLayer(stack.on_gpu, Extent(*size), dtype, place, tf32, gradients)


class _SizedLayer:
    """A layer at one size, dtype and device. Its operands are time-major."""

    def __init__(
        self,
        stack: Stack,
        extent: Extent,
        dtype: torch.dtype,
        place: torch.device,
        tf32: bool,
        gradients: bool,
    ) -> None:
        self.stack, self.extent, self.dtype, self.place = stack, extent, dtype, place
        self._precision = precision(context.dtype_name(dtype), tf32)
        self._device = TensorDevice(gpu.launcher(place.index or 0), place)
        self._ordinal = -1 if place.index is None else place.index
        self._bound: dict[tuple[object, ...], BoundRun] = {}
        steps, batch = extent[:2]
        x = torch.empty(steps, batch, stack.spec.input_size, device="meta")
        self.result_shapes = LayerCall(stack, [x]).result_shapes(batch)
        self.operand_shapes = [x.shape, *stack.weight_shapes, *self.result_shapes[1:]]
        self.tape_size = self._program(stack.taping_schedule).tape_size(extent) if gradients else 0
        self._backward_label = f"{stack.label}_backward"

    def takes(self, tensors: Sequence[Tensor], shapes: Sequence[Shape]) -> bool:
        """Whether the kernels can use these plain tensors as they are."""
        dtype, place = self.dtype, self.place
        for tensor, shape in zip(tensors, shapes, strict=False):
            if not (
                tensor.dtype is dtype
                and tensor.layout is strided
                and tensor.device == place
                and tensor.shape == shape
                and tensor.is_contiguous()
                and not tensor.is_neg()
                and tensor.data_ptr()
            ):
                return False
        return True

    def takes_tape(self, tape: Tensor) -> bool:
        return (
            tape.dtype is torch.float32
            and tape.device == self.place
            and tape.shape == (self.tape_size,)
            and tape.is_contiguous()
            and bool(tape.data_ptr())
        )

    def forward(self, operands: Sequence[Tensor], tape: Tensor | None = None) -> list[Tensor]:
        stack = self.stack
        with profiled(stack.label):
            results = list(map(operands[0].new_empty, self.result_shapes))
            arrays = dict(zip(stack.operand_ports, operands, strict=False))
            arrays.update(zip(stack.result_ports, results, strict=True))
            if tape is None:
                self._run(stack.schedule, arrays, {})
            else:
                arrays[TAPE] = tape
                self._run(stack.taping_schedule, arrays, {})
        return results

    def backward(
        self,
        operands: Sequence[Tensor],
        tape: Tensor,
        cotangents: dict[str, Tensor],
        needed: tuple[bool, ...],
    ) -> list[Tensor | None]:
        """The gradient of each needed operand. `cotangents` are by their ports."""
        stack = self.stack
        gradients: dict[str, Tensor] = {}
        with profiled(self._backward_label):
            arrays = dict(zip(stack.weight_names, operands[1:], strict=False), **cotangents)
            arrays[TAPE] = tape
            results: list[Tensor | None] = [None] * len(needed)
            for k in itertools.compress(range(len(needed)), needed):
                port, _, is_weight = stack.gradient_targets[k]
                results[k] = gradient = torch.empty_like(operands[k])
                (gradients if is_weight else arrays)[port] = gradient
            if gradients:
                torch._foreach_zero_(list(gradients.values()))  # in one launch
            self._run(stack.backward_schedule(needed), arrays, gradients)
        return results

    def _program(self, schedule: Schedule) -> CudaProgram:
        return gpu.program(schedule, self._precision, max(self._ordinal, 0), self.stack.algorithm)

    def _run(
        self, schedule: Schedule, arrays: dict[str, Tensor], gradients: dict[str, Tensor]
    ) -> None:
        """`arrays` has both the buffers and the weights."""
        steps, batch = self.extent[:2]
        if (run := self._bound.get(key := (schedule, *arrays))) is None:
            weights = {name: arrays[name] for name in self.stack.weight_names}
            run = self._bound[key] = self._program(schedule).bind(batch, arrays, weights)
        with current_device(self._ordinal):
            run(self._device, steps, batch, steps * batch, arrays, arrays, gradients)


class Recurra(torch.autograd.Function):
    """The autograd node. A backward pass that is unusual is the general node's."""

    @staticmethod
    def forward(ctx: Any, layer: _SizedLayer, *operands: Tensor) -> tuple[Tensor, ...]:
        tape = operands[0].new_empty(layer.tape_size, dtype=torch.float32)
        ctx.layer = layer
        ctx.save_for_backward(tape, *operands)
        ctx.set_materialize_grads(False)
        return tuple(layer.forward(operands, tape))

    @staticmethod
    @never_traced
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        layer: _SizedLayer = ctx.layer
        tape, *operands = ctx.saved_tensors  # hooks may unpack them only once
        # Hooks on saved tensors, and `weight.data = ...`, can have changed what was checked.
        if (
            context.eager((tape, *operands, *cotangents))
            and not is_grad_enabled()
            and (given := _usual_cotangents(layer, context.unwrapped(cotangents)))
            and layer.takes(operands, layer.operand_shapes)
            and layer.takes_tape(tape)
        ):
            return None, *layer.backward(operands, tape, given, ctx.needs_input_grad[1:])
        call = LayerCall(layer.stack, operands, extent=layer.extent)
        return None, *derivatives.eager_gradients(ctx, call, tape, cotangents)


def _usual_cotangents(layer: _SizedLayer, cotangents: Sequence[Tensor | None]) -> dict[str, Tensor]:
    """Those that are present, by their ports, or nothing if any is unusual."""
    given, stack = {}, layer.stack
    for port, shape, each in zip(
        stack.cotangent_ports, layer.result_shapes, cotangents, strict=True
    ):
        if each is not None:
            if each.layout is not strided or is_legacy_batchedtensor(each):
                return {}
            given[port] = each = each.contiguous()
            if not layer.takes((each,), (shape,)):
                return {}
        elif not given:  # the output's cannot be absent
            given[port] = torch.zeros(shape, dtype=layer.dtype, device=layer.place)
    return given


# `Function.apply` without its Python, which is all for `torch.func`
_apply: Callable[..., Sequence[Tensor]] = super(torch.autograd.Function, Recurra).apply
