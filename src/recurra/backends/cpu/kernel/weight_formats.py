"""Packed weights: their formats, the instructions that multiply with each, and their panels.

A product is a sum of terms. In each, one lane of a vector holds one weight, or a 32-bit word of
integer or bfloat16 weights for neighbouring columns. Integer sums are exact, and alike on every
target.
"""

from __future__ import annotations

from typing import NamedTuple

from recurra.backends.cpu import plan
from recurra.backends.cpu.hardware import Isa
from recurra.backends.cpu.kernel import bfloat16, integer_dots
from recurra.graph.stage import Products
from recurra.jit.ir import F16, F32, F64, I8, I16, I32, IrValue, Type, at_most, fma, joined

TILE = 16  # the rows of an AMX tile, and the words in each


class WeightFormat(NamedTuple):
    name: str
    lane: Type  # what one lane of a term holds
    integer: Type | None = None  # what weights and operands are, if not floats
    parts: int = 0  # the bfloat16 numbers that each weight and operand is split into, if any
    on_tiles: bool = False  # AMX multiplies it
    # A vector holds the low halves of its words, and then the high ones. Those are the operands
    # of NEON's widening multiplies, which then need no shuffle.
    halved: bool = False

    @property
    def columns(self) -> int:
        """Of the matrix, in one term."""
        return self.lane.bits // self.integer.bits if self.integer else 1 + bool(self.parts)

    @property
    def header(self) -> int:
        """The vectors between a column's bias and its terms."""
        return (self.integer is not None) + (self.integer == I8)

    def terms(self, depth: int) -> int:
        """Of each part. Those past the matrix's columns are zeros."""
        granule = TILE if self.on_tiles else 1
        return -(-depth // (self.columns * granule)) * granule

    def unsigned(self, level: Isa) -> bool:
        """Whether the instructions want the operand's bytes with 128 added."""
        return self.integer == I8 and level.byte_dot in ("pairs", "vnni") and not self.halved

    def temporaries(self, isa: Isa) -> int:
        """The registers that a tile gives up for this format."""
        if self.parts:
            return 2 * (not isa.bfloat16_dot)
        if self.halved and self.integer == I8:  # each sum has a product of 16 bits under way
            return 2 * isa.accumulators // 5
        return 2 * (self.integer is not None and isa.byte_dot not in ("vnni", "sdot"))

    def widened(self, level: Isa, paired: bool, weights: IrValue) -> list[IrValue]:
        """The registers that one load gives. See `Panels.paired`."""
        if paired:
            return bfloat16.unpaired(weights.viewed(I32))
        if self.name == "bfloat16":
            return [bfloat16.widened(weights)]
        if self.name == "float16" and level.converts_half:
            return [weights.convert("bitcast", F16).convert("fpext", F32)]
        return [_widened_half(weights) if self.name == "float16" else weights]

    def multiply_add(
        self, level: Isa, operand: IrValue, weights: IrValue, total: IrValue
    ) -> IrValue:
        """`level` is the one whose instructions may be used; its vectors may be shorter."""
        if self.columns == 1:
            return fma(operand, weights, total)
        lanes = min(total.type.lanes, max(level.vector_bytes // 4, 1))
        of_bytes, of_shorts = integer_dots.dots(level, self.halved)
        dot = bfloat16.dot if self.parts else of_bytes if self.integer == I8 else of_shorts
        starts = range(0, total.type.lanes, lanes)
        return joined(
            [dot(level, *(v.part(k, lanes) for v in (operand, weights, total))) for k in starts]
        )


FORMATS = {  # widest first
    form.name: form
    for form in (
        WeightFormat("float64", F64),
        WeightFormat("float32", F32),
        WeightFormat("float16", I16),
        WeightFormat("bfloat16", I16),
        WeightFormat("int16", I32, I16),
        WeightFormat("int8", I32, I8),
    )
}
_SPLIT_NAMES = "bfloat16 pairs", "float32 in 2 bfloat16 parts", "float32 in 3 bfloat16 parts"


def multiplied_as(
    stored: WeightFormat, precision: str, isa: Isa, shape: tuple[int, int], few_rows: bool = False
) -> WeightFormat:
    """The fastest format that `precision` allows for a matrix of `shape`: (depth, columns).

    `few_rows` promises that a product will wait for its weights, and not for its arithmetic.
    """
    if stored.integer:
        form = FORMATS["int8"] if precision == "medium" else stored
        fills_tiles = shape[0] >= 2 * TILE and shape[1] >= TILE
        has_dot = form.integer == I8 and isa.byte_dot
        halved = isa.architecture in ("aarch64", "armv7") and not has_dot
        on_tiles = isa.has_tiles and form.integer == I8 and fills_tiles
        return form._replace(on_tiles=on_tiles, halved=halved)
    if precision == "medium":
        parts = int(stored.lane != F64 and bool(isa.bfloat16_dot or few_rows))
    elif isa.has_tiles and stored.lane == F32 and not few_rows:
        parts = 2 if precision == "high" else 3 * isa.splits_float32
    else:
        parts = 0
    if not parts or (isa.has_tiles and min(shape) < TILE):
        return stored
    return WeightFormat(_SPLIT_NAMES[parts - 1], I32, None, parts, isa.has_tiles)


def in_cache(form: WeightFormat, isa: Isa) -> WeightFormat:
    """The format for weights whose layer would fit the L2 cache even in float32."""
    is_slower = isa.unpacks_16_bits and form.name in ("float16", "bfloat16", "int16")
    return FORMATS["float32"] if is_slower else form


class Panels(NamedTuple):
    """A matrix product's packed weights: `[panel][bias, then each operand column][width]` vectors.

    Column vector `u * gates + g` is vector `u` of the product `g`, in the result as well. So a
    range of units is one range of panels, and a gate of three vectors wastes no half panel.
    Weights that are read in place leave only the biases here, and each block's address.
    Integer weights have their scales after the bias, and bytes then the sum that an unsigned
    operand starts from. Split weights have all the terms of one part, and then those of the next.
    """

    offset: int
    width: int  # vectors
    number: int
    depth: int  # whole vectors
    format: WeightFormat
    joined: int  # the vectors in one of a tile's registers

    @property
    def registers(self) -> int:
        return self.width // self.joined

    @property
    def paired(self) -> bool:
        """Whether two registers' weights take turns in memory, which halves the work to widen."""
        return self.format.name == "bfloat16" and self.registers % 2 == 0


def shaped(stage: Products, vectors: int, form: WeightFormat, isa: Isa, most_joined: int) -> Panels:
    """The panels of `vectors` columns, at offset 0."""
    first = stage.nodes[0]
    joined = min(most_joined, 1 << (vectors - 1).bit_length())
    isa = isa._replace(panel_widths=(2, 1)) if form.on_tiles else isa
    width = plan.panel_width(-(-vectors // joined), isa) * joined
    terms = sum(form.terms(operand.width) for operand in first.args) * (form.parts or 1)
    per_vector = 2 if form.lane.bits == 16 else 1
    depth = (first.attr.bias is not None) + form.header + -(-terms // per_vector)
    return Panels(0, width, -(-vectors // width), depth, form, joined)


def matrix_bytes(stage: Products, form: WeightFormat) -> int:
    terms = sum(node.width * form.terms(a.width) for node in stage.nodes for a in node.args)
    return terms * (form.parts or 1) * form.lane.bits // 8


def _widened_half(halves: IrValue) -> IrValue:
    """Of finite numbers. LLVM would call a library for it."""
    bits = halves.convert("zext", I32)
    normal = (((bits << 17) >> 4) + (112 << 23)).convert("bitcast", F32)
    # A subnormal was given a leading 1 and half its scale. Undoing that lowers only such a number.
    magnitude = at_most(normal, normal + normal - 2.0**-14).convert("bitcast", I32)
    return (magnitude | (bits >> 15) << 31).convert("bitcast", F32)
