"""The products that the host framework does, as few and as large as the weights' layout allows."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from recurra.backends.cuda.places import Location, Source
from recurra.graph.nodes import OpNode, WeightBlock
from recurra.graph.stage import Products
from recurra.graph.step import Gradient


class Piece(NamedTuple):
    """A block of a weight, and the values that line up with its rows and with its columns."""

    block: WeightBlock
    height: int
    width: int
    by_row: Location
    by_column: Location | None  # None: the weight is a vector
    add: bool = False


class HostProduct(NamedTuple):
    """Gives `by_row` from `by_column`, or if transposed, the other way round."""

    pieces: list[Piece]
    transposed: bool


def host_product(stage: Products, operands: Location, results: Source) -> HostProduct:
    """The operands lie side by side, and so will the results."""
    transposed, pieces = stage.nodes[0].attr.transposed, []
    for k, node in enumerate(stage.nodes):
        result, operand = Location(results, k * node.width), operands
        for j, (block, value) in enumerate(zip(node.attr.blocks, node.args, strict=True)):
            if transposed:
                pieces.append(Piece(block, value.width, node.width, operand, result, j > 0))
            else:
                pieces.append(Piece(block, node.width, value.width, result, operand, j > 0))
            operand = _after(operand, value.width)
    return HostProduct(_merged(pieces), transposed)


def gradient_pieces(
    gradients: Iterable[Gradient], side_by_side: Callable[[Sequence[OpNode]], Location]
) -> list[Piece]:
    """One piece for each run of adjacent blocks of a weight that share their right factor."""
    runs: dict[tuple[str, int, OpNode | None], list[tuple[WeightBlock, list[OpNode]]]] = (
        defaultdict(list)
    )
    for block, left, right in sorted(gradients, key=lambda gradient: gradient.target):
        known = runs[block.name, block.column, right]
        if known and known[-1][0].row + sum(v.width for v in known[-1][1]) == block.row:
            known[-1][1].append(left)
        else:
            known.append((block, [left]))
    pieces = []
    for (_, _, right), known in runs.items():
        width, by_column = (right.width, side_by_side([right])) if right else (1, None)
        for block, lefts in known:
            height = sum(left.width for left in lefts)
            pieces.append(Piece(block, height, width, side_by_side(lefts), by_column, True))
    return pieces


def _after(place: Location, width: int) -> Location:
    return Location(place.source, place.column + width)


def _merged(pieces: list[Piece]) -> list[Piece]:
    merged = pieces[:1]
    for piece in pieces[1:]:
        last = merged[-1]
        below = last._replace(
            block=last.block._replace(row=last.block.row + last.height),
            height=piece.height,
            by_row=_after(last.by_row, last.height),
            add=piece.add,
        )
        if piece == below:
            merged[-1] = last._replace(height=last.height + piece.height)
        else:
            merged.append(piece)
    return merged
