"""Code that packs a pass's weights as `Panels` describes. Threads share it by units."""

from collections.abc import Callable, Sequence
from functools import partial

from recurra.backends.cpu import abi
from recurra.backends.cpu.kernel import bfloat16
from recurra.backends.cpu.kernel.frame import Frame, Index, vector_loop
from recurra.backends.cpu.kernel.layout import KernelLayout, Place
from recurra.graph.nodes import Columns
from recurra.graph.operations import Op
from recurra.graph.stage import Products
from recurra.jit.flow import loop, table, when
from recurra.jit.ir import (
    F32,
    F64,
    I32,
    I64,
    IrValue,
    Pointer,
    at_most,
    coerce,
    const,
    select,
    shuffle,
)
from recurra.jit.record import Address, Integer, Record


class BlockAddress(Record):
    """Where one product's weights lie, when they are read in place."""

    address = Address()
    stride = Integer()  # elements


def block_addresses(
    layout: KernelLayout, stage: Products, start: Pointer, gate: Index
) -> BlockAddress:
    panels = layout.panels[stage]
    return BlockAddress(start + (gate + panels.number * panels.depth) * layout.lanes)


def swap_blocks(a: IrValue, b: IrValue, size: int) -> tuple[IrValue, IrValue]:
    """One round of a transposition: the odd blocks of `a` change places with the even of `b`."""
    lanes = a.type.lanes
    low = [lanes + k - size if k & size else k for k in range(lanes)]
    high = [lanes + k if k & size else k + size for k in range(lanes)]
    return shuffle(a, low, b), shuffle(a, high, b)


def emit_pack(frame: Frame, call: abi.Call, one: abi.PassRecord) -> None:
    layout, lanes = frame.layout, frame.layout.lanes

    def weights(number: Index) -> Pointer:
        return Pointer(
            call.slot(abi.ParameterRecord.at(one.parameters, number).slot).data, layout.element
        )

    for k, place in enumerate(layout.scalars.values()):  # every thread writes the same
        number = one.scalars[k]
        frame.at(place).store(number if layout.element == F64 else number.convert("fptrunc", F32))
    for node in layout.step.nodes:
        if node.op is Op.VECTOR:
            source = weights(layout.parameters[node.attr.name][0]) + node.attr.offset
            for vector, valid in vector_loop(node.width, lanes, *frame.own_vectors(node.width)):
                value = (source + vector * lanes).load(valid).padded(lanes)
                frame.at(layout.home[node], 0, vector).store(value)
    for stage, panels in layout.panels.items():
        if not layout.variant.formats or panels.format.parts:  # else see `prepacking`
            _pack_product(frame, stage, weights)


def _pack_product(frame: Frame, stage: Products, weights: Callable[[Index], Pointer]) -> None:
    layout, panels, first = frame.layout, frame.layout.panels[stage], stage.nodes[0]
    lanes, gates, terms = layout.lanes, len(stage.nodes), len(first.args)
    depth, line, form = first.args[0].width, panels.width * lanes, panels.format
    packed, own = frame.at(Place("packed", panels.offset)), frame.own_vectors(first.width)

    def target(vector: Index, gate: IrValue) -> Pointer:
        column = gate + vector * gates
        start = packed + column // panels.width * (panels.depth * line)
        return start + column % panels.width * lanes

    def located(places: list[Columns], index: IrValue) -> Pointer:
        numbers = table([layout.parameters[place.name][0] for place in places])
        return weights(numbers[index]) + table([place.offset for place in places])[index]

    blocks = [block for node in stage.nodes for block in node.attr.blocks]
    strides = [layout.parameters[block.name][1][1] for block in blocks]
    corners = [Columns(b.name, b.row * s + b.column) for b, s in zip(blocks, strides, strict=True)]
    with loop(0, gates) as gate:
        if first.attr.bias:
            bias = located([node.attr.bias for node in stage.nodes], gate)
            for vector, valid in vector_loop(first.width, lanes, *own):
                target(vector, gate).store((bias + vector * lanes).load(valid).padded(lanes))
        with loop(0, terms) as term:
            index = gate * terms + term
            source, stride = located(corners, index), table(strides)[index]
            lines = form.terms(depth) * (form.parts or 1)
            skipped = (term * lines + int(first.attr.bias is not None)) * line
            if layout.in_place:
                with when(coerce(I64, own[0]).equals(0)):
                    entry = block_addresses(layout, stage, packed, gate)
                    entry.address, entry.stride = source, stride
            elif form.parts:
                _pack_words(frame, stage, source, stride, partial(target, gate=gate), skipped)
            elif first.attr.transposed:
                with loop(0, depth, lanes) as band:  # rows whose cache lines are used up together
                    for vector, valid in vector_loop(first.width, lanes, *own):
                        start = target(vector, gate) + skipped
                        with loop(band, at_most(band + lanes, depth)) as k:
                            value = (source + k * stride + vector * lanes).load(valid)
                            (start + k * line).store(value.padded(lanes))
            else:
                with loop(*own) as unit:
                    # Lanes past the last unit repeat it.
                    rows = [at_most(unit * lanes + k, first.width - 1) for k in range(lanes)]
                    start = target(unit, gate) + skipped
                    transpose([source + row * stride for row in rows], depth, start, line)


