"""Packs quantized matrices into `Panels`. It is done once, so NumPy is fast enough."""

from collections.abc import Mapping

import numpy as np

from recurra.backends.cpu.kernel.dynamic_quantization import WEIGHT_LENGTH
from recurra.backends.cpu.kernel.layout import KernelLayout
from recurra.base.limits import dtype_named
from recurra.graph.stage import Products
from recurra.stack import weight_dtypes
from recurra.stack.schedule import Array


def pack_quantized(layout: KernelLayout, weights: Mapping[str, Array], packed: Array) -> None:
    """`weights` are one pass's, by their names within the step, and `packed` its bytes."""
    for stage, panels in layout.panels.items():
        if not layout.variant.formats or panels.format.parts:  # see `packing`
            continue
        size = panels.depth * panels.width * layout.isa.vector_bytes
        start = panels.offset * layout.itemsize
        target = packed[start : start + panels.number * size].reshape(panels.number, size)
        parts = _parts(layout, stage, weights)
        content = np.hstack([_in_panels(layout, stage, part, part is parts[-1]) for part in parts])
        target[:, : content.shape[1]] = content


def _parts(layout: KernelLayout, stage: Products, weights: Mapping[str, Array]) -> list[Array]:
    """Arrays `[gate, unit, term]`, in the order in which a panel holds them."""
    first, form = stage.nodes[0], layout.panels[stage].format
    units, depth, parts = first.width, first.args[0].width, []
    if first.attr.bias:
        places = [node.attr.bias for node in stage.nodes]
        parts.append(np.stack([weights[name][k : k + units, None] for name, k in places]))
    blocks = [node.attr.blocks[0] for node in stage.nodes]
    rows = [weights[name][row : row + units] for name, row, _ in blocks]
    if form.name == "int8":  # a scale serves a whole row, whichever columns this product takes
        rows, scales = map(list, zip(*map(weight_dtypes.as_int8, rows), strict=True))
    matrix = np.stack(
        [r[:, b.column : b.column + depth] for r, b in zip(rows, blocks, strict=True)]
    )
    if form.name == "float32":  # see `weight_formats.in_cache`
        stored = dict(layout.variant.formats)[blocks[0].name]
        rounded = matrix if stored == "int16" else matrix.astype(dtype_named(stored))
        return [*parts, rounded.astype(np.float32)]
    if form.integer is None:
        return [*parts, matrix.astype(dtype_named(form.name)).view(np.uint16)]
    if form.name == "int8":
        offsets = -128 * matrix.sum(axis=2, keepdims=True, dtype=np.int32)
        parts += [np.stack(scales)[..., None], offsets]
    else:
        wide = matrix.astype(np.float64)
        length = np.linalg.norm(wide, axis=2, keepdims=True) / WEIGHT_LENGTH
        scale = np.maximum(length, np.abs(wide).max(axis=2, keepdims=True) / 32767).clip(2.0**-126)
        matrix = np.rint(wide / scale).astype(np.int16)
        parts.append(scale.astype(np.float32))
    return [*parts, np.pad(matrix, [(0, 0), (0, 0), (0, -depth % form.columns)]).view(np.int32)]


def _in_panels(layout: KernelLayout, stage: Products, part: Array, holds_terms: bool) -> Array:
    """`[gate, unit, term]` as the bytes of `[panel][term][vector][lane]`."""
    panels, lanes, (gates, units, terms) = layout.panels[stage], layout.lanes, part.shape
    vectors = np.pad(part, [(0, 0), (0, -units % lanes), (0, 0)]).reshape(gates, -1, lanes, terms)
    columns = vectors.swapaxes(0, 1).reshape(-1, lanes, terms)
    columns = np.pad(columns, [(0, panels.number * panels.width - len(columns)), (0, 0), (0, 0)])
    lines = columns.reshape(panels.number, -1, terms).swapaxes(1, 2)
    if panels.paired and part.itemsize == 2:
        lines = lines.reshape(-1, 2, panels.joined * lanes).swapaxes(1, 2)
    if panels.format.halved and holds_terms:
        lines = np.ascontiguousarray(lines).view(np.int16).reshape(-1, lanes, 2).swapaxes(1, 2)
    return np.ascontiguousarray(lines).reshape(panels.number, -1).view(np.uint8)
