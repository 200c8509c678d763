"""Code for a matrix product of a range of records with packed weights."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from recurra.backends.cpu import plan
from recurra.backends.cpu.abi import LINE
from recurra.backends.cpu.kernel import amx, bfloat16
from recurra.backends.cpu.kernel.dynamic_quantization import quantize_row
from recurra.backends.cpu.kernel.frame import Frame, Index, vector_loop
from recurra.backends.cpu.kernel.layout import KernelLayout, Place
from recurra.backends.cpu.kernel.microkernel import UNROLL, Tile
from recurra.backends.cpu.kernel.weight_formats import TILE, Panels
from recurra.graph.stage import Products
from recurra.jit.flow import cases, either, loop, table, when
from recurra.jit.ir import IrValue, Pointer, Type, at_most, const, fma, select

_LATENCY_VECTORS = 8  # independent sums that keep two FMA units busy
_FEW_ROWS = 3


class _Operand(NamedTuple):
    rows: Pointer
    stride: int
    scales: Pointer | None  # of each row, if they are integers


def emit_products(
    stage: Products, frame: Frame, backwards: IrValue, descending: IrValue | None
) -> None:
    """Emits the product. Going through the panels `backwards` on every other step reuses
    those that are still in cache.

    `descending` is given inside the time loop, and tells where the next step's tape lies.
    """
    layout, first = frame.layout, stage.nodes[0]
    most_rows = layout.variant.records if descending is None else layout.variant.rows
    form, home = layout.panels[stage].format, layout.home[first.args[0]]
    if frame.share is not None:
        with when(frame.rows <= _FEW_ROWS):
            _fetch_operands(stage, frame)
    if form.columns == 1:
        operand = _Operand(frame.at(home._replace(offset=0)), layout.strides[home.space], None)
    else:
        operand = _rounded_operand(stage, frame)
    _tiles(stage, frame, operand, most_rows, backwards, descending)


def _rounded_operand(stage: Products, frame: Frame) -> _Operand:
    """Each thread makes its own copy of the rows, which needs no barrier."""
    layout, form = frame.layout, frame.layout.panels[stage].format
    copy, operands = layout.operand_copy(stage), stage.nodes[0].args
    rows, depth = Pointer(frame.bases["operands"], form.lane), operands[0].width
    scales = Pointer(rows + copy.words, layout.element)
    with loop(0, frame.rows) as row:
        for number, value in enumerate(operands):
            source = frame.at(layout.home[value], row)
            target = rows + (row * copy.stride + number * form.parts * copy.span)
            if form.integer:
                integers, unsigned = Pointer(target, form.integer), form.unsigned(layout.level)
                scales[row] = quantize_row(source, depth, layout.lanes, integers, unsigned)
                continue
            for vector, valid in vector_loop(depth, 2 * TILE, 0, -(-depth // (2 * TILE))):
                values = (source + vector * (2 * TILE)).load(valid).padded(2 * TILE)
                for k, words in enumerate(bfloat16.words_along(layout.level, values, form.parts)):
                    (target + (vector * TILE + k * copy.span)).store(words)
    return _Operand(rows, copy.stride, scales if form.integer else None)


def _tiles(
    stage: Products,
    frame: Frame,
    operand: _Operand,
    most_rows: int,
    backwards: IrValue,
    descending: IrValue | None,
) -> None:
    layout, panels, gates = frame.layout, frame.layout.panels[stage], len(stage.nodes)
    accumulators = layout.isa.accumulators - panels.format.temporaries(layout.isa)
    edges = frame.own_vectors(stage.nodes[0].width)
    start, stop = ((edge * gates + panels.width - 1) // panels.width for edge in edges)
    tallest = plan.tile_height(panels.registers, accumulators)
    few = min(max(tallest // 2, 1), _FEW_ROWS, most_rows)
    outcomes: Iterable[bool] = [False]  # only integer sums are alike on vectors and on tiles
    if not (panels.format.on_tiles and panels.format.parts):
        outcomes = either(frame.rows <= few) if few < most_rows else [True]

    for is_few in outcomes:
        if is_few:  # too few rows to fill the registers: take several panels at once
            for height in cases(frame.rows, range(1, few + 1)):
                room = accumulators - 2 * panels.paired  # for a mask, and the load that it splits
                most = room // (height * _registers(layout, panels, height))
                for index, count in _strips(stop - start, most, panels.registers * height):
                    panel = select(backwards, stop - count - index, start + index)
                    _tile(stage, frame, operand, 0, height, panel, count)
            continue
        if panels.format.on_tiles:
            with amx.configured(layout.level), loop(start, stop) as index:
                panel = select(backwards, stop - 1 - index + start, index)
                with loop(0, frame.rows, 2 * TILE) as row:
                    size = select(frame.rows - row > TILE, 2 * TILE, TILE)
                    for height in cases(size, [2 * TILE, TILE]):
                        _tile(stage, frame, operand, row, height, panel, 1)
            continue
        # The rows are cut into tiles of nearly equal height: 8 is 4 + 4, not 6 + 2.
        tiles = (frame.rows + (tallest - 1)) // tallest
        short, tall = frame.rows // tiles, frame.rows % tiles
        with loop(start, stop) as panel, loop(0, tiles) as number:
            row = number * short + at_most(number, tall)
            size = select(number < tall, short + 1, short)
            ahead = _ahead(stage, frame, descending, panel, number, tiles)
            for height in cases(
                size, range(min(tallest, most_rows), min(few, (tallest - 1) // 2), -1)
            ):
                _tile(stage, frame, operand, row, height, panel, 1, ahead)


def _registers(layout: KernelLayout, panels: Panels, height: int) -> int:
    """For each row of a panel. One row of float16 waits for the widening, which cores that run
    an instruction in two halves do sooner if they are given the halves."""
    whole = panels.joined * layout.lanes == 16
    halved = layout.isa.two_halves and whole and height == 1 and panels.format.name == "float16"
    return panels.registers * (1 + halved)


def _fetch_operands(stage: Products, frame: Frame) -> None:
    """Other cores wrote parts of them: asking for all lines at once takes one trip, not many."""
    layout = frame.layout
    with loop(0, frame.rows) as row:
        for operand in stage.reads:
            with loop(0, operand.width, LINE // layout.itemsize) as column:
                (frame.at(layout.home[operand], row) + column).prefetch()


def _ahead(
    stage: Products,
    frame: Frame,
    descending: IrValue | None,
    panel: IrValue,
    tile: IrValue,
    tiles: IrValue,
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
        pace = line * panels.format.lane.bits // layout.element.bits
        result.append((following + tile % UNROLL * quarter, pace))
    if descending is not None and (stride := layout.strides["tape"]):
        share = (
            stride * plan.tile_height(panels.registers, layout.isa.accumulators) // panels.number
        )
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


def _sums(layout: KernelLayout, stage: Products) -> list[tuple[int, int]]:
    """What a product adds up: (an operand's offset in its row, the number of a block of terms)."""
    form, operands = layout.panels[stage].format, stage.nodes[0].args
    if form.columns == 1:
        return [(layout.home[value].offset, k) for k, value in enumerate(operands)]
    span, parts = layout.operand_copy(stage).span, form.parts or 1
    return [
        ((k * parts + left) * span, k * parts + right)
        for left, right in bfloat16.partial_products(parts)
        for k in range(len(operands))
    ]


def _tile(
    stage: Products,
    frame: Frame,
    operand: _Operand,
    row: Index,
    height: int,
    panel: IrValue,
    count: int,
    ahead: Sequence[tuple[Pointer, int]] = (),
) -> None:
    layout, panels, first = frame.layout, frame.layout.panels[stage], stage.nodes[0]
    line, form = panels.width * layout.lanes, panels.format
    lanes = line // _registers(layout, panels, height)
    start = frame.at(Place("packed", panels.offset)) + panel * (panels.depth * line)
    has_bias = int(first.attr.bias is not None)

    def columns(element: Type) -> list[int]:
        size = panels.depth * line * layout.element.bits // element.bits
        return [p * size + v for p in range(count) for v in range(0, line, lanes)]

    def header(index: int, present: object, element: Type) -> list[IrValue]:
        """Each column's vector at `index` of its panel, or zeros."""
        base, zero = Pointer(start + index * line, element), const(element.times(lanes), 0)
        return [(base + column).load(lanes) if present else zero for column in columns(element)]

    if form.integer:
        initial = header(has_bias + 1, form.unsigned(layout.level), form.lane)
    else:
        initial = header(0, has_bias, layout.element)
    multiply_add = partial(form.multiply_add, layout.level)
    tile: Tile | amx.TileBlock
    if height < TILE:
        tile = Tile(
            height, initial, partial(form.widened, layout.level, panels.paired), multiply_add
        )
    else:
        valid = at_most(frame.rows - row, height)
        tile = amx.TileBlock(layout.level, height, valid, initial, multiply_add)

    weights = Pointer(start + (has_bias + form.header) * line, form.lane)
    offsets, blocks = zip(*_sums(layout, stage), strict=True)
    depth, record = form.terms(first.args[0].width), operand.rows + row * operand.stride
    with loop(0, len(offsets)) as term:
        scalars = record + (table(offsets)[term] if offsets[1:] else offsets[0]), 1, operand.stride
        later = [(address + term * (depth * pace // UNROLL), pace) for address, pace in ahead]
        block = table(blocks)[term] if form.parts > 1 else term
        vectors = weights + block * (depth * line), line, columns(form.lane)[:: 1 + panels.paired]
        tile.accumulate(depth, scalars, vectors, later)

    home = layout.home[first]._replace(pitch=panels.width)
    result = frame.at(home, row, panel)
    for r, values in tile.rows():
        if operand.scales is not None:
            scale = operand.scales[row + r].splat(lanes)
            factors = header(has_bias, True, layout.element), header(0, has_bias, layout.element)
            floats = [value.convert("sitofp", layout.element) * scale for value in values]
            values = list(map(fma, floats, *factors))
        for v, value in enumerate(values):
            (result + (r * layout.strides[home.space] + v * lanes)).store(value)