def _pack_words(
    frame: Frame,
    stage: Products,
    source: Pointer,
    stride: IrValue,
    column: Callable[[Index], Pointer],
    skipped: IrValue,
) -> None:
    """Packs one block of a matrix as bfloat16. `column` gives a vector's place in its panel."""
    layout, panels, first = frame.layout, frame.layout.panels[stage], stage.nodes[0]
    lanes, line, depth = layout.lanes, panels.width * layout.lanes, first.args[0].width
    parts, terms, filled = panels.format.parts, panels.format.terms(depth), -(-depth // 2)
    own = frame.own_vectors(first.width)

    def store(start: Pointer, term: Index, words: Sequence[IrValue]) -> None:
        for part, vector in enumerate(words):
            (start + (term + part * terms) * line).store(vector)

    if first.attr.transposed:
        with loop(0, filled, lanes // 2) as band:  # rows whose cache lines are used up together
            for vector, valid in vector_loop(first.width, lanes, *own):
                start, top = column(vector) + skipped, source + vector * lanes
                with loop(band, at_most(band + lanes // 2, filled)) as k:
                    low, high = (v.padded(lanes) for v in row_pair(top, stride, k, depth, valid))
                    store(start, k, bfloat16.words_across(layout.level, low, high, parts))
    with loop(*own) as unit:
        start = column(unit) + skipped
        if not first.attr.transposed:
            rows = [
                source + at_most(unit * lanes + k, first.width - 1) * stride for k in range(lanes)
            ]
            for vector, valid in vector_loop(depth, 2 * lanes, 0, -(-depth // (2 * lanes))):
                loads = ((row + vector * (2 * lanes)).load(valid).padded(2 * lanes) for row in rows)
                words = [bfloat16.words_along(layout.level, values, parts) for values in loads]
                blocks = [_transposed(block) for block in zip(*words, strict=True)]
                for index in range(-(-valid // 2)):
                    store(start, vector * lanes + index, [block[index] for block in blocks])
        if filled < terms:
            with loop(filled, terms) as k:
                store(start, k, [const(I32.times(lanes), 0)] * parts)


def row_pair(top: Pointer, stride: Index, pair: IrValue, rows: Index, lanes: int) -> list[IrValue]:
    """Vectors from two neighbouring rows of a matrix. Past its `rows`, they are zeros."""
    return [
        select(row < rows, (top + at_most(row, rows - 1) * stride).load(lanes), 0.0)
        for row in (2 * pair, 2 * pair + 1)
    ]


def _transposed(vectors: Sequence[IrValue]) -> list[IrValue]:
    block, size = list(vectors), len(vectors)
    while size := size // 2:
        for k in (k for k in range(len(block)) if not k & size):
            block[k], block[k + size] = swap_blocks(block[k], block[k + size], size)
    return block


def transpose(rows: list[Pointer], depth: int, target: Pointer, line: int) -> None:
    """Writes the rows' first `depth` columns as vectors that lie `line` elements apart."""
    lanes = len(rows)
    for vector, valid in vector_loop(depth, lanes, 0, -(-depth // lanes)):
        block = _transposed([(row + vector * lanes).load(valid).padded(lanes) for row in rows])
        for k in range(valid):
            (target + vector * (lanes * line) + k * line).store(block[k])
