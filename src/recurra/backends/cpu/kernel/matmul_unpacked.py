"""Code for a matrix product that reads the caller's row-major weights where they lie.

It runs at under half the rate of the packed one, but a call of a few rows saves the packing.
"""

from recurra.backends.cpu.kernel.frame import Frame, vector_loop
from recurra.backends.cpu.kernel.layout import Place
from recurra.backends.cpu.kernel.packing import block_addresses, swap_blocks
from recurra.graph.stage import Products
from recurra.jit.flow import Variable, loop
from recurra.jit.ir import IrValue, Pointer, at_most, const, fma


def emit_in_place(stage: Products, frame: Frame) -> None:
    layout, panels, first = frame.layout, frame.layout.panels[stage], stage.nodes[0]
    lanes, gates, (operand,) = layout.lanes, len(stage.nodes), first.args
    biases = frame.at(Place("packed", panels.offset))
    with loop(0, gates) as gate:
        entry = block_addresses(layout, stage, biases, gate)
        matrix, stride = Pointer(entry.address, layout.element), entry.stride
        with loop(*frame.own_vectors(first.width)) as vector:
            column = vector * gates + gate
            units = [at_most(vector * lanes + k, first.width - 1) for k in range(lanes)]
            weights = [matrix + unit * stride for unit in units]
            with loop(0, frame.rows) as row:
                result = _dots(weights, frame.at(layout.home[operand], row), operand.width)
                if first.attr.bias:
                    result += (biases + column * lanes).load(lanes)
                frame.at(layout.home[first]._replace(pitch=1), row, column).store(result)


def _dots(weights: list[Pointer], operand: Pointer, width: int) -> IrValue:
    """A vector whose lane `k` is the dot product of the operand with `weights[k]`."""
    lanes = len(weights)
    sums = [Variable(const(operand.element.times(lanes), 0)) for _ in weights]
    for vector, valid in vector_loop(width, lanes, 0, -(-width // lanes)):
        x = (operand + vector * lanes).load(valid).padded(lanes)
        for variable, row in zip(sums, weights, strict=True):
            variable.set(fma((row + vector * lanes).load(valid).padded(lanes), x, variable.value))
    parts = [variable.value for variable in sums]
    while (half := len(parts) // 2) > 0:  # a transposition that adds as it goes
        pairs = (swap_blocks(parts[k], parts[k + half], half) for k in range(half))
        parts = [a + b for a, b in pairs]
    return parts[0]
