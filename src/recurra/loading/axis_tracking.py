"""Shape inference, and the order of a sequence's elements after reshapes and transposes.

A size that the model leaves open is represented by a large prime of its own. Integer arithmetic
then is symbolic arithmetic: two products of sizes are equal only if they are for every input.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from recurra.loading.dataflow import RESHAPES, Edge, RecurrentNode, Vertex

Integers = tuple[int, ...]
FIRST_OPEN_SIZE = 1 << 24
_MAX_DEPTH = 64  # nodes followed in one go; it also ends a cycle
_MAX_INTEGERS = 1 << 16
_MAX_BITS = 512  # of a product of sizes, which a chain of nodes could square again and again
_ELEMENTWISE = ("Identity", "Cast", "Relu", "Tanh", "Sigmoid")


class Shapes:
    """The shapes of a graph's tensors, and the values of those that compute shapes."""

    def __init__(self, nodes: Sequence[RecurrentNode]) -> None:
        primes = (
            n
            for n in itertools.count(FIRST_OPEN_SIZE + 1, 2)
            if all(n % k for k in range(3, math.isqrt(n) + 1, 2))
        )
        self._open: dict[object, int] = defaultdict(primes.__next__)
        self._sequences = {node.vertex.outputs[0]: node for node in nodes if node.y_axes}
        self._shapes: dict[Edge, Integers] = {}
        self._values: dict[Edge, Integers | None] = {}
        for edge in self._sequences:  # in order, so that a deep stack needs no deep recursion
            self.of(edge)

    def of(self, edge: Edge, depth: int = 0) -> Integers:
        """A tensor of which nothing is known is taken for a sequence, with three open sizes."""
        if edge not in self._shapes:
            shape = self._inferred(edge, depth + 1) if depth < _MAX_DEPTH else None
            if shape is None:
                declared = [None] * 3 if edge.declared is None else edge.declared
                shape = tuple(
                    size if isinstance(size, int) else self._open[size or (edge, axis)]
                    for axis, size in enumerate(declared)
                )
            self._shapes[edge] = shape
        return self._shapes[edge]

    def integers(self, edge: Edge | None, depth: int = 0) -> Integers | None:
        """The elements of a small integer tensor; none if it is absent, None if unknown."""
        if edge is None:
            return ()
        if edge not in self._values:
            self._values[edge] = None
            found = self._evaluated(edge, depth + 1) if depth < _MAX_DEPTH else None
            if found is None and (array := edge.constant()) is not None:
                is_small = array.dtype.kind in "iu" and array.size <= _MAX_INTEGERS
                found = tuple(array.ravel().tolist()) if is_small else None
            self._values[edge] = found if len(found or ()) <= _MAX_INTEGERS else None
        return self._values[edge]

    def axes(self, vertex: Vertex, rank: int, depth: int = 0) -> list[int] | None:
        """The axes or the permutation that a node is given, counted from the front."""
        given = self.integers(vertex.input(1), depth)
        if given is None or not all(-rank <= axis < rank for axis in given):
            return None
        axes = [axis % rank for axis in given]
        if vertex.kind == "Transpose":
            axes = axes or list(reversed(range(rank)))
            return axes if sorted(axes) == list(range(rank)) else None
        return axes if len(set(axes)) == len(axes) else None

    def _inferred(self, edge: Edge, depth: int) -> Integers | None:
        if (node := self._sequences.get(edge)) and node.x:
            sizes = dict(zip(node.x_axes, self.of(node.x, depth), strict=False))
            sizes |= {"d": node.directions, "v": node.hidden_size or 0}
            return tuple(sizes.get(axis) or self._open[edge, axis] for axis in node.y_axes)
        if not (vertex := edge.producer) or not (source := vertex.input(0)):
            return None
        if vertex.kind not in (*RESHAPES, *_ELEMENTWISE, "Transpose", "ReduceSum"):
            return None
        shape, given = self.of(source, depth), self.integers(vertex.input(1), depth)
        rank = len(shape) + len(given or ()) * (vertex.kind == "Unsqueeze")
        match vertex.kind, self.axes(vertex, rank, depth):
            case kind, _ if kind in _ELEMENTWISE:
                return shape
            case "Reshape", _ if given:
                return _reshaped(shape, given)
            case "Flatten", _ if isinstance(axis := vertex.attributes.get("axis", 1), int):
                return math.prod(shape[:axis]), math.prod(shape[axis:])
            case "Transpose", list(axes):
                return tuple(shape[axis] for axis in axes)
            case "Squeeze", list(axes) if all(shape[axis] == 1 for axis in axes):
                return tuple(n for k, n in enumerate(shape) if (k not in axes if axes else n != 1))
            case "Unsqueeze", list(axes):
                rest = iter(shape)
                return tuple(1 if k in axes else next(rest) for k in range(rank))
            case "ReduceSum", list(axes) if axes:
                keeps = vertex.attributes.get("keepdims", 1)
                return tuple(
                    1 if k in axes else n for k, n in enumerate(shape) if keeps or k not in axes
                )
        return None

    def _evaluated(self, edge: Edge, depth: int) -> Integers | None:
        if not (vertex := edge.producer) or not (source := vertex.input(0)):
            return None
        if vertex.kind == "Shape":
            start, end = vertex.attributes.get("start"), vertex.attributes.get("end")
            is_valid = isinstance(start, int | None) and isinstance(end, int | None)
            return self.of(source, depth)[start:end] if is_valid else None
        if vertex.kind not in (*RESHAPES, "Concat", "Gather", "Slice", "Mul", "ReduceProd"):
            return None
        inputs = [self.integers(one, depth) for one in vertex.inputs]
        if len(known := [one for one in inputs if one is not None]) < len(inputs):
            return None
        if vertex.kind not in RESHAPES and _may_be_matrix(vertex):
            return None
        vector, *rest = known
        match vertex.kind, rest:
            case kind, _ if kind in RESHAPES:
                return vector
            case "Concat", _:
                return tuple(itertools.chain(*known))
            case "Gather", [places, *_] if all(-len(vector) <= k < len(vector) for k in places):
                return tuple(vector[k] for k in places)
            case "Slice", [[_], [_], *_] if rest[3:] in ([], [()], [(1,)]):
                return vector[rest[0][0] : rest[1][0]]
            case "Mul", [[_]] if len(vector) == 1 and vector[0].bit_length() < _MAX_BITS:
                return (vector[0] * rest[0][0],)
            case "ReduceProd", _ if sum(size.bit_length() for size in vector) < _MAX_BITS:
                return (math.prod(vector),)
        return None


