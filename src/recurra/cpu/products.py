"""Code for a matrix product of a range of records with packed weights."""

from collections.abc import Iterator, Sequence

from recurra.cpu import plan
from recurra.cpu.abi import LINE
from recurra.cpu.frame import Frame, Index
from recurra.cpu.layout import Place
from recurra.cpu.tile import UNROLL, Tile
from recurra.graph.stage import Products
from recurra.jit.flow import cases, either, loop, table
from recurra.jit.ir import Pointer, Value, at_most, const, select

_LATENCY_VECTORS = 8  # independent sums that keep two FMA units busy


def emit_products(
    stage: Products, frame: Frame, backwards: Value, descending: Value | None
) -> None:
    """Going through the panels `backwards` on every other step finds the last ones in cache.

    `descending` is given inside the time loop, and tells where the next step's tape lies.
    """
    layout, panels, gates = frame.layout, frame.layout.panels[stage], len(stage.nodes)
    edges = frame.own_vectors(stage.nodes[0].width)
    start, stop = ((edge * gates + panels.width - 1) // panels.width for edge in edges)
    tallest = plan.tile_height(panels.width, layout.isa)
    few = min(tallest // 2, 3)

    for is_few in either(frame.rows <= few):
        if is_few:  # too few rows to fill the registers: take several panels at once
            if frame.share is not None:
                _fetch_operands(stage, frame)
            for height in cases(frame.rows, range(1, few + 1)):
                most = layout.isa.accumulators // (height * panels.width)
                for index, count in _strips(stop - start, most, panels.width * height):
                    panel = select(backwards, stop - count - index, start + index)
                    _tile(stage, frame, 0, height, panel, count)
            continue
        # The rows are cut into tiles of nearly equal height: 8 is 4 + 4, not 6 + 2.
        tiles = (frame.rows + (tallest - 1)) // tallest
        short, tall = frame.rows // tiles, frame.rows % tiles
        with loop(start, stop) as panel, loop(0, tiles) as number:
            row = number * short + at_most(number, tall)
            size = select(number < tall, short + 1, short)
            ahead = _ahead(stage, frame, descending, panel, number, tiles)
            for height in cases(size, range(tallest, min(few, (tallest - 1) // 2), -1)):
                _tile(stage, frame, row, height, panel, 1, ahead)


def _fetch_operands(stage: Products, frame: Frame) -> None:
    """Other cores wrote parts of them: asking for all lines at once takes one trip, not many."""
    layout = frame.layout
    with loop(0, frame.rows) as row:
        for operand in stage.reads:
            with loop(0, operand.width, LINE // layout.itemsize) as column:
                (frame.at(layout.home[operand], row) + column).prefetch()


def _ahead(
    stage: Products, frame: Frame, descending: Value | None, panel: Value, tile: Value, tiles: Value
) -> list[tuple[Pointer, int]]:
    """What a tile prefetches, and at what pace: a product leaves the memory system time to spare.

    Of weights that outgrow the cache, each tile takes a quarter of the next panel. A step's
    tiles also share out the tape of the next step.
    """
    layout, panels, result = frame.layout, frame.layout.panels[stage], []
    if layout.streams:
        line = panels.width * layout.lanes
        quarter = panels.depth * line // UNROLL
        following = frame.at(Place("packed", panels.offset)) + (panel + 1) * (panels.depth * line)
        result.append((following + tile % UNROLL * quarter, line))
    if descending is not None and (stride := layout.strides["tape"]):
        share = stride * plan.tile_height(panels.width, layout.isa) // panels.number
        pace = min(-(-share // panels.depth), 2 * LINE // layout.itemsize // UNROLL) * UNROLL
        following = frame.at(Place("tape", 0), select(descending, -frame.rows, frame.rows))
        result.append((following + (panel * tiles + tile) * share, pace))
    return result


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


def _tile(
    stage: Products,
    frame: Frame,
    row: Index,
    height: int,
    panel: Value,
    count: int,
    ahead: Sequence[tuple[Pointer, int]] = (),
) -> None:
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
        later = [(address + term * (depth * pace // UNROLL), pace) for address, pace in ahead]
        tile.accumulate(depth, scalars, (weights + term * (depth * line), line, columns), later)

    home = layout.home[first]._replace(pitch=panels.width)
    result = frame.at(home, row, panel)
    for r, values in enumerate(tile.values):
        for v, value in enumerate(values):
            (result + (r * layout.strides[home.space] + v * lanes)).store(value)
