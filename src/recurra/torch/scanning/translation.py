"""Translates a recording into a `Recurrence`, with every axis in the graph, the rows included."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from recurra.graph.axes import functions
from recurra.graph.axes.recurrence import Named, Recurrence, Update, leaf
from recurra.graph.axes.shaped import Shaped
from recurra.graph.nodes import OpNode, Shape
from recurra.graph.operations import Op
from recurra.torch.scanning import decompositions
from recurra.torch.scanning.recording import (
    Call,
    Check,
    Custom,
    Draw,
    Event,
    Number,
    Operand,
    Recording,
    Tracked,
    Unsupported,
)
from recurra.torch.scanning.rules import Context, rule_for
from recurra.torch.scanning.storages import Layout, Storage
from recurra.torch.scanning.values import Value, concat, lifted, straight_through, where

# The leaves and outputs are named by one of these and a number.
CARRY, X, DRAW, OPERAND, Y = "carry", "x", "draw", "operand", "y"
NUMBERS, RESET, INIT = "numbers", "reset", "init"
_FLOATS = torch.float32, torch.float64
_INTEGERS = torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8


def dense_order(operand: Operand) -> list[int]:
    """The order in which an operand's leaf has its axes, which is that of its memory."""
    return Layout(operand.shape, operand.strides).order


