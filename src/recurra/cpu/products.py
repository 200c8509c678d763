"""Code for a matrix product of a range of records with packed weights."""

from collections.abc import Iterator

from recurra.cpu import plan
from recurra.cpu.frame import Frame, Index
from recurra.cpu.layout import Place
from recurra.cpu.tile import Tile
from recurra.graph.stage import Products
from recurra.jit.flow import Variable, cases, either, loop, table, while_
from recurra.jit.ir import Value, const, select

_LATENCY_VECTORS = 8  # independent sums that keep two FMA units busy


def emit_products(stage: Products, frame: Frame, backwards: Value) -> None:
    """Going through the panels `backwards` on every other step finds the last ones in cache."""
    layout, panels, gates = frame.layout, frame.layout.panels[stage], len(stage.nodes)
    edges = frame.own_vectors(stage.nodes[0].width)
    start, stop = ((edge * gates + panels.width - 1) // panels.width for edge in edges)
    tallest = plan.tile_height(panels.width, layout.isa)
    few = min(tallest // 2, 3)

    def panel(index: Index, count: int) -> Value:
        return select(backwards, stop - count - index, start + index)

    for is_few in either(frame.rows <= few):
        if is_few:  # too few rows to fill the registers: take several panels at once
            for height in cases(frame.rows, range(1, few + 1)):
                most = layout.isa.accumulators // (height * panels.width)
                for index, count in _strips(stop - start, most, panels.width * height):
                    _tile(stage, frame, 0, height, panel(index, count), count)
            continue
        # The rows are cut into tiles of nearly equal height: 8 is 4 + 4, not 6 + 2.
        tiles = (frame.rows + (tallest - 1)) // tallest
        short = frame.rows // tiles
        tall_rows = (frame.rows % tiles) * (short + 1)
        with loop(0, stop - start) as index:
            row, current = Variable(0), panel(index, 1)
            with while_(lambda: row.value < frame.rows):  # noqa: B023 (called at once)
                size = select(row.value < tall_rows, short + 1, short)
                for height in cases(size, range(tallest, min(few, (tallest - 1) // 2), -1)):
                    _tile(stage, frame, row.value, height, current, 1)
                row.add(size)


def _strips(panels: Index, most: int, sums_per_panel: int) -> Iterator[tuple[Index, int]]:
    """Writes loops that cover the panels with strips: (first panel, number of panels)."""
    if isinstance(panels, int):
        strips = -(-panels // most)
        size, longer = divmod(panels, strips)
        edge = longer * (size + 1)
        for start, stop, count in ((0, edge, size + 1), (edge, panels, size)):
            if stop > start:
                with loop(start, stop, count) as index:
                    yield index, count
        return
    done: Index = 0
    count = min(most, -(-_LATENCY_VECTORS // sums_per_panel))
    while count:
        stop_at = panels - (panels - done) % count
        with loop(done, stop_at, count) as index:
            yield index, count
        done, count = stop_at, count // 2


def _tile(stage: Products, frame: Frame, row: Index, height: int, panel: Value, count: int) -> None:
    layout, panels, first = frame.layout, frame.layout.panels[stage], stage.nodes[0]
    lanes, line = layout.lanes, panels.width * layout.lanes
    weights = frame.at(Place("packed", panels.offset)) + panel * (panels.depth * line)
    columns = [p * panels.depth * line + v for p in range(count) for v in range(0, line, lanes)]
    if first.attr.bias:
        tile = Tile(height, [(weights + column).load(lanes) for column in columns])
        weights += line
    else:
        tile = Tile(height, [const(layout.element.times(lanes), 0)] * len(columns))

    homes, depth = [layout.home[operand] for operand in first.args], first.args[0].width
    record = frame.at(homes[0]._replace(offset=0), row)
    with loop(0, len(homes)) as term:
        offset = table([home.offset for home in homes])[term] if homes[1:] else homes[0].offset
        scalars = record + offset, 1, layout.strides[homes[0].space]
        tile.accumulate(depth, scalars, (weights + term * (depth * line), line, columns))

    home = layout.home[first]._replace(pitch=panels.width)
    result = frame.at(home, row, panel)
    for r, values in enumerate(tile.values):
        for v, value in enumerate(values):
            (result + (r * layout.strides[home.space] + v * lanes)).store(value)
