"""`Tensor`: an ONNX value while its model is translated, and the four things done to one.

Each of `pointwise`, `reduce`, `contracted` and `moved` is NumPy's own operation on constants, and
builds the graph otherwise. So an operator is written once, and folds wherever it can.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from recurra.base.caching import cached_property
from recurra.base.checks import Array
from recurra.base.limits import dtype_named
from recurra.graph.axes import functions, shaped
from recurra.graph.axes.einsum import Subscripts
from recurra.graph.axes.frame import LARGEST_INTEGER, InnerLoop
from recurra.graph.axes.recurrence import leaf, varying_leaves
from recurra.graph.axes.shaped import Shaped
from recurra.graph.nodes import OpNode, Shape
from recurra.graph.operations import Op
from recurra.loading.onnx.whole import addresses as addressing

MAX_ELEMENTS = 1 << 22  # of one tensor
MAX_HELD = 1 << 26  # elements of all the constants and all the results of data movement
MAX_NODES = 4000  # Constant nodes aside; each counts as often as a loop around it is unrolled
ELEMENT_WORK = 16  # the multiply-adds that take as long as one element of any other result
FLOAT, BOOL, INTEGER = np.dtype("float32"), np.dtype("bool"), np.dtype("int64")
_COMPARISONS = (Op.LESS, Op.LESS_EQUAL, Op.EQUAL)
_GROWING = (Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.ABS)  # an integer result may leave its range


class NotCompilable(ValueError):
    """The model cannot be compiled whole. The message is a clause that names the cause."""


class NotConstant(ValueError):
    def __init__(self, tensor: Tensor, role: str) -> None:
        super().__init__(f"its {role} is known only at run time")
        self.tensor = tensor


def check_size(shape: Iterable[int]) -> None:
    if (size := math.prod(shape)) > MAX_ELEMENTS:
        raise ValueError(f"it makes a tensor of {size:,} elements; the limit is {MAX_ELEMENTS:,}")


class Trace:
    """All that one translation gathers beside the values themselves."""

    def __init__(self, weight_dtype: str | None) -> None:
        self._weight_dtype = weight_dtype
        self.weights: dict[str, Array] = {}
        self.guards: list[OpNode] = []
        self.loops: list[InnerLoop] = []
        self.sources: list[Tensor] = []  # by the number in an address
        self.in_loop = False
        self.work = 0  # of a frame, in multiply-adds
        self.operators = 0  # the nodes that ONNX Runtime would run in a frame
        self.layer_work = 0  # the part of the work that is in recurrent nodes of several steps
        self.branch_work = 0  # the part that ONNX Runtime may skip, at an If on the data
        self.integer_inputs: dict[str, str] = {}  # the small ones' names, by their buffers
        self._weight_names: dict[tuple[Shape, bytes], str] = {}
        self._names = self._nodes = self._held = 0

    def count_node(self) -> None:
        self._nodes += 1
        if self._nodes > MAX_NODES:
            raise ValueError(f"with its loops unrolled, the model has over {MAX_NODES:,} nodes")

    def hold(self, array: Array) -> None:
        """Counts a constant or addresses, which are worked out and kept while translating."""
        self._held += array.size
        if self._held > MAX_HELD:
            raise ValueError(f"its constants and moved data have over {MAX_HELD:,} elements in all")

    def integer_inputs_of(self, tensor: Tensor) -> list[str]:
        """The integer inputs that a tensor depends on, if it depends on no other input."""
        buffers, known = varying_leaves([tensor.value.node]), self.integer_inputs
        return [known[name] for name in buffers] if {*buffers} <= {*known} else []

    def constant(self, array: Any, dtype: Any = None) -> Tensor:
        array = np.asarray(array, dtype)
        tensor = Tensor(self, array.shape, array.dtype, constant=array)
        self.hold(array)
        return tensor

    def computed(self, value: Shaped, dtype: np.dtype[Any]) -> Tensor:
        if dtype != FLOAT and dtype.kind not in "biu":
            raise ValueError(f"it computes in {dtype}, and whole models compute in float32")
        tensor = Tensor(self, value.shape, dtype)
        tensor.value = value
        return tensor

    def variable(self, op: Op, shape: Shape, dtype: np.dtype[Any]) -> tuple[str, Tensor]:
        """A new leaf, and its name."""
        name = self.name()
        return name, self.computed(Shaped(leaf(op, name, shape), shape), dtype)

    def name(self) -> str:
        self._names += 1
        return f"v{self._names}"

    def factor(self, tensor: Tensor) -> Shaped:
        """An operand of a product. A constant one is rounded to the weights' type."""
        if tensor.constant is None or not self._weight_dtype:
            return tensor.value
        rounded = tensor.constant.astype(dtype_named(self._weight_dtype)).astype(FLOAT)
        if (np.isfinite(rounded) != np.isfinite(tensor.constant)).any():
            raise ValueError(f"a weight is outside the range of {self._weight_dtype}")
        return self.weight(rounded)

    def weight(self, array: Array) -> Shaped:
        """A constant in the graph. Equal ones are stored once."""
        if array.dtype.kind in "iu" and np.abs(array.astype(float)).max() > LARGEST_INTEGER:
            raise ValueError(f"it computes with an integer beyond {LARGEST_INTEGER:,}")
        flat = np.ascontiguousarray(array, FLOAT).reshape(-1)
        if (flat.view(np.int32) == flat.view(np.int32)[0]).all():
            return Shaped.full(array.shape, float(flat[0]))
        key = np.squeeze(array).shape, hashlib.blake2b(flat.data).digest()
        name = self._weight_names.setdefault(key, f"w{len(self._weight_names)}")
        self.weights.setdefault(name, flat)
        return Shaped(leaf(Op.VECTOR, name, array.shape), array.shape)


