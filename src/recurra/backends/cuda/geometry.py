"""How a kernel's threads share its work, and how it lays out its exchange buffers in memory."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from recurra.backends.cuda.segments import Segment
from recurra.graph.nodes import OpNode
from recurra.graph.operations import Kind, Op
from recurra.graph.stage import Products

WARP, QUAD_BYTES, SLAB_BYTES, TILE_ROWS = 32, 16, 64, 16
HEADER_BYTES = 128


class Precision(NamedTuple):
    dtype: str
    type: str  # in the kernels
    bytes: int
    tensor_cores: bool = True

    @property
    def is_tf32(self) -> bool:
        return self.tensor_cores and self.bytes == 4


PRECISIONS = {
    "float32": Precision("float32", "float", 4, tensor_cores=False),
    "tf32": Precision("float32", "float", 4),
    "float16": Precision("float16", "Half", 2),
    "bfloat16": Precision("bfloat16", "BFloat", 2),
}


def ceiling(size: int, part: int) -> int:
    return -(-size // part)


def power_of_two(least: int) -> int:
    return 1 << (max(least, 1) - 1).bit_length()


class BlockTeam(NamedTuple):
    """The blocks that work on the same rows; see `kernels/values.cu`."""

    precision: Precision
    method: str  # "block": the blocks exchange nothing with each other; or "cluster", or "grid"
    blocks: int
    threads: int
    rows: int

    @property
    def lanes(self) -> int:
        return self.threads // self.rows

    def run(self, width: int) -> int:
        """The columns of a value that one block owns."""
        granule = QUAD_BYTES // self.precision.bytes
        return ceiling(ceiling(width, self.blocks), granule) * granule

    def held(self, width: int) -> int:
        """The units of a value that one thread has."""
        return 1 if width == 1 else ceiling(self.run(width), self.lanes)


class Region(NamedTuple):
    """A part of the exchange buffer, in bytes; see `kernels/team.cu`."""

    offset: int
    stride: int
    share: int


class Tiling(NamedTuple):
    """How a block's warps share a product; see `kernels/product.cu`."""

    slices: int
    groups: int
    tiles: int
    slabs: int

    @property
    def registers(self) -> int:
        return self.tiles * self.slabs * 8

    def partial_bytes(self, rows: int) -> int:
        return self.slices * rows * (self.groups * self.tiles * TILE_ROWS + 4) * 4

    def cycles(self, team: BlockTeam) -> float:
        """An estimate, from the units' published rates and latencies."""
        warps, fragments = self.slices * self.groups, self.tiles * self.slabs
        if team.precision.tensor_cores:
            passes, issue = ceiling(team.rows, 8), max(fragments * warps * 4, self.slabs * 32)
        else:
            passes, issue = team.rows, (fragments * 8 + self.tiles * 12) * max(warps // 4, 2)
        latency, bytes_a_cycle = (300, 32) if team.method == "grid" else (60, 128)
        read = warps * self.slabs * SLAB_BYTES * team.rows / bytes_a_cycle
        return passes * (latency + issue) + read + self.partial_bytes(team.rows) / 64


@dataclass(eq=False)
class Round:
    """Element-wise work, and the exchange that follows it, if any."""

    nodes: list[OpNode] = field(default_factory=list)
    products: list[Products] = field(default_factory=list)
    sums: list[OpNode] = field(default_factory=list)


def rounds(segment: Segment) -> list[Round]:
    """All but the last end in an exchange."""
    depth = dict.fromkeys(segment.loads, 0)
    for node in segment.nodes:
        depth[node] = max((depth[a] for a in node.args), default=0) + (
            node.op.kind is Kind.REDUCTION
        )
    result = [Round() for _ in range(max(depth.values(), default=0) + 1)]
    for node in segment.nodes:
        if node.op is Op.SUM:
            result[depth[node] - 1].sums.append(node)
        elif node.op is not Op.PRODUCT:
            result[depth[node]].nodes.append(node)
    for stage in segment.products:
        result[depth[stage.nodes[0]] - 1].products.append(stage)
    return result


class ExchangeLayout:
    """Shared memory: two exchange buffers (a grid's are global), then the partial sums."""

    def __init__(self, team: BlockTeam, all_rounds: list[Round]) -> None:
        self.team, self.buffer_bytes = team, 0
        self.regions: dict[Products | Round, Region] = {}
        self.tilings: dict[Products, Tiling] = {}
        self.partials: dict[Products, int] = {}
        for one in all_rounds:
            for stage in one.products:
                share = len(stage.reads) * team.run(stage.reads[0].width) * team.precision.bytes
                tiling = self.tilings[stage] = _tiling(team, stage, share)
                # An odd number of slabs puts the rows that are read together on different banks.
                self._add(stage, (tiling.slices * tiling.slabs | 1) * SLAB_BYTES, share)
            if one.sums:
                size = len(one.sums) * ceiling(team.lanes, WARP) * 4
                share = ceiling(size, QUAD_BYTES) * QUAD_BYTES
                self._add(one, share * team.blocks, share)
        exchange = HEADER_BYTES + 2 * self.buffer_bytes if self.buffer_bytes else 0
        # What each team needs of zeroed global memory, and each block of shared memory
        self.global_bytes, self.shared_bytes = (
            (exchange, 0) if team.method == "grid" else (0, exchange)
        )
        for stage, tiling in self.tilings.items():
            self.partials[stage] = self.shared_bytes
            self.shared_bytes += tiling.partial_bytes(team.rows)

    def _add(self, owner: Products | Round, stride: int, share: int) -> None:
        self.regions[owner] = Region(self.buffer_bytes, stride, share)
        self.buffer_bytes += ceiling(stride * self.team.rows, SLAB_BYTES) * SLAB_BYTES


def _tiling(team: BlockTeam, stage: Products, share: int) -> Tiling:
    """The quickest of those that waste few registers."""
    width, warps = stage.nodes[0].width, team.threads // WARP
    tiles = ceiling(len(stage.nodes) * (1 if width == 1 else team.run(width)), TILE_ROWS)
    slabs = ceiling(share * team.blocks, SLAB_BYTES)
    options = [
        Tiling(slices, warps // slices, ceiling(tiles, warps // slices), ceiling(slabs, slices))
        for slices in (1 << k for k in range(warps.bit_length()))
    ]
    enough = max(64, min(option.registers for option in options))
    return min((o for o in options if o.registers <= enough), key=lambda o: o.cycles(team))


def elementwise_team(precision: Precision, segments: list[Segment], held: int) -> BlockTeam:
    """For work without products: each thread takes `held` units, unless sums need whole rows."""
    nodes = [node for segment in segments for node in (*segment.loads, *segment.nodes)]
    width = max((node.width for node in nodes), default=1)
    has_sums = any(node.op is Op.SUM for segment in segments for node in segment.nodes)
    threads = 256 if has_sums and width > 128 * held else 128
    lanes = min(max(power_of_two(ceiling(width, held)), min(power_of_two(width), WARP)), threads)
    blocks = 1 if has_sums else ceiling(width, lanes * held)
    return BlockTeam(precision, "block", blocks, threads, threads // lanes)