def _may_be_matrix(vertex: Vertex) -> bool:
    """Shapes are computed with vectors. A table of integers is left to constant folding."""
    return any(len(edge.declared or ()) > 1 for edge in vertex.inputs if edge)


def _reshaped(shape: Integers, target: Integers) -> Integers | None:
    sizes = [shape[k] if n == 0 and k < len(shape) else n for k, n in enumerate(target)]
    rest = math.prod(shape) // (math.prod(n for n in sizes if n != -1) or 1)
    result = tuple(rest if n == -1 else n for n in sizes)
    return result if math.prod(result) == math.prod(shape) and min(result) > 0 else None


class Arrangement(NamedTuple):
    """A tensor that holds a sequence: the sequence's axes in row-major order, and its own shape."""

    order: str
    sizes: Mapping[str, int]  # by the letters of `order`
    shape: Integers

    @classmethod
    def of(cls, axes: str, shape: Integers) -> "Arrangement | None":
        fits = len(axes) == len(shape)
        return cls(axes, dict(zip(axes, shape, strict=True)), shape) if fits else None

    def has_order(self, order: str) -> bool:
        """Whether the elements lie in that order. Axes of size 1 make no difference."""
        return self._long(self.order) == self._long(order)

    def is_laid_out(self, *axes: str) -> bool:
        """Whether the tensor has exactly these axes, each of one letter or several joined."""
        shape = tuple(math.prod(self.sizes.get(one, 1) for one in axis) for axis in axes)
        return shape == self.shape and self.has_order("".join(axes))

    def after(self, vertex: Vertex, shapes: Shapes) -> "Arrangement | None":
        """None unless the node provably only rearranges the sequence, or sums its directions."""
        order, shape = self.order, shapes.of(vertex.outputs[0])
        if vertex.kind not in RESHAPES:
            groups, axes = self._groups(), shapes.axes(vertex, len(self.shape))
            if groups is None or not axes:
                return None
            chosen = "".join(groups[axis] for axis in axes)
            if vertex.kind == "Transpose":
                order = chosen
            elif vertex.kind == "ReduceSum" and self._long(chosen) in ("", "d"):
                order = order.replace("d", "") if self._long(chosen) else order
            else:
                return None
        is_whole = math.prod(shape) == math.prod(self.sizes[letter] for letter in order)
        return Arrangement(order, self.sizes, shape) if is_whole else None

    def _long(self, order: str) -> str:
        return "".join(letter for letter in order if self.sizes.get(letter, 1) != 1)

    def _groups(self) -> list[str] | None:
        """The letters in each of the tensor's axes; None if a reshape has cut through one."""
        groups, rest = [], self.order
        for size in self.shape:
            count, held = int(size == 1 and bool(rest) and self.sizes[rest[0]] == 1), 1
            while held < size and count < len(rest):
                held, count = held * self.sizes[rest[count]], count + 1
            if held != size:
                return None
            groups.append(rest[:count])
            rest = rest[count:]
        return [*groups[:-1], groups[-1] + rest] if groups else None


def followed(
    start: Arrangement | None, chain: Iterable[Vertex], shapes: Shapes
) -> Arrangement | None:
    for vertex in chain:
        start = start and start.after(vertex, shapes)
    return start


def rearranges(*dtypes: str) -> Callable[[Vertex], bool]:
    """A test for the nodes that `Arrangement.after` follows. A Cast must be to one of `dtypes`."""
    return lambda vertex: (
        vertex.kind in (*RESHAPES, "Transpose", "ReduceSum")
        and bool(vertex.outputs)
        and (vertex.kind != "Cast" or vertex.attributes.get("dtype") in dtypes)
    )
