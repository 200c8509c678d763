"""Emits a matrix product that reads the caller's row-major weights where they lie.

Each result is a dot product that must be summed across a vector's lanes, which the packed product
avoids. But a call of few rows saves the packing.
"""

from recurra.backends.cpu.kernel.frame import Frame, vector_loop
from recurra.backends.cpu.kernel.layout import Place
from recurra.backends.cpu.kernel.packing import block_addresses, swap_blocks
from recurra.graph.stage import Products
from recurra.jit.flow import Variable, loop
from recurra.jit.ir import IrValue, Pointer, at_most, const, fma

_HEIGHT = 3  # rows in a tile


def emit_in_place(stage: Products, frame: Frame) -> None:
    layout, panels, first = frame.layout, frame.layout.panels[stage], stage.nodes[0]
    lanes, gates, (operand,) = layout.lanes, len(stage.nodes), first.args
    biases, home = frame.at(Place("packed", panels.offset)), layout.home[first]._replace(pitch=1)
    whole = frame.rows - frame.rows % _HEIGHT
    with loop(0, gates) as gate:
        entry = block_addresses(layout, stage, biases, gate)
        matrix, stride = Pointer(entry.address, layout.element), entry.stride
        with loop(*frame.own_vectors(first.width)) as vector:
            column = vector * gates + gate
            units = [at_most(vector * lanes + k, first.width - 1) for k in range(lanes)]
            weights = [matrix + unit * stride for unit in units]
            for start, stop, height in (0, whole, _HEIGHT), (whole, frame.rows, 1):
                across = min(lanes, 1 << (layout.isa.accumulators // height).bit_length() - 1)
                passes = lanes // across
                with loop(start, stop, height) as row:
                    rows = [frame.at(layout.home[operand], row + r) for r in range(height)]
                    # Each pass of a tall tile prefetches one row of the next vector's weights.
                    ahead = [
                        weights[0] + ((row // height * passes + k) % lanes + lanes) * stride
                        for k in range(passes * (height > 1))
                    ]
                    sums = _partial_sums(weights, rows, operand.width, across, ahead)
                    for r, result in enumerate(map(_totals, sums)):
                        if first.attr.bias:
                            result += (biases + column * lanes).load(lanes)
                        frame.at(home, row + r, column).store(result)


def _partial_sums(
    weights: list[Pointer], rows: list[Pointer], depth: int, across: int, ahead: list[Pointer]
) -> list[list[IrValue]]:
    """For each row and each of `weights`, a vector whose lanes add up to their dot product.

    One pass keeps the sums of all rows with `across` weights in registers.
    """
    lanes = len(weights)
    zero = const(rows[0].element.times(lanes), 0)
    sums: list[list[IrValue]] = [[] for _ in rows]
    for first in range(0, lanes, across):
        tile = [[Variable(zero) for _ in range(across)] for _ in rows]
        for vector, valid in vector_loop(depth, lanes, 0, -(-depth // lanes)):
            xs = [(row + vector * lanes).load(valid).padded(lanes) for row in rows]
            if ahead:
                (ahead[first // across] + vector * lanes).prefetch(2)
            for k, weight in enumerate(weights[first : first + across]):
                w = (weight + vector * lanes).load(valid).padded(lanes)
                for x, variables in zip(xs, tile, strict=True):
                    variables[k].set(fma(w, x, variables[k].value))
        for own, variables in zip(sums, tile, strict=True):
            own += [variable.value for variable in variables]
    return sums


def _totals(parts: list[IrValue]) -> IrValue:
    """A vector whose lane `k` is the sum of `parts[k]`: a transposition that adds as it goes."""
    while (half := len(parts) // 2) > 0:
        pairs = (swap_blocks(parts[k], parts[k + half], half) for k in range(half))
        parts = [a + b for a, b in pairs]
    return parts[0]
