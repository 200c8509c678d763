"""Code for a map: element-wise work, and row sums, over a range of records."""

from collections.abc import Sequence

from recurra.cpu.frame import Frame, Index, vector_loop
from recurra.cpu.functions import FUNCTIONS
from recurra.graph.nodes import Node
from recurra.graph.stage import Map
from recurra.jit.flow import Variable, loop
from recurra.jit.ir import Value, const, joined, lane_numbers, select

_LIGHT_NODES = 4  # a map of fewer operations gains nothing from interleaving


def splits_rows(stage: Map) -> bool:
    """A sum is never divided among threads, since its bits would depend on their number."""
    return stage.width == 1 or any(node.op == "sum" for node in stage.nodes)


def emit_map(stage: Map, frame: Frame) -> None:
    layout = frame.layout
    rows: tuple[Index, Index] = (0, frame.rows)
    vectors: tuple[Index, Index] = (0, layout.vectors(stage.width))
    if splits_rows(stage):
        rows = frame.own_rows()
    else:
        vectors = frame.own_vectors(stage.width)
    first, stop = rows
    if (height := layout.isa.map_rows) > 1 and len(stage.nodes) >= _LIGHT_NODES:
        rest = stop - (stop - first) % height
        with loop(first, rest, height) as row:
            _rows(stage, frame, [row + k for k in range(height)], *vectors)
        first = rest
    with loop(first, stop) as row:
        _rows(stage, frame, [row], *vectors)


def total(vector: Value) -> Value:
    """The sum of the lanes, in a fixed order."""
    while (half := vector.type.lanes // 2) > 0:
        vector = vector.part(0, half) + vector.part(half, half)
    return vector.lane(0)


def _rows(stage: Map, frame: Frame, rows: Sequence[Index], start: Index, stop: Index) -> None:
    """The rows' vectors are joined into one long one, which LLVM runs as interleaved pieces."""
    layout, lanes = frame.layout, frame.layout.lanes
    wide = layout.element.times(lanes * len(rows))
    sums = {node: Variable(const(wide, 0)) for node in stage.nodes if node.op == "sum"}
    fixed: dict[Node, Value] = {}
    for node in stage.nodes:
        if node.op == "constant":
            fixed[node] = const(wide, node.attr)
        elif node.op == "broadcast":
            home = layout.home[node.args[0]]
            fixed[node] = joined([frame.at(home, row).load().splat(lanes) for row in rows])

    # Only a sum has to tell a partial vector from a whole one.
    width = stage.width if sums else layout.vectors(stage.width) * lanes
    for vector, valid in vector_loop(width, lanes, start, stop):
        values = dict(fixed)
        for node in stage.reads:
            if node.width == stage.width:
                places = [frame.at(layout.home[node], row, vector) for row in rows]
                values[node] = joined([place.load(lanes) for place in places])
        for node in stage.nodes:
            if node.op == "sum":
                term = values[node.args[0]]
                if valid < lanes:
                    term = select(joined([lane_numbers(lanes)] * len(rows)) < valid, term, 0.0)
                sums[node].add(term)
            elif node not in values:
                values[node] = FUNCTIONS[node.op](*(values[a] for a in node.args))
        for node, value in values.items():
            for place in layout.stores.get((stage, node), ()):
                for k, row in enumerate(rows):
                    frame.at(place, row, vector).store(value.part(k * lanes, lanes))

    for node, accumulator in sums.items():
        for k, row in enumerate(rows):
            result = total(accumulator.value.part(k * lanes, lanes))
            frame.at(layout.home[node], row).store(result.splat(lanes))
