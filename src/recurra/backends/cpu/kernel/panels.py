"""The shape of a matrix product's packed weights."""

from typing import NamedTuple

from recurra.backends.cpu import plan
from recurra.backends.cpu.hardware import Isa
from recurra.backends.cpu.kernel.weight_formats import Format
from recurra.graph.stage import Products


class Panels(NamedTuple):
    """A matrix product's packed weights: `[panel][bias, then each operand column][width]` vectors.

    Column vector `u * gates + g` is vector `u` of the product `g`, in the result as well. So a
    range of units is one range of panels, and a gate of three vectors wastes no half panel.
    Weights that are read in place leave only the biases here, and each block's address.
    Integer weights have their scales after the bias, and bytes then the sum that an unsigned
    operand starts from.
    """

    offset: int
    width: int  # vectors
    number: int
    depth: int  # whole vectors
    format: Format
    joined: int  # the vectors in one of a tile's registers

    @property
    def registers(self) -> int:
        return self.width // self.joined

    @property
    def paired(self) -> bool:
        """Whether two registers' weights take turns in memory, which halves the work to widen."""
        return self.format.name == "bfloat16" and self.registers % 2 == 0


def shaped(stage: Products, vectors: int, form: Format, isa: Isa, most_joined: int) -> Panels:
    """The panels of `vectors` columns, at offset 0."""
    first = stage.nodes[0]
    joined = min(most_joined, 1 << (vectors - 1).bit_length())
    width = plan.panel_width(-(-vectors // joined), isa) * joined
    terms = sum(form.terms(operand.width) for operand in first.args)
    per_vector = 2 if form.lane.bits == 16 else 1
    depth = (first.attr.bias is not None) + form.header + -(-terms // per_vector)
    return Panels(0, width, -(-vectors // width), depth, form, joined)


def matrix_bytes(stage: Products, form: Format) -> int:
    terms = sum(node.width * form.terms(a.width) for node in stage.nodes for a in node.args)
    return terms * form.lane.bits // 8
