"""Where each value of a staged step lives in memory, its weights included.

All spaces but the last two are arrays of records with a fixed stride, so kernels address them with
constants. Each value is padded to whole vectors. Padding may hold anything: it never reaches a
product's operand, a sum or a caller's array. Only the tape's is zeroed, as PyTorch's hooks see it.

    chunk      a record for each live row of each step in a chunk of steps
    tape       likewise, for the whole sequence
    step       a record for each row: what one step's stages hand to each other
    old, new   a record for each row: the state; the two change places at every step
    packed     the weights
    operands   each thread's own rounded copy of one product's operands, if any are rounded
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from recurra.backends.cpu import plan
from recurra.backends.cpu.abi import GROUP_ROWS, LINE
from recurra.backends.cpu.hardware import Hardware
from recurra.backends.cpu.kernel.fission import cut
from recurra.backends.cpu.kernel.weight_formats import (
    FORMATS,
    TILE,
    Panels,
    WeightFormat,
    in_cache,
    matrix_bytes,
    multiplied_as,
    shaped,
)
from recurra.graph.nodes import OpNode
from recurra.graph.operations import Op
from recurra.graph.stage import FusedLoop, Products, Section, stage
from recurra.graph.step import Gradient, Step
from recurra.stack import weight_dtypes
from recurra.stack.schedule import Pass, Schedule, final_port, initial_port

SPACES = ("chunk", "tape", "step", "old", "new", "packed")


class Place(NamedTuple):
    space: str
    offset: int  # elements
    pitch: int = 1  # vectors from one of the value's vectors to its next


class Variant(NamedTuple):
    """A kernel's compile-time options. Only the first four change how weights are packed."""

    in_place: bool = False  # products read the caller's weights where they lie
    formats: tuple[tuple[str, str], ...] = ()  # of the quantized matrices, by name
    precision: str = "highest"  # the spec's `matmul_precision`
    few_rows: bool = False  # a step's products will wait for their weights
    kept: tuple[str, ...] = ()  # the ports whose windows keep only the last steps
    splits: bool | None = None  # threads can divide its units; None: if it is large enough
    rows: int = GROUP_ROWS  # the most in a group
    records: int = GROUP_ROWS  # the most in a chunk; no fewer than `rows`

    @classmethod
    def of(cls, schedule: Schedule, one: Pass) -> Variant:
        formats = tuple(weight_dtypes.formats(one, schedule.weight_dtype).items())
        kept = tuple(port for port, window in one.windows.items() if window.keep)
        return cls(formats=formats, precision=schedule.matmul_precision, kept=kept)


class OperandCopy(NamedTuple):
    """Rounded operands, as rows of 32-bit words."""

    span: int  # of one part of one operand
    stride: int
    rows: int

    @property
    def words(self) -> int:
        return self.rows * self.stride


def _whole_tiles(count: int) -> int:
    return count + -count % TILE


