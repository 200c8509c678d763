"""Makes `torch.compile` trace our layers, and leaves its treatment of stock layers as it is."""

from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.builder import VariableBuilder
from torch.nn.utils.rnn import PackedSequence

from recurra.torch.execution import choice, context
from recurra.torch.execution.stack import stack_of


def admit(kind: type) -> None:
    """Lets Dynamo trace `kind`, although it refuses every subclass of a stock recurrent layer.

    Its own switch, `allow_rnn`, holds for all layers, and stock ones compile badly under it.
    """
    wrap_module = VariableBuilder.wrap_module

    def admitting(self: VariableBuilder, value: torch.nn.Module) -> Any:
        if not isinstance(value, kind):
            return wrap_module(self, value)
        with torch._dynamo.config.patch(allow_rnn=True):
            return wrap_module(self, value)

    VariableBuilder.wrap_module = admitting  # type: ignore[method-assign]


def breaks_graph(
    description: str, training: bool, input: Any, lengths: Any, reset: Any, all_states: bool
) -> bool:
    """While Dynamo traces: whether the call should run `outside` the graph, as a stock one does.

    It should where PyTorch runs it, unless the user has asked for one graph.
    """
    packed = isinstance(input, PackedSequence)
    x = input.data if packed else input
    if not isinstance(x, torch.Tensor):
        return False
    stack = description, training, all_states, x.dtype is torch.float64, packed
    given = lengths is not None, reset is not None
    breaks: bool = _breaks_graph(stack, x.device.type, x.device.index, x.dtype, given)
    return breaks


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _breaks_graph(stack: tuple[Any, ...], device: str, index: int | None, *call: Any) -> bool:
    place = device, index or 0, device == "cuda" and context.allows_tf32()
    return not must_trace() and not choice.compiles_to_kernels(stack_of(*stack), place, *call)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def must_trace() -> bool:
    """While Dynamo traces: whether the user has asked for one graph."""
    tracer = InstructionTranslator.current_tx()
    return bool(tracer.one_graph or tracer.export or tracer.error_on_graph_break)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def outside(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    return function(*arguments, **options)
