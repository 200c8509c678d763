"""Translates a recording into a `Recurrence`, with every axis in the graph, the rows included."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from recurra.graph.axes import functions
from recurra.graph.axes.recurrence import Named, Recurrence, Update, leaf
from recurra.graph.axes.shaped import Shaped
from recurra.graph.nodes import OpNode, Shape
from recurra.graph.operations import Op
from recurra.torch.scanning import decompositions
from recurra.torch.scanning.memory import INTEGERS, Memory, checked_shape, typed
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
from recurra.torch.scanning.rules import Complex, Context, as_complex, complex_rule_for, rule_for
from recurra.torch.scanning.storages import Layout
from recurra.torch.scanning.values import Value, concat, lifted, shortened, straight_through, where

# The leaves and the outputs are named by one of these and a number. A complex tensor has two.
CARRY, X, DRAW, OPERAND, INIT, Y = "carry", "x", "draw", "operand", "init", "y"
NUMBERS, RESET, IMAGINARY = "numbers", "reset", "i"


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
        self.inert = {NUMBERS, RESET}  # the leaves that never have a gradient
        results = (r for e in recording.events if isinstance(e, Call) for r in e.results if r)
        tensors = *recording.carry, *recording.x, *recording.y, *results
        self.is_double = any(t.dtype in (torch.float64, torch.complex128) for t in tensors)
        self._memory = Memory()
        self._guards: dict[OpNode, None] = {}
        self._conjunctions: dict[Shaped, Value] = {}  # for `all` of a whole tensor, that tensor
        self._draws, self._functions = itertools.count(), itertools.count()

        states: dict[str, Value] = {}
        for k, tensor in enumerate(recording.carry):
            parts = self._leaves(Op.STATE, f"{CARRY}{k}", tensor)
            states |= dict(_named(f"{CARRY}{k}", _joined(parts)))
            if resets is not None:
                parts = self._reset(parts, self._leaves(Op.VECTOR, f"{INIT}{k}", tensor), resets[k])
            self._memory.store(tensor, _joined(parts))
        for k, tensor in enumerate(recording.x):
            self._memory.store(tensor, _joined(self._leaves(Op.INPUT, f"{X}{k}", tensor)))
        self._run(recording.events)
        news, ys = self._results(CARRY, recording.new_carry), self._results(Y, recording.y)
        self.carry_cuts = [news[name].node.shape for name in states]
        self.recurrence = Recurrence(
            tuple(
                Update(state.shaped.node, news[name].as_node(state.shaped.node.shape))
                for name, state in states.items()
            ),
            tuple(Named(name, y.node) for name, y in ys.items()),
            tuple(self._guards),
        )

    def _leaves(self, op: Op, name: str, tensor: Tracked | Operand) -> list[Value]:
        """One for a real tensor, and two for a complex one."""
        shape = checked_shape(tensor)
        names = [name, name + IMAGINARY][: 1 + tensor.dtype.is_complex]
        parts = [Shaped(leaf(op, each, self._shapes.get(each, shape)), shape) for each in names]
        self._guard_range(Value(parts[0]), tensor.dtype)
        if name.startswith(DRAW) or tensor.dtype in (*INTEGERS, torch.bool):
            self.inert.add(name)
        return [typed(part, tensor.dtype) for part in parts]

    def _reset(self, states: list[Value], inits: list[Value], axis: int) -> list[Value]:
        shape = (states[0].shape[axis], *[1] * (states[0].ndim - axis - 1))
        mask = Value(Shaped(leaf(Op.INPUT, RESET, shape), shape))
        return [where(mask, init, state) for init, state in zip(inits, states, strict=True)]

    def _results(self, kind: str, tensors: Sequence[Tracked | Operand]) -> dict[str, Shaped]:
        pairs = (p for k, t in enumerate(tensors) for p in _named(f"{kind}{k}", self._read(t)))
        return {name: value.shaped for name, value in pairs}

    def _guard_range(self, value: Value, dtype: torch.dtype) -> None:
        """An integer must be exact in the graph's floats, and must not have wrapped around."""
        if dtype in INTEGERS and not value.is_bool:
            exact, limits = 2 ** (53 if self.is_double else 24) - 1, torch.iinfo(dtype)
            value = value.detach()
            self.require((value >= max(limits.min, -exact)) & (value <= min(limits.max, exact)))

    def require(self, condition: Value) -> None:
        """The Python loop takes over if this is ever false."""
        condition = self._conjunctions.get(condition.shaped, condition)
        node = (~condition.truth()).shaped.node
        if node.op is not Op.CONSTANT or node.attr:
            self._guards[node] = None

    def _read(self, tensor: Tracked | Operand) -> Any:
        """A `Value` or a `Complex`."""
        if isinstance(tensor, Tracked):
            return self._memory.read(tensor)
        self.operands[tensor.number] = tensor
        order, shape = dense_order(tensor), checked_shape(tensor)
        # An axis along which it is expanded stays out of the leaf.
        dense = tensor._replace(shape=tuple(shape[k] if tensor.strides[k] else 1 for k in order))
        back = [order.index(k) for k in range(len(order))]
        leaves = self._leaves(Op.VECTOR, f"{OPERAND}{tensor.number}", dense)
        parts = [part.permute(back).expand(shape) for part in leaves]
        return Value(parts[0].shaped, False, True, True) if tensor.counts else _joined(parts)

    def _argument(self, given: Any, dtype: torch.dtype | None) -> Any:
        """`dtype` is that in which the operator computes."""
        if isinstance(given, Tracked | Operand):
            return self._read(given) if all(given.shape) else None
        if isinstance(given, Number):
            shape = (self._recording.numbers,)
            numbers = Value(Shaped(leaf(Op.VECTOR, NUMBERS, shape), shape))
            places = range(given.number, given.number + 1 + given.is_complex)
            parts = [self._rounded(numbers.at(0, k).reshape(()), dtype) for k in places]
            return parts[0].trunc() if dtype in INTEGERS else _joined(parts)
        if type(given) is tuple:
            return tuple(self._argument(each, dtype) for each in given)
        return given

    def _rounded(self, value: Value, dtype: torch.dtype | None) -> Value:
        """A step in float64 may have parts in float32, such as `0.9 * mask.float()`."""
        if not self.is_double or dtype is not torch.float32 or value.is_bool:
            return value
        still = value.detach()
        return straight_through(where(abs(still) < 1e38, shortened(still, 29), still), value)

    def _run(self, events: Iterable[Event]) -> None:
        for event in events:
            try:
                if isinstance(event, Call):
                    self._call(event)
                elif isinstance(event, Draw):
                    parts = self._leaves(Op.INPUT, f"{DRAW}{next(self._draws)}", event.result)
                    put = self._memory.write if event.writes else self._memory.store
                    put(event.result, _joined(parts))
                elif isinstance(event, Check):
                    condition = self._read(event.condition)
                    self.require(condition if event.outcome else ~condition)
                else:
                    self._custom(event)
            except Unsupported as refusal:
                site = refusal.site or getattr(event, "site", None)
                raise Unsupported(refusal.reason, site) from None

    def _call(self, call: Call) -> None:
        results = [result for result in call.results if result is not None]
        if results and not any(all(result.shape) for result in results):
            return
        for result, given in zip(results, self._values(call, results), strict=False):
            if given is None or not all(result.shape):
                continue
            if result.dtype.is_complex:
                parts = [as_complex(given).real, as_complex(given).imag]
            elif isinstance(given, Complex):
                raise Unsupported("casts a complex tensor to a real one")
            else:
                parts = [lifted(given)]
            value = _joined([self._conformed(part, result, call.detached) for part in parts])
            if call.writes:
                self._memory.write(result, value, call.detached)
            else:
                self._memory.store(result, value)

    def _values(self, call: Call, results: list[Tracked]) -> Sequence[Any]:
        name = call.operator.rpartition(".")[0]
        tensors = list(_tensors((call.args, call.kwargs)))
        is_complex = any(tensor.dtype.is_complex for tensor in (*tensors, *results))
        if not (rule := (complex_rule_for if is_complex else rule_for)(call.operator)):
            return self._decomposed(call)
        if name != "cat" and not all(all(tensor.shape) for tensor in tensors):
            raise Unsupported(f"gives {name} an empty tensor")
        shape, dtype = (tuple(results[0].shape), results[0].dtype) if results else ((), None)
        working = tensors[0].dtype if dtype is torch.bool and tensors else dtype
        if working in INTEGERS and not (rule.may_overflow and dtype in INTEGERS):
            working = None  # as in a comparison, a number keeps its fraction
        args, kwargs = (self._argument(part, working) for part in (call.args, call.kwargs))
        if rule.takes_context:
            training = self._recording.training and not call.detached
            args = Context(shape, dtype, training, self.require), *args
        try:
            values = rule.function(*args, **dict(kwargs))
        except (NotImplementedError, AttributeError, IndexError, TypeError, ValueError) as error:
            detail = error if isinstance(error, NotImplementedError) else "with such arguments"
            raise Unsupported(f"calls {name} {detail}") from error
        if name in ("_is_all_true", "all") and values.size == 1:
            self._conjunctions[values.reshape(()).shaped] = args[0]  # so a check mixes no rows
        elif name == "any" and values.size == 1:
            self._conjunctions[(~values.reshape(())).shaped] = ~args[0].truth()
        if rule.may_overflow and dtype in INTEGERS:
            self._guard_range(lifted(values), dtype)
            for given, value in zip(call.args, args[rule.takes_context :], strict=True):
                if isinstance(given, Number):
                    self._guard_range(value, torch.int64)
        return values if isinstance(values, tuple) else [values]

    def _decomposed(self, call: Call) -> list[Any]:
        """Translates PyTorch's own definition of an operator, in a memory of its own."""
        part = decompositions.recorded(call)
        values = [self._read(tensor) for tensor in part.arguments]
        outer, self._memory = self._memory, Memory()
        try:
            for tensor, value in zip(part.inputs, values, strict=True):
                self._memory.store(tensor, value)
            self._run(part.events)
            return [self._read(tensor) for tensor in part.results]
        except Unsupported:
            raise Unsupported(f"calls {call.operator.rpartition('.')[0]}") from None
        finally:
            self._memory = outer

    def _conformed(self, value: Value, result: Tracked, detached: bool) -> Value:
        """A rule's value in the result's shape and dtype."""
        shape = checked_shape(result)
        value = value.reshape(shape) if value.size == math.prod(shape) else value.expand(shape)
        value = value.truth() if result.dtype is torch.bool else self._rounded(value, result.dtype)
        return value.detach() if detached or result.dtype in INTEGERS else value

    def _custom(self, event: Custom) -> None:
        """The outputs are joined into one value, which gets the recorded backward as its rule."""
        if any(tensor.dtype.is_complex for tensor in (*event.outputs, *event.inputs)):
            raise Unsupported("gives complex numbers to an autograd.Function")
        outputs = [self._read(output._replace(detached=True)) for output in event.outputs]
        inputs = [self._read(tensor) for tensor in event.inputs]
        rows = outputs[0].shape[:1] if len({v.shape[:1] for v in outputs}) == 1 else ()
        widths = [output.size // math.prod(rows) for output in outputs]
        joined = outputs[0]
        if len(outputs) > 1:
            joined = concat(
                [v.reshape((*rows, n)) for v, n in zip(outputs, widths, strict=True)], -1
            )

        def apart(whole: Shaped) -> list[Value]:
            if len(outputs) == 1:
                return [Value(whole)]
            ends = zip(outputs, widths, itertools.accumulate(widths), strict=True)
            return [Value(whole).slice(-1, end - n, end).reshape(v.shape) for v, n, end in ends]

        number = next(self._functions)
        seeds = apart(functions.cotangent(joined.shaped, number))
        for tensor, seed in zip(event.cotangents, seeds, strict=True):
            self._memory.store(tensor, seed)
        guards = len(self._guards)
        self._run(event.events)
        if len(self._guards) > guards:
            raise Unsupported("uses an autograd.Function whose backward has integers or checks")
        # Autograd accepts a gradient in any shape to which the input broadcasts, and sums it.
        gradients = map(self._read, event.gradients)
        rules = [
            (x.expand(g.shape).shaped, g.shaped) for x, g in zip(inputs, gradients, strict=True)
        ]
        values = apart(functions.surrogate(joined.shaped, number, rules))
        for output, storage, value in zip(event.outputs, event.renamed, values, strict=True):
            put = self._memory.write if storage == output.storage else self._memory.store
            put(output._replace(storage=storage), value)


def _joined(parts: Sequence[Value]) -> Any:
    return Complex(*parts) if len(parts) == 2 else parts[0]


def _named(name: str, value: Value | Complex) -> list[tuple[str, Value]]:
    if isinstance(value, Complex):
        return [(name, value.real), (name + IMAGINARY, value.imag)]
    return [(name, value)]


def _tensors(argument: Any) -> Iterator[Tracked | Operand]:
    if isinstance(argument, Tracked | Operand):
        yield argument
    elif type(argument) is tuple:
        for each in argument:
            yield from _tensors(each)
