"""Emits a fused loop: element-wise operations and row sums, over a range of records."""

import itertools
from collections.abc import Iterator, Sequence

from recurra.backends.cpu.kernel.frame import Frame, Index
from recurra.backends.cpu.kernel.layout import Place
from recurra.backends.cpu.kernel.vector_math import FUNCTIONS
from recurra.graph.operations import Op
from recurra.graph.stage import FusedLoop
from recurra.jit.flow import Variable, loop
from recurra.jit.ir import IrValue, Pointer, const, joined, lane_numbers, select


def splits_rows(stage: FusedLoop) -> bool:
    """Whether threads divide its rows: a sum cut by columns would round by thread count."""
    return stage.width == 1 or any(node.op is Op.SUM for node in stage.nodes)


def emit_fused_loop(stage: FusedLoop, frame: Frame) -> None:
    """Several vectors go through the loop together, to hide the latency of its operations.

    They are neighbours in a row, so that stores fill whole cache lines, or, if rows are too
    short for that and there are several, the same vector of neighbouring rows.
    """
    layout, together = frame.layout, frame.layout.isa.interleave
    rows: tuple[Index, Index] = (0, frame.rows)
    vectors: tuple[Index, Index] = (0, layout.vectors(stage.width))
    if splits_rows(stage):
        rows = frame.own_rows()
    else:
        vectors = frame.own_vectors(stage.width)
    short = stage.width < together * layout.lanes
    for row, height in _runs(*rows, together if short else 1):
        along = together if height == 1 else 1
        # A row's sum must run in the same order alone as beside other rows.
        chains = 1 if short else together
        _rows(stage, frame, [row + k for k in range(height)], vectors, along, chains)


def _runs(start: Index, stop: Index, size: int) -> Iterator[tuple[Index, int]]:
    """Writes loops over a range in runs of `size`, and then in shorter ones: (first, count)."""
    while size:
        end = stop - (stop - start) % size if size > 1 else stop
        known = isinstance(start, int) and isinstance(end, int)
        if not known or start != end:
            with loop(start, end, size) as first:
                yield first, size
        start, size = end, size // 2 if known else size // 4 or int(size > 1)


def _rows(
    stage: FusedLoop,
    frame: Frame,
    rows: Sequence[Index],
    vectors: tuple[Index, Index],
    together: int,
    chains: int,
) -> None:
    """Takes `together` vectors of each row at a time. A row's sum has `chains` accumulators."""
    layout, lanes = frame.layout, frame.layout.lanes
    zero = const(layout.element.times(lanes), 0)
    sums = {
        node: [[Variable(zero) for _ in range(chains)] for _ in rows]
        for node in stage.nodes
        if node.op is Op.SUM
    }
    splats = {
        node: [frame.at(layout.home[node.args[0]], row).load().splat(lanes) for row in rows]
        for node in stage.nodes
        if node.op is Op.BROADCAST
    }

    records = [frame.at_row(row) for row in rows]

    def evaluate(vector: Index, count: int, valid: int = lanes) -> None:
        """The vectors are joined into one long one, which LLVM runs as interleaved pieces."""
        spots = list(itertools.product(range(len(rows)), range(count)))

        def addresses(place: Place) -> list[Pointer]:
            return [records[r].at(place, 0, vector) + k * place.pitch * lanes for r, k in spots]

        values = {
            node: joined([address.load(lanes) for address in addresses(layout.home[node])])
            for node in stage.reads
            if node.width == stage.width
        }
        for node in stage.nodes:
            if node.op is Op.CONSTANT:
                values[node] = const(layout.element.times(lanes * len(spots)), node.attr)
            elif node.op is Op.SCALAR:
                values[node] = frame.at(layout.scalars[node.attr]).load().splat(lanes * len(spots))
            elif node.op is Op.BROADCAST:
                values[node] = joined([splats[node][r] for r, _ in spots])
            elif node.op is not Op.SUM:
                values[node] = FUNCTIONS[node.op](*(values[a] for a in node.args))
        for node, value in values.items():
            for place in layout.stores.get((stage, node), ()):
                for n, address in enumerate(addresses(place)):
                    address.store(value.part(n * lanes, lanes))
        for node, (n, (r, k)) in itertools.product(sums, enumerate(spots)):
            term = values[node.args[0]].part(n * lanes, lanes)
            if valid < lanes:
                term = select(lane_numbers(lanes) < valid, term, 0.0)
            sums[node][r][k % chains].add(term)

    # Only a sum has to tell a partial vector from a whole one.
    full, rest = divmod(stage.width, lanes)
    for vector, count in _runs(*((0, full) if sums else vectors), together):
        evaluate(vector, count)
    if sums and rest:
        evaluate(full, 1, rest)
    for node, accumulators in sums.items():
        for row, parts in zip(rows, accumulators, strict=True):
            result = joined([part.value for part in parts]).reduced(IrValue.__add__)
            frame.at(layout.home[node], row).store(result.splat(lanes))
    stored = (p for (one, _), places in layout.stores.items() if one is stage for p in places)
    frame.clear_padding(stored, rows, vectors)
