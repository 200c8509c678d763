"""Rewrites a `Recurrence` whose values are all vectors as a cell, which the CUDA kernels can run.

Each node becomes the vector of its elements in row-major order. Whatever depends on the VECTOR
leaves alone becomes a parameter, which PyTorch computes ahead of the call.
"""

from collections.abc import Mapping

import numpy as np

from recurra.graph.axes import views
from recurra.graph.axes.index_maps import IndexMap, dot, row_major
from recurra.graph.axes.recurrence import Recurrence
from recurra.graph.cell import State
from recurra.graph.nodes import (
    Columns,
    OpNode,
    Product,
    Shape,
    WeightBlock,
    apply,
    constant,
    dependents,
)
from recurra.graph.operations import Op
from recurra.graph.parameters import Parameter
from recurra.graph.trace import RecordedCell, Recording, Setting, leaves_of
from recurra.torch.scanning.recording import Unsupported

_MOST_PIECES = 16  # of one value that is joined from slices
_LACKING = {
    Op.AXIS_MAX: "a maximum along an axis",
    Op.TAKE: "a look-up",
    Op.DETACH: "a detached value",
    Op.SURROGATE: "an autograd.Function",
}


class VectorCell(RecordedCell):
    """Its x and its further inputs are the INPUT and FIXED leaves. Its output joins all outputs."""

    __name__ = "scan"

    def __init__(self, recurrence: Recurrence, inert: frozenset[str]) -> None:
        """`inert` names the leaves that never have a gradient."""
        if recurrence.guards:
            raise _refusal("integers or checks")
        if not recurrence.updates:
            raise _refusal("no carry")
        leaves, nodes = recurrence.leaves, recurrence.nodes
        self.sequences = [name for name, n in leaves.items() if n.op in (Op.INPUT, Op.FIXED)]
        self.input_size = leaves[self.sequences[0]].width if self.sequences else 1
        self._inputs = {name: leaves[name].width for name in self.sequences[1:]}
        self._states = tuple(State(s.attr.name, 0.0, s.width) for s, _ in recurrence.updates)
        self.hidden_size = recurrence.updates[0].leaf.width
        self.parameters: dict[str, tuple[OpNode, Shape]] = {}  # what each is, and its shape
        given = leaves_of(self._states, self._inputs, self.input_size, self.hidden_size)
        x, *others = (value.node for value in given)
        names = [*(state.name for state in self._states), *self._inputs, *self.sequences[:1]]
        self._done = {leaves[name]: new for name, new in zip(names, [*others, x], strict=False)}
        self._varying = dependents(nodes, self._done.__contains__)
        self._active = _active(nodes, {node for name, node in leaves.items() if name not in inert})
        for node in nodes:  # in order, so that no chain of calls grows long
            if node in self._varying and node.op is not Op.VIEW and not self._is_term(node):
                self._vector(node)
        news = [self._vector(update.new) for update in recurrence.updates]
        outputs = [self._vector(value) for _, value in recurrence.outputs]
        self._results = _joined(outputs or news[:1]), *news

    @property
    def states(self) -> tuple[State, ...]:
        return self._states

    @property
    def inputs(self) -> Mapping[str, int]:
        return self._inputs

    def recording(self, setting: Setting) -> Recording:
        declared = (Parameter(name, shape) for name, (_, shape) in self.parameters.items())
        return Recording(tuple(declared), self._results)

    def _is_term(self, node: OpNode) -> bool:
        """Whether it may be the inside of a matrix product, which is never made as a vector."""
        return node.op is Op.MUL and len(node.shape) > 1

    def _declared(self, node: OpNode, shape: Shape) -> str:
        known = [name for name, entry in self.parameters.items() if entry == (node, shape)]
        name = known[0] if known else f"p{len(self.parameters)}"
        self.parameters[name] = node, shape
        return name

    def _vector(self, node: OpNode) -> OpNode:
        if node not in self._done:
            self._done[node] = self._translated(node)
        return self._done[node]

    def _translated(self, node: OpNode) -> OpNode:
        if node.op is Op.CONSTANT:
            return constant(node.attr, node.width)
        if views.seen_through(node)[0] not in self._varying:
            return OpNode(Op.VECTOR, node.width, attr=Columns(self._declared(node, (node.width,))))
        if node.op.is_elementwise:
            return apply(node.op, *map(self._vector, node.args))
        first = node.args[0]
        match node.op:
            case Op.VIEW:
                return _gathered(self._vector(first), _offsets(node.attr, node.shape, first.shape))
            case Op.PLACE:
                return self._placed(node)
            case Op.AXIS_SUM:
                return self._sum(node)
            case Op.DETACH if first not in self._active:
                return self._vector(first)
        raise _refusal(_LACKING.get(node.op, "matrices"))

    def _placed(self, node: OpNode) -> OpNode:
        """Each element is read from the pieces, joined end to end, or from a zero after them."""
        pieces = [self._vector(piece) for piece in node.args]
        zero = sum(piece.width for piece in pieces)
        where = [_offsets(to, piece.shape, node.shape) for piece, to in views.pieces(node)]
        if len(np.unique(targets := np.concatenate(where))) < zero:
            raise _refusal("overlapping pieces")
        sources = np.full(node.width, zero)
        sources[targets] = np.arange(zero)
        return _gathered(_joined([*pieces, constant(0)]), sources)

    def _sum(self, node: OpNode) -> OpNode:
        (terms,), summed = node.args, list(node.attr)
        kept = [k for k in range(len(terms.shape)) if k not in summed]
        if not kept:
            return self._vector(terms).sum()
        for operand, matrix in (terms.args, terms.args[::-1]) if terms.op is Op.MUL else ():
            if matrix not in self._varying and {*views.moving_axes(operand)} <= {*summed}:
                vector, order = self._vector(views.without_axes(operand, kept)), [*kept, *summed]
                shape = tuple(terms.shape[k] for k in order)
                matrix = views.view(matrix, shape, IndexMap.of_axes(order, len(order)))
                block = WeightBlock(self._declared(matrix, (node.width, vector.width)))
                return OpNode(Op.PRODUCT, node.width, (vector,), Product((block,)))
        raise _refusal("matrices")