class Tensor:
    """A constant, a computed value, or addresses of their elements. An empty one is constant."""

    def __init__(
        self, trace: Trace, shape: Shape, dtype: np.dtype[Any], constant: Array | None = None
    ) -> None:
        check_size(shape)
        self.trace, self.shape, self.dtype, self.constant = trace, shape, dtype, constant

    @cached_property
    def addresses(self) -> Array:
        self.trace.sources.append(self)
        return addressing.of_source(len(self.trace.sources) - 1, self.shape)

    @cached_property
    def value(self) -> Shaped:
        if self.constant is not None:
            return self.trace.weight(self.constant)
        sources = self.trace.sources
        try:
            return addressing.assembled(self.addresses, lambda number: sources[number].value)
        except addressing.Scattered:
            numbers, which = np.unique(self.addresses >> addressing.SOURCE_SHIFT, False, True)
            parts = [sources[k].value.reshape((sources[k].size,)) for k in numbers]
            starts = np.cumsum([0, *(part.shape[0] for part in parts)])
            index = starts[which].reshape(self.shape) + (self.addresses & addressing.OFFSET_MASK)
            return functions.take(shaped.concat(parts, 0), self.trace.weight(index))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    def axis(self, axis: int) -> int:
        if not -self.rank <= axis < self.rank:
            raise ValueError(f"a tensor of shape {self.shape} has no axis {axis}")
        return axis % self.rank

    def known(self, role: str) -> Array:
        if self.constant is None:
            raise NotConstant(self, role)
        return self.constant

    def like(self, array: Any) -> Tensor:
        """A constant of the same type."""
        return self.trace.constant(array, self.dtype)

    def stored(self) -> Tensor:
        """The same tensor, for later views to read as one piece."""
        return self if self.constant is not None else self.trace.computed(self.value, self.dtype)

    def moved(self, move: Callable[[Array], Any]) -> Tensor:
        return moved(move, self)

    def reshape(self, *shape: int) -> Tensor:
        return self if shape == self.shape else self.moved(lambda a: a.reshape(shape))

    def transpose(self, *axes: int) -> Tensor:
        return self.moved(lambda a: a.transpose(axes))

    def __getitem__(self, index: Any) -> Tensor:
        return self.moved(lambda a: a[index])

    def cast(self, dtype: np.dtype[Any]) -> Tensor:
        if dtype == self.dtype:
            return self
        if self.constant is not None:
            return self.trace.constant(self.constant.astype(dtype))
        if dtype == BOOL:
            return self.apply("equal", 0).apply("equal", 0)
        whole = self.truncated() if self.dtype == FLOAT and dtype.kind in "iu" else self
        return self.trace.computed(whole.value, dtype).checked()

    def truncated(self) -> Tensor:
        return self.apply("less", 0).where(-(-self).apply("floor"), self.apply("floor"))

    def checked(self) -> Tensor:
        """Has a run report an integer that its type, or float32, does not hold."""
        if self.dtype.kind in "iu":
            limits = np.iinfo(self.dtype)
            self.require_within(max(limits.min, -LARGEST_INTEGER), min(limits.max, LARGEST_INTEGER))
        return self

    def require_within(self, low: int, high: int) -> None:
        if self.constant is None:
            inside = self.value.apply("max", low).apply("min", high).apply("equal", self.value)
            self.trace.guards.append(1 - inside.node)
        elif ((self.constant < low) | (self.constant > high)).any():
            raise ValueError(f"a constant lies outside {low} to {high}")

    def apply(self, name: str, *others: Tensor | float) -> Tensor:
        return pointwise(Op(name), self, *others)

    def reduce(self, op: Op, axes: Iterable[int], keep: bool = False) -> Tensor:
        """`op` is AXIS_SUM or AXIS_MAX."""
        axes, trace = tuple(sorted({*map(self.axis, axes)})), self.trace
        if self.constant is None:
            trace.work += ELEMENT_WORK * self.size
            if op is Op.AXIS_SUM and self.dtype != FLOAT:  # no partial sum may be rounded
                trace.computed(self.value.apply("abs").reduce(op, axes), self.dtype).checked()
            return trace.computed(self.value.reduce(op, axes, keep), self.dtype)
        if op is Op.AXIS_SUM:
            return self.like(self.constant.sum(axes, keepdims=keep))
        least = -np.inf if self.dtype.kind == "f" else self.constant.min(initial=0)
        return self.like(self.constant.max(axes, keepdims=keep, initial=least))

    def detach(self) -> Tensor:
        return self  # a whole model is never differentiated

    def where(self, if_true: Tensor | float, if_false: Tensor | float) -> Tensor:
        return pointwise(Op.WHERE, self, if_true, if_false)

    def __add__(self, other: Tensor | float) -> Tensor:
        return pointwise(Op.ADD, self, other)

    def __sub__(self, other: Tensor | float) -> Tensor:
        return pointwise(Op.SUB, self, other)

    def __rsub__(self, other: float) -> Tensor:
        return pointwise(Op.SUB, other, self)

    def __mul__(self, other: Tensor | float) -> Tensor:
        return pointwise(Op.MUL, self, other)

    def __truediv__(self, other: Tensor | float) -> Tensor:
        return pointwise(Op.DIV, self, other)

    def __rtruediv__(self, other: float) -> Tensor:
        return pointwise(Op.DIV, other, self)

    def __neg__(self) -> Tensor:
        return pointwise(Op.NEG, self)