class Translation:
    def __init__(
        self, recording: Recording, shapes: Mapping[str, Shape], resets: Sequence[int] | None = None
    ) -> None:
        """`shapes` may cut a leaf's axes finer. `resets` gives the row axis of each carry leaf."""
        self._recording, self._shapes = recording, shapes
        self.operands: dict[int, Operand] = {}
        self.is_double = _uses_float64(recording.events) or any(
            tensor.dtype is torch.float64
            for tensor in (*recording.carry, *recording.x, *recording.y)
        )
        self._storages: dict[int, Storage] = {}
        self._dtypes: dict[int, torch.dtype] = {}
        self._guards: dict[OpNode, None] = {}
        self._wholes: dict[Shaped, Value] = {}  # for `all` of a whole tensor, that tensor
        self._draws = self._functions = 0
        states = [self._leaf(Op.STATE, f"{CARRY}{k}", c) for k, c in enumerate(recording.carry)]
        for k, (state, tensor) in enumerate(zip(states, recording.carry, strict=True)):
            self._store(tensor, state if resets is None else self._reset(k, state, resets[k]))
        for k, tensor in enumerate(recording.x):
            self._store(tensor, self._leaf(Op.INPUT, f"{X}{k}", tensor))
        self._run(recording.events)
        news = [self._read(tensor).shaped for tensor in recording.new_carry]
        self.carry_cuts = [new.node.shape for new in news]
        self.recurrence = Recurrence(
            tuple(
                Update(state.shaped.node, new.as_node(state.shaped.node.shape))
                for state, new in zip(states, news, strict=True)
            ),
            tuple(Named(f"{Y}{k}", self._read(y).shaped.node) for k, y in enumerate(recording.y)),
            tuple(self._guards),
        )

    def _leaf(self, op: Op, name: str, tensor: Tracked | Operand) -> Value:
        shape = _checked(tensor)
        value = Shaped(leaf(op, name, self._shapes.get(name, shape)), shape)
        self._guard_range(Value(value), tensor.dtype)
        return _typed(value, tensor.dtype)

    def _reset(self, number: int, state: Value, axis: int) -> Value:
        shape = (state.shape[axis], *[1] * (state.ndim - axis - 1))
        mask = Value(Shaped(leaf(Op.INPUT, RESET, shape), shape))
        init = leaf(Op.VECTOR, f"{INIT}{number}", state.shaped.node.shape)
        return where(mask, Value(Shaped(init, state.shape)), state)

    def _guard_range(self, value: Value, dtype: torch.dtype) -> None:
        """An integer must be exact in the graph's floats, and must not have wrapped around."""
        if dtype in _INTEGERS:
            exact, limits = 2 ** (53 if self.is_double else 24) - 1, torch.iinfo(dtype)
            value = value.detach()
            self.require((value >= max(limits.min, -exact)) & (value <= min(limits.max, exact)))

    def require(self, condition: Value) -> None:
        """The Python loop takes over if this is ever false."""
        condition = self._wholes.get(condition.shaped, condition)
        node = (~condition.truth()).shaped.node
        if node.op is not Op.CONSTANT or node.attr:
            self._guards[node] = None

    def _store(self, tensor: Tracked, value: Value) -> None:
        self._storages[tensor.storage] = Storage(_layout(tensor), value.shaped)
        self._dtypes[tensor.storage] = tensor.dtype

    def _read(self, tensor: Tracked | Operand) -> Value:
        if isinstance(tensor, Operand):
            return self._operand(tensor)
        if tensor.storage not in self._storages:
            raise Unsupported("uses an auxiliary result of an operator")
        if self._dtypes[tensor.storage] is not tensor.dtype:
            raise Unsupported("views a tensor as another dtype")
        value = self._storages[tensor.storage].read(_layout(tensor))
        is_float = tensor.dtype in _FLOATS
        return _typed(value.detach() if tensor.detached and is_float else value, tensor.dtype)

    def _operand(self, operand: Operand) -> Value:
        self.operands[operand.number] = operand
        order = dense_order(operand)
        # An axis along which it is expanded stays out of the leaf.
        shape = tuple(operand.shape[k] if operand.strides[k] else 1 for k in order)
        value = self._leaf(Op.VECTOR, f"{OPERAND}{operand.number}", operand._replace(shape=shape))
        value = value.permute([order.index(k) for k in range(len(order))]).expand(_checked(operand))
        return Value(value.shaped, value.is_bool, value.is_whole, operand.counts)

    def _argument(self, given: Any) -> Any:
        if isinstance(given, Tracked | Operand):
            return self._read(given) if all(given.shape) else None
        if isinstance(given, Number):
            shape = (self._recording.numbers,)
            numbers = Value(Shaped(leaf(Op.VECTOR, NUMBERS, shape), shape))
            return numbers.at(0, given.number).reshape(())
        return tuple(map(self._argument, given)) if type(given) is tuple else given

    def _run(self, events: Iterable[Event]) -> None:
        for event in events:
            try:
                if isinstance(event, Call):
                    self._call(event)
                elif isinstance(event, Draw):
                    value = self._leaf(Op.INPUT, f"{DRAW}{self._draws}", event.result)
                    self._put(event.result, value, event.writes, False)
                    self._draws += 1
                elif isinstance(event, Check):
                    self.require(self._read(event.condition))
                else:
                    self._custom(event)
            except Unsupported as refusal:
                site = getattr(event, "site", None) or refusal.site
                raise Unsupported(refusal.reason, site) from None

    def _call(self, call: Call) -> None:
        results = [r for r in call.results if r is not None]
        if results and not any(all(result.shape) for result in results):
            return
        for result, value in zip(results, self._values(call, results), strict=False):
            if value is not None and all(result.shape):
                self._put(result, self._conformed(value, result), call.writes, call.detached)

    def _values(self, call: Call, results: list[Tracked]) -> Sequence[Any]:
        name = call.operator.rpartition(".")[0]
        if not (rule := rule_for(call.operator)):
            return self._decomposed(call)
        args, kwargs = self._argument(call.args), dict(self._argument(call.kwargs))
        if name not in ("cat", "native_batch_norm") and any(map(_is_empty, call.args)):
            raise Unsupported(f"gives {name} an empty tensor")
        if rule.takes_context:
            training = self._recording.training and not call.detached
            shape, dtype = (results[0].shape, results[0].dtype) if results else ((), None)
            args = Context(tuple(shape), dtype, training, self.require), *args
        try:
            values = rule.function(*args, **kwargs)
        except (NotImplementedError, TypeError) as error:
            detail = error if isinstance(error, NotImplementedError) else "with such arguments"
            raise Unsupported(f"calls {name} {detail}") from error
        if name in ("_is_all_true", "all") and isinstance(values, Value) and values.size == 1:
            self._wholes[values.reshape(()).shaped] = args[0]  # a check of it mixes no rows
        if rule.may_overflow and results[0].dtype in _INTEGERS:
            for value in (values, *args):
                if isinstance(value, Value):
                    self._guard_range(value, results[0].dtype if value is values else torch.int64)
        return values if isinstance(values, tuple) else [values]

    def _decomposed(self, call: Call) -> list[Value]:
        """Translates PyTorch's own definition of an operator, in storages of its own."""
        part = decompositions.recorded(call)
        values = [self._read(tensor) for tensor in part.arguments]
        outer = self._storages, self._dtypes
        self._storages, self._dtypes = {}, {}
        try:
            for tensor, value in zip(part.inputs, values, strict=True):
                self._store(tensor, value)
            self._run(part.events)
            return [self._read(tensor) for tensor in part.results]
        except Unsupported:
            raise Unsupported(f"calls {call.operator.rpartition('.')[0]}") from None
        finally:
            self._storages, self._dtypes = outer

    def _conformed(self, given: Value | float, result: Tracked) -> Value:
        """A rule's value in the result's shape and dtype. Rules need not drop reduced axes."""
        value, shape = lifted(given), _checked(result)
        value = value.reshape(shape) if value.size == math.prod(shape) else value.expand(shape)
        return value.truth() if result.dtype is torch.bool else value

    def _put(self, tensor: Tracked, value: Value, writes: bool, detached: bool) -> None:
        value = value.detach() if detached or tensor.dtype in _INTEGERS else value
        if not writes:
            self._store(tensor, value)
            return
        storage, layout = self._storages[tensor.storage], _layout(tensor)
        if detached and not tensor.detached:  # autograd does not see the change
            value = straight_through(value, self._read(tensor))
        elif tensor.detached and not detached:
            storage.detach()
        storage.write(layout, value.shaped)

    def _custom(self, event: Custom) -> None:
        outputs = [self._read(output._replace(detached=True)) for output in event.outputs]
        inputs = [self._read(tensor) for tensor in event.inputs]
        joined = outputs[0]
        if len(outputs) > 1:
            if len({output.shape[:1] for output in outputs}) > 1 or not joined.ndim:
                rows: Shape = ()
            else:
                rows = joined.shape[:1]
            flat = [v.reshape((*rows, v.size // math.prod(rows))) for v in outputs]
            joined = concat(flat, -1)

        def parts(whole: Shaped) -> list[Value]:
            if len(outputs) == 1:
                return [Value(whole)]
            starts = [sum(v.shape[-1] for v in flat[:k]) for k in range(len(flat) + 1)]
            pairs = zip(outputs, starts, starts[1:], strict=False)
            return [Value(whole).slice(-1, a, b).reshape(v.shape) for v, a, b in pairs]

        number = self._functions = self._functions + 1
        seeds = parts(functions.cotangent(joined.shaped, number))
        for tensor, value in zip(event.cotangents, seeds, strict=True):
            self._store(tensor, value)
        self._run(event.events)
        rules = [
            (source.shaped, _summed_to(self._read(gradient), source.shape).shaped)
            for source, gradient in zip(inputs, event.gradients, strict=True)
        ]
        values = parts(functions.surrogate(joined.shaped, number, rules))
        for output, storage, value in zip(event.outputs, event.renamed, values, strict=True):
            if storage == output.storage:
                self._storages[storage].write(_layout(output), value.shaped)
            else:
                self._store(output._replace(storage=storage), value)


def _layout(tensor: Tracked) -> Layout:
    return Layout(_checked(tensor), tensor.strides, tensor.offset)


def _checked(tensor: Tracked | Operand) -> Shape:
    if tensor.dtype not in (*_FLOATS, *_INTEGERS, torch.bool):
        raise Unsupported(f"computes in {tensor.dtype}")
    if not all(tensor.shape):
        raise Unsupported("has an empty tensor")
    return tuple(tensor.shape)


def _is_empty(argument: Any) -> bool:
    if type(argument) is tuple:
        return any(map(_is_empty, argument))
    return isinstance(argument, Tracked | Operand) and not all(argument.shape)


def _typed(value: Shaped, dtype: torch.dtype) -> Value:
    return Value(value, dtype is torch.bool, dtype not in _FLOATS)


def _uses_float64(events: Iterable[Event]) -> bool:
    results = (result for event in events if isinstance(event, Call) for result in event.results)
    return any(result and result.dtype is torch.float64 for result in results)


def _summed_to(gradient: Value, shape: Shape) -> Value:
    """Autograd accepts the gradient of an input in any shape to which the input broadcasts."""
    own = (*[1] * (gradient.ndim - len(shape)), *shape)
    axes = [k for k, (a, b) in enumerate(zip(own, gradient.shape, strict=True)) if a != b]
    return (gradient.sum(axes) if axes else gradient).reshape(shape)
