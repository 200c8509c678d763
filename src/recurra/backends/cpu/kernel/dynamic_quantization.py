"""Emits dynamic quantization: a row of a product's operand becomes integers and one scale."""

from collections.abc import Callable

from recurra.backends.cpu.kernel.frame import vector_loop
from recurra.jit.flow import Variable
from recurra.jit.ir import (
    F32,
    I8,
    I32,
    IrValue,
    Pointer,
    at_least,
    const,
    elementwise,
    fma,
    lane_numbers,
    select,
)

# Rows of 16-bit operands and weights are scaled to these lengths, whose product is below 2**31
# even after rounding. So no dot product overflows, however long it is.
OPERAND_LENGTH, WEIGHT_LENGTH = 32767, 65000
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the lowest bits
_SMALLEST = 1e-30  # a row whose values are all far below this counts as zero


def quantize_row(
    source: Pointer, width: int, lanes: int, target: Pointer, unsigned: bool
) -> IrValue:
    """Gives the scale: NaN for a row that is not finite, which makes all of its products NaN."""

    def each(emit: Callable[[IrValue, IrValue | int], None]) -> None:
        for vector, valid in vector_loop(width, lanes, 0, -(-width // lanes)):
            value = (source + vector * lanes).load(lanes)
            emit(
                select(lane_numbers(lanes) < valid, value, 0.0) if valid < lanes else value, vector
            )

    largest = Variable(const(I32.times(lanes), 0))  # as integers, where NaN is largest of all
    each(lambda v, _: largest.set(at_least(largest.value, v.convert("bitcast", I32) & 0x7FFFFFFF)))
    peak = at_least(largest.value.reduced(at_least).convert("bitcast", F32), _SMALLEST)
    gain = const(F32, 127)
    if target.element != I8:
        inverse, squares = (1.0 / peak).splat(lanes), Variable(const(F32.times(lanes), 0))
        each(lambda v, _: squares.set(fma(unit := v * inverse, unit, squares.value)))
        total = at_least(squares.value.reduced(IrValue.__add__), 1.0)
        gain = OPERAND_LENGTH / elementwise("sqrt", total)
    factor = (gain / peak).splat(lanes)

    def store(value: IrValue, vector: IrValue | int) -> None:
        bits = fma(value, factor, _ROUNDER + 128 * unsigned).convert("bitcast", I32)
        (target + vector * lanes).store(bits.convert("trunc", target.element))

    each(store)
    return peak / gain + (peak - peak)