def _refusal(what: str) -> Unsupported:
    return Unsupported(f"has {what}, which the CUDA kernels do not take")


def _active(nodes: list[OpNode], sources: set[OpNode]) -> set[OpNode]:
    """The nodes that would pass a gradient on to one of the sources."""
    active = set(sources)
    for node in nodes:
        if not node.op.stops_gradients and not active.isdisjoint(node.args[node.op is Op.WHERE :]):
            active.add(node)
    return active


def _offsets(index: IndexMap, source: Shape, target: Shape) -> np.ndarray:
    strides = row_major(target)
    offsets = np.array([dot(index.origin, strides)])
    for length, step in zip(source, index.steps, strict=True):
        offsets = (offsets[:, None] + np.arange(length) * dot(step, strides)).ravel()
    return offsets


def _joined(pieces: list[OpNode]) -> OpNode:
    width = sum(piece.width for piece in pieces)
    return pieces[0] if len(pieces) == 1 else OpNode(Op.CONCAT, width, tuple(pieces))


def _gathered(vector: OpNode, offsets: np.ndarray) -> OpNode:
    """The elements at `offsets`, as slices and as repeats of one element."""
    pieces: list[OpNode] = []
    while len(offsets):
        if len(pieces) == _MOST_PIECES:
            raise _refusal("matrices")
        step = int(len(offsets) == 1 or offsets[1] != offsets[0])
        breaks = np.flatnonzero(np.diff(offsets) != step)
        count = int(breaks[0]) + 1 if len(breaks) else len(offsets)
        piece = vector
        if (width := count if step else 1) < vector.width:
            piece = OpNode(Op.SLICE, width, (vector,), int(offsets[0]))
        pieces.append(piece.broadcast(count))
        offsets = offsets[count:]
    return _joined(pieces)
