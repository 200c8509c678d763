"""The cell's graph as plain PyTorch operations, in a Python loop over the steps.

It is slow, but it runs on any device and PyTorch can differentiate it any number of times.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from recurra.graph import noise
from recurra.graph.axes_rewrite import weight_port
from recurra.graph.axes_step import RESET, AxesStep, noise_port
from recurra.graph.nodes import OpNode, dependents, ordered
from recurra.graph.operations import Op
from recurra.graph.step import Y
from recurra.graph.trace import Trace, X
from recurra.stack.schedule import Pass
from recurra.stack.spec import noisy_trace
from recurra.torch.execution import torch_axes, torch_nodes
from recurra.torch.execution.call import LayerCall


def run(call: LayerCall) -> list[Tensor]:
    if call.batch_sizes is not None:
        return _run_packed(call, call.batch_sizes)
    stack, spec, (sequences, weights, states) = call.stack, call.stack.spec, call.split()
    inputs = dict(zip(stack.sequence_ports, sequences, strict=True))
    named = dict(zip(stack.weight_names, weights, strict=True))
    x, live = inputs[X], None
    if stack.has_axes and not states:
        states = stack.initial_states(x, x.shape[1])
    if call.lengths is not None:
        steps = torch.arange(x.shape[0], device=x.device)
        live = (steps[:, None] < call.lengths.to(x.device))[..., None]
    finals: list[list[Tensor]] = []
    histories = []
    for layer, passes in itertools.groupby(stack.schedule.passes, lambda one: one.layer):
        outputs: list[list[Tensor]] = []  # by direction
        for direction, one in enumerate(passes):
            own = {p.name: named[p.name + one.suffix] for p in one.step.parameters}
            source = x.narrow(-1, one.windows[X].offset, one.step.input_size) if layer else x
            read, given = inputs | {X: source}, [state[one.index] for state in states]
            if stack.has_axes:
                records, final = _run_with_axes(one, own, read, live, call, given)
            else:
                trace = noisy_trace(spec, layer, stack.training, direction)
                loop = _TorchLoop(trace, own, read, live, call, one)
                records, final = loop.run(given, stack.history)
            count = len(records) - stack.history * len(final)
            ys, adds = records[:count], one.windows[Y].add
            outputs.append(list(map(torch.add, outputs.pop(), ys)) if adds else ys)
            finals.append(final)
            histories.append(records[count:])
        x = torch.cat([y for each in zip(*outputs, strict=True) for y in each], -1)
    return [
        _as_output(x, call.lengths, spec.output_len, spec.fill),
        *(torch.stack(each) for each in zip(*finals, strict=True)),
        *(torch.cat(each, -1) for each in zip(*histories, strict=True)),
    ]


def _as_output(y: Tensor, lengths: Tensor | None, keep: int | None, fill: float) -> Tensor:
    """Only each row's last `keep` steps, and `fill` after them."""
    if lengths is None:
        return y[-keep:] if keep else y
    steps, lengths = torch.arange(y.shape[0], device=y.device)[:, None], lengths.to(y.device).long()
    if keep:
        steps = steps[:keep] + (lengths - keep).clamp(min=0)
        y = y.gather(0, steps[..., None].expand(-1, -1, y.shape[2]))
    return torch.where((steps < lengths)[..., None], y, fill)


def _run_packed(call: LayerCall, batch_sizes: Tensor) -> list[Tensor]:
    steps, batch = len(batch_sizes), int(batch_sizes[0]) if len(batch_sizes) else 0
    live = torch.arange(batch, device="cpu") < batch_sizes[:, None]
    places = live.flatten().nonzero()[:, 0].to(call.x.device)

    def padded(data: Tensor) -> Tensor:
        blank = data.new_zeros(steps * batch, *data.shape[1:])
        return torch.unflatten(blank.index_copy(0, places, data), 0, (steps, batch))

    sequences, weights, states = call.split()
    reset = None if call.reset is None else padded(call.reset)
    sequences = [
        data if k in call.stack.fixed else padded(data) for k, data in enumerate(sequences)
    ]
    operands = [*sequences, *weights, *states]
    results = run(LayerCall(call.stack, operands, live.sum(0), None, reset, call.seed))
    return [
        result.flatten(0, 1)[places] if call.stack.is_per_step(k) else result
        for k, result in enumerate(results)
    ]


def _run_with_axes(
    one: Pass,
    weights: Mapping[str, Tensor],
    inputs: Mapping[str, Tensor],
    live: Tensor | None,
    call: LayerCall,
    states: list[Tensor],
) -> tuple[list[Tensor], list[Tensor]]:
    """As `_TorchLoop.run`, for a step with axes."""
    step, x = one.step, inputs[X]
    assert isinstance(step, AxesStep)
    recurrence = step.recurrence if call.reset is None else step.resetting
    leaves = dict(inputs) | {weight_port(name): weight for name, weight in weights.items()}
    leaves |= zip((update.leaf.attr.name for update in recurrence.updates), states, strict=True)
    leaves |= {name: x.new_tensor(a.tolist()) for name, a in step.constants(one.scalars).items()}
    leaves |= {noise_port(node.attr): _noise(node, one, call.seed, x) for node in step.noises}
    if call.reset is not None:
        flags = call.reset[..., None] if live is None else call.reset[..., None] & live
        if one.reverse:  # a flag lies between its step and the one before
            flags = torch.cat([flags[1:], torch.zeros_like(flags[:1])])
        leaves[RESET] = flags.to(x.dtype)
    return torch_axes.sweep(recurrence, leaves, x, live, one.reverse)