def moved(move: Callable[..., Any], *tensors: Tensor) -> Tensor:
    """The result of a NumPy function that only copies elements."""
    trace, dtype = tensors[0].trace, tensors[0].dtype
    if all(tensor.constant is not None for tensor in tensors):
        return trace.constant(move(*(tensor.constant for tensor in tensors)))
    return at_addresses(trace, np.asarray(move(*(tensor.addresses for tensor in tensors))), dtype)


def at_addresses(trace: Trace, addresses: Array, dtype: np.dtype[Any]) -> Tensor:
    if not addresses.size:
        return trace.constant(np.zeros(addresses.shape, dtype))
    result = Tensor(trace, addresses.shape, dtype)
    result.addresses = addresses
    trace.hold(addresses)
    return result


def pointwise(op: Op, *operands: Tensor | float) -> Tensor:
    """An element-wise operation. Numbers take the type of the tensors."""
    given = [a for a in operands if isinstance(a, Tensor)]
    typed = [a for a in operands[op is Op.WHERE :] if isinstance(a, Tensor)]
    trace, dtype = given[0].trace, typed[0].dtype if typed else FLOAT
    tensors = [a if isinstance(a, Tensor) else trace.constant(a, dtype) for a in operands]
    dtype = BOOL if op in _COMPARISONS else dtype
    check_size(shape := np.broadcast_shapes(*(tensor.shape for tensor in tensors)))
    if not math.prod(shape):
        return trace.constant(np.zeros(shape, dtype))
    if all(tensor.constant is not None for tensor in tensors):
        return trace.constant(op.meaning(*(tensor.constant for tensor in tensors)), dtype)
    if op in _COMPARISONS:  # a limit such as 2 ** 31 - 1 may be rounded, as it is never reached
        tensors = [one if one.constant is None else one.cast(FLOAT) for one in tensors]
    trace.work += ELEMENT_WORK * math.prod(shape)
    result = trace.computed(shaped.pointwise(op, *(tensor.value for tensor in tensors)), dtype)
    return result.checked() if op in _GROWING else result


def contracted(a: Tensor, b: Tensor, subscripts: Subscripts) -> Tensor:
    """`einsum` of two tensors."""
    left, right, result = subscripts
    lengths: dict[Hashable, int] = {}
    for label, length in zip((*left, *right), (*a.shape, *b.shape), strict=True):
        (lengths[label],) = np.broadcast_shapes(lengths.get(label, 1), length)
    check_size(shape := [lengths[label] for label in result])
    if not (work := math.prod(lengths.values())):
        return a.like(np.zeros(shape))
    if a.constant is not None and b.constant is not None:
        lists = [[[*lengths].index(label) for label in each] for each in subscripts]
        return a.like(np.einsum(a.constant, lists[0], b.constant, *lists[1:], optimize=True))
    if a.dtype != FLOAT:
        raise ValueError(f"it multiplies matrices of {a.dtype}")
    a.trace.work += work
    first, second = map(a.trace.factor, (a, b))
    return a.trace.computed(functions.contract(first, second, subscripts), FLOAT)


def integers(given: Tensor | Sequence[int], role: str) -> list[int]:
    """A list that one opset has as an attribute, and a later one as an input."""
    return [int(n) for n in (given.known(role).flat if isinstance(given, Tensor) else given)]