class KernelLayout:
    def __init__(self, step: Step, dtype: str, hardware: Hardware, variant: Variant) -> None:
        self.step, self.sections = stage(step)
        for section, stages in self.sections.items():
            self.sections[section] = [part for one in stages for part in cut(one)]
        self.variant, self.in_place = variant, variant.in_place
        self.level, self._dtype, self.element = hardware.level, dtype, FORMATS[dtype].lane
        self.itemsize = np.dtype(dtype).itemsize
        nodes = [node for stages in self.sections.values() for one in stages for node in one.nodes]
        rows = [node.width * self.itemsize for node in nodes if node.width > 1]
        # Kernels that share a tape agree on its vectors, and take none that are longer.
        taped = [width * self.itemsize for width in step.tape if width > 1]
        longest = plan.fitted(hardware.isa, taped, joins=False)
        self._tape_lanes = longest.vector_bytes // self.itemsize
        self.isa = plan.fitted(longest, rows, not step.gradients and not self.in_place)
        self._register_lanes = hardware.isa.vector_bytes // self.itemsize
        self.lanes = self.isa.vector_bytes // self.itemsize
        self.home: dict[OpNode, Place] = {}
        self.stores: dict[tuple[FusedLoop, OpNode], list[Place]] = defaultdict(list)
        self.panels: dict[Products, Panels] = {}
        self._packed: dict[object, Place] = {}
        self._sizes = dict.fromkeys(SPACES, 0)
        self.scalars = {name: self._reserve("packed", 1) for name in self.step.scalars}
        self._l2_bytes = hardware.l2_bytes
        weights = sum(math.prod(parameter.shape) for parameter in step.parameters)
        self._fits_l2 = weights * self.itemsize <= hardware.l2_bytes
        self._place_values()
        self._operand_words = max(self._rounded_copies(), default=0)
        self.spaces = (*SPACES, "operands") if self._operand_words else SPACES

        sizes = {one: matrix_bytes(one, panels.format) for one, panels in self.panels.items()}
        self.weight_bytes = sum(sizes.values())
        self.recurrent_bytes = sum(
            sizes[one] for one in sizes if one in self.sections[Section.LOOP]
        )
        self.streams = self.weight_bytes > hardware.l2_bytes  # from beyond the L2
        self.splittable = plan.splittable(weights) if variant.splits is None else variant.splits
        self.strides = {space: self._stride(size) for space, size in self._sizes.items()}
        self.strides |= {"new": self.strides["old"], "packed": 0}
        self.packed_bytes = -(-self._sizes["packed"] * self.itemsize // LINE) * LINE
        # Vectors that stay together when threads split units: whole cache lines and panels.
        whole = (p.width // math.gcd(p.width, len(s.nodes)) for s, p in self.panels.items())
        self.granule = math.lcm(LINE // self.isa.vector_bytes, *whole)

        self.gathered = [node for node in self.step.nodes if node.op in (Op.INPUT, Op.NOISE)]
        names = [node.attr.name for node in self.gathered if node.op is Op.INPUT]
        names += [output.target.name for output in self.step.outputs]
        for carry in self.step.carries:
            names += [initial_port(carry.leaf.attr.name), final_port(carry.leaf.attr.name)]
        self.ports = list(dict.fromkeys(names))
        self.parameters = {p.name: (k, p.shape) for k, p in enumerate(step.parameters)}

    def vectors(self, width: int) -> int:
        return -(-width // self.lanes)

    def scratch(self) -> tuple[dict[str, int], int]:
        """Where the spaces start in a thread's scratch memory, and its size, in elements."""
        starts, end = {}, 0
        for space in ("old", "new", "step", "chunk"):
            count = self.variant.records if space == "chunk" else self.variant.rows
            starts[space], end = end, end + count * self.strides[space]
        if self._operand_words:
            starts["operands"] = end + -end % (LINE // self.itemsize)
            end = starts["operands"] + self._operand_words
        return starts, end

    def operand_copy(self, stage: Products) -> OperandCopy:
        form, operands = self.panels[stage].format, stage.nodes[0].args
        span = _whole_tiles(form.terms(self.vectors(operands[0].width) * self.lanes))
        rows = _whole_tiles(self.variant.records) if form.on_tiles else self.variant.records
        return OperandCopy(span, self._stride(span * len(operands) * (form.parts or 1)), rows)

    def gradient_format(self, gradient: Gradient) -> WeightFormat:
        plain, widths = FORMATS[self._dtype], [factor.width for factor in gradient.factors]
        if len(widths) == 1 or self.variant.few_rows or (self.isa.has_tiles and self.lanes != TILE):
            return plain
        return multiplied_as(plain, self.variant.precision, self.isa, (widths[0], widths[1]))

    def factor_copy(self, gradient: Gradient, factor: OpNode) -> OperandCopy:
        """Each of its rows pairs two records."""
        span, parts = _whole_tiles(factor.width), self.gradient_format(gradient).parts
        return OperandCopy(span, self._stride(span * parts), _whole_tiles(-(-GROUP_ROWS // 2)))

    def _rounded_copies(self) -> Iterator[int]:
        """The words that each product needs of the space `operands`."""
        for one, panels in self.panels.items():
            if panels.format.columns > 1:
                copy = self.operand_copy(one)
                yield copy.words + copy.rows  # and a scale for each
        for gradient in self.step.gradients:
            if (form := self.gradient_format(gradient)).parts:
                left, right = (self.factor_copy(gradient, f) for f in gradient.factors)
                turned = form.on_tiles * (form.parts * left.span + TILE) * left.rows
                yield left.words + right.words + turned

    def _stride(self, size: int) -> int:
        """An odd number of cache lines, so that the rows of a tile fall into different sets."""
        line = LINE // self.itemsize
        return size if size <= 4 * line else (-(-size // line) | 1) * line

    def _reserve(self, space: str, vectors: int) -> Place:
        size, line = vectors * self.lanes, LINE // self.itemsize
        offset = self._sizes[space] + (-self._sizes[space] % line if size >= line else 0)
        self._sizes[space] = offset + size
        return Place(space, offset)

    def _place_values(self) -> None:
        step = self.step
        slots = [
            self._reserve("tape", self.vectors(width + -width % self._tape_lanes))
            for width in step.tape
        ]
        edges = [*(slot.offset for slot in slots), self._stride(self._sizes["tape"])]
        # The columns between each value of the tape and the next.
        self.tape_padding = {
            slot: range(width, stop - slot.offset)
            for slot, width, stop in zip(slots, step.tape, edges[1:], strict=True)
        }
        results: dict[OpNode, list[Place]] = defaultdict(list)
        for slot, value in step.saves:
            results[value].append(slots[slot])
        saved = {value: places[0] for value, places in results.items()}
        for leaf, _, new in step.carries:
            self.home[leaf] = self._reserve("old", self.vectors(leaf.width))
            results[new].append(self.home[leaf]._replace(space="new"))

        readers: dict[OpNode, set[Section]] = defaultdict(set)
        for section, stages in self.sections.items():
            for node in (node for one in stages for node in one.reads):
                readers[node].add(section)
        later = [f for gradient in step.gradients for f in gradient.factors]
        for node in later + [output.value for output in step.outputs]:
            readers[node].add(Section.AFTER)
        products = [node for node in step.nodes if node.op is Op.PRODUCT]
        side_by_side = {a for node in products if len(node.args) > 1 for a in node.args}

        def space(nodes: list[OpNode], section: Section) -> str:
            users = {section}.union(*(readers[node] for node in nodes))
            return "step" if users == {Section.LOOP} and not side_by_side & {*nodes} else "chunk"

        def give_home(node: OpNode, section: Section) -> Place:
            if node not in self.home:
                fits = node in saved and node not in side_by_side
                self.home[node] = (
                    saved[node]
                    if fits
                    else self._reserve(space([node], section), self.vectors(node.width))
                )
            return self.home[node]

        for node in step.nodes:
            if node.op is Op.SAVED:
                self.home[node] = slots[node.attr]
            elif node.op is Op.VECTOR:
                self.home[node] = self._reserve("packed", self.vectors(node.width))
            elif node.op in (Op.INPUT, Op.NOISE):
                give_home(node, Section.BEFORE)
        for section, stages in self.sections.items():
            for one in stages:
                if isinstance(one, Products):
                    self._place_products(one, space(one.nodes, section), results)
                    continue
                for node in one.nodes:
                    if node.op is Op.SUM or readers[node]:
                        self.stores[one, node].append(give_home(node, section))
                for node in one.results:
                    places = [p for p in results[node] if p != self.home.get(node)]
                    in_loop = section == Section.LOOP  # only there is a state to write
                    self.stores[one, node] += (p for p in places if in_loop or p.space != "new")

    def _place_products(
        self, one: Products, space: str, results: dict[OpNode, list[Place]]
    ) -> None:
        first, gates = one.nodes[0], len(one.nodes)
        vectors = self.vectors(first.width) * gates
        formats = dict(self.variant.formats)
        names = {formats.get(node.attr.blocks[0].name, self._dtype) for node in one.nodes}
        form = next(form for form in FORMATS.values() if form.name in names)
        if self.in_place:
            panels = Panels(0, 1, vectors, int(first.attr.bias is not None), form, 1)
        else:
            shape = first.args[0].width, first.width * gates
            waits = self.variant.few_rows and one in self.sections[Section.LOOP]
            if self.variant.precision == "medium":  # rounding live weights pays only beyond the L2
                waits = waits and matrix_bytes(one, form) > self._l2_bytes
            form = multiplied_as(form, self.variant.precision, self.isa, shape, waits)
            form = in_cache(form, self.isa) if self._fits_l2 else form
            panels = shaped(one, vectors, form, self.isa, self._register_lanes // self.lanes)
        columns = panels.number * panels.width
        key = panels, tuple((node.attr, node.width, node.args[0].width) for node in one.nodes)
        if key not in self._packed:  # a matrix that a cell uses again is stored once
            self._packed[key] = self._reserve(
                "packed", columns * panels.depth + gates * self.in_place
            )
        self.panels[one] = panels._replace(offset=self._packed[key].offset)

        states = [place for place in results[first] if place.space == "new"]
        if gates == 1 and space == "step" and states and columns == vectors:
            self.home[first] = states[0]
            return
        area = self._reserve(space, columns)
        for gate, node in enumerate(one.nodes):
            self.home[node] = Place(space, area.offset + gate * self.lanes, gates)