def _noise(node: OpNode, one: Pass, seed: Tensor | None, x: Tensor) -> Tensor:
    """The very draws that the kernels make."""
    assert seed is not None
    count = functools.partial(torch.arange, device=x.device)
    halves = [_Bits(half.to(x.device)) for half in (seed, seed >> 32)]
    row, step = count(x.shape[1])[:, None], count(x.shape[0])[:, None, None]
    key = noise.row_key(node.attr, halves, one.layer, one.index, row, step)
    draws: Tensor = noise.random_integer(key.value, _Bits(count(node.width))).value
    return (draws.float() / (1 << noise.RANDOM_BITS)).to(x.dtype)


def _select(live: Tensor | None, value: Tensor) -> Tensor:
    return value if live is None else torch.where(live, value, 0.0)


@dataclass
class _TorchLoop:
    """One direction of one layer."""

    trace: Trace
    weights: Mapping[str, Tensor]
    inputs: Mapping[str, Tensor]
    live: Tensor | None  # [steps, batch, 1]
    call: LayerCall
    one: Pass

    def run(self, given: list[Tensor], history: bool) -> tuple[list[Tensor], list[Tensor]]:
        """The output, followed by each state's history if asked for; and the final states."""
        trace, x = self.trace, self.inputs[X]
        steps, batch, _ = x.shape
        state = given or [x.new_full((batch, c.leaf.width), c.initial) for c in trace.carries]
        recorded = trace.roots if history else [trace.output]
        if not steps:
            return [x[..., :1].expand(0, batch, node.width) for node in recorded], state

        nodes = ordered(trace.roots)
        recurrent = dependents(nodes, lambda node: node.op is Op.STATE)
        hoisted = self._evaluate([n for n in nodes if n not in recurrent], {}, self.live)
        used = {a for node in recurrent for a in node.args}.union(trace.roots)
        frames = {node: value.unbind() for node, value in hoisted.items() if node in used}
        inner = [node for node in nodes if node in recurrent and node.op is not Op.STATE]
        records = []
        for t in reversed(range(steps)) if self.one.reverse else range(steps):
            live = None if self.live is None else self.live[t]
            if not self.one.reverse:
                state = self._cross_boundary(t, live, state)
            values = {node: frame[t] for node, frame in frames.items()}
            values |= {c.leaf: _select(live, s) for c, s in zip(trace.carries, state, strict=True)}
            self._evaluate(inner, values, live)
            records.append([_select(live, values[node]) for node in recorded])
            state = [
                values[c.new] if live is None else torch.where(live, values[c.new], old)
                for c, old in zip(trace.carries, state, strict=True)
            ]
            if self.one.reverse and t:
                state = self._cross_boundary(t, live, state)
        in_time_order = records[::-1] if self.one.reverse else records
        return [torch.stack(each) for each in zip(*in_time_order, strict=True)], state

    def _cross_boundary(self, t: int, live: Tensor | None, state: list[Tensor]) -> list[Tensor]:
        if self.call.reset is None:
            return state
        flags = self.call.reset[t, :, None]
        flags = flags if live is None else flags & live
        pairs = zip(self.trace.carries, state, strict=True)
        return [torch.where(flags, carry.initial, value) for carry, value in pairs]

    def _evaluate(
        self, nodes: list[OpNode], values: dict[OpNode, Tensor], live: Tensor | None
    ) -> dict[OpNode, Tensor]:
        """Padded rows are cut off around every parameter, so that their NaNs reach no gradient."""
        x = self.inputs[X]
        leading = x.shape[:2]  # leaves are always hoisted
        for node in nodes:
            args = [values[a] for a in node.args]
            match node.op:
                case Op.CONSTANT:
                    value = x.new_full((), node.attr).expand(*leading, node.width)
                case Op.SCALAR:
                    number = self.call.stack.schedule.passes[0].scalars[node.attr]
                    value = x.new_full((), number).expand(*leading, node.width)
                case Op.INPUT:
                    value = _select(live, self.inputs[node.attr.name])
                case Op.VECTOR:
                    value = _select(live, self.weights[node.attr.name].expand(*leading, -1))
                case Op.NOISE:
                    value = _noise(node, self.one, self.call.seed, x).expand(*leading, -1)
                case Op.PRODUCT:
                    weight = self.weights[node.attr.blocks[0].name]
                    bias = self.weights[node.attr.bias.name] if node.attr.bias else None
                    value = torch.nn.functional.linear(_select(live, args[0]), weight, bias)
                    value = _select(live, value)
                case Op.SLICE:
                    value = args[0].narrow(-1, node.attr, node.width)
                case Op.BROADCAST:
                    value = args[0].expand(*args[0].shape[:-1], node.width)
                case Op.SUM:
                    value = args[0].sum(-1, keepdim=True)
                case Op.CONCAT:
                    value = torch.cat(args, -1)
                case _:
                    value = torch_nodes.elementwise(node.op, *args)
            values[node] = value
        return values


class _Bits:
    """Unsigned 32-bit arithmetic on int64 tensors, which every device has."""

    def __init__(self, value: Tensor) -> None:
        self.value = value & 0xFFFFFFFF

    def __add__(self, other: Tensor | int) -> _Bits:
        return _Bits(self.value + other)

    def __mul__(self, other: int) -> _Bits:
        signed = other - (other >> 31 << 32)  # the same low bits, and no overflow
        return _Bits(self.value * signed)

    def __rshift__(self, count: int) -> _Bits:
        return _Bits(self.value >> count)

    def __xor__(self, other: _Bits | Tensor) -> _Bits:
        return _Bits(self.value ^ (other.value if isinstance(other, _Bits) else other))
