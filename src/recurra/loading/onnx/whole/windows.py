"""The operators over sliding windows: convolutions and pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from recurra.graph.axes import einsum
from recurra.graph.axes.shaped import with_length
from recurra.graph.operations import Op
from recurra.loading.onnx.whole import movement
from recurra.loading.onnx.whole.reductions import per_channel
from recurra.loading.onnx.whole.table import operator
from recurra.loading.onnx.whole.tensor import Tensor, contracted

Sizes = Sequence[int]


class _Window(NamedTuple):
    """How a window slides along one axis."""

    taps: int
    stride: int
    dilation: int
    before: int  # the padding. A negative one skips elements
    positions: int

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def after(self, length: int) -> int:
        return (self.positions - 1) * self.stride + self.span - self.before - length

    def live_taps(self, length: int) -> range:
        """The taps that ever meet anything but padding."""
        reach = (self.positions - 1) * self.stride
        first = max(-((reach - self.before) // self.dilation), 0)
        return range(first, min((length - 1 + self.before) // self.dilation + 1, self.taps))


def _windows(
    lengths: Sizes,
    kernel: Sizes,
    strides: Sizes,
    dilations: Sizes,
    pads: Sizes,
    auto_pad: str,
    ceil_mode: int = 0,
) -> list[_Window]:
    rank, result = len(lengths), []
    ones, pads = [1] * rank, pads if pads and auto_pad == "NOTSET" else [0] * 2 * rank
    each = lengths, kernel, strides or ones, dilations or ones, pads[:rank], pads[rank:]
    for length, taps, stride, dilation, before, after in zip(*each, strict=True):
        span = (taps - 1) * dilation + 1
        if auto_pad.startswith("SAME"):
            count = -(-length // stride)
            padding = max((count - 1) * stride + span - length, 0)
            before = (padding + (auto_pad == "SAME_LOWER")) // 2
        else:
            count = (length + before + after - span + (stride - 1) * ceil_mode) // stride + 1
            count -= ceil_mode and (count - 1) * stride >= length + before
        if min(taps, stride, dilation, count) < 1:
            raise ValueError(f"its window of {span} does not fit an axis of {length}")
        result.append(_Window(taps, stride, dilation, before, count))
    return result


def _patches(x: Tensor, windows: Sequence[_Window], fill: float = 0) -> Tensor:
    """`[batch, channels, *positions, *taps]`, as a view of the padded tensor."""
    ends = [w.after(length) for w, length in zip(windows, x.shape[2:], strict=True)]
    padded = movement.pad(x, [0, 0, *(w.before for w in windows), 0, 0, *ends], fill).stored()
    spans, axes = [w.span for w in windows], tuple(range(2, x.rank))
    steps = 1, 1, *(w.stride for w in windows), *(w.dilation for w in windows)
    index = tuple(slice(None, None, step) for step in steps)
    return padded.moved(lambda a: sliding_window_view(a, spans, axes)[index])


def _convolved(x: Tensor, weight: Tensor, windows: Sequence[_Window], group: int) -> Tensor:
    if x.shape[1] != weight.shape[1] * group or weight.shape[0] % group:
        raise ValueError(f"weights of shape {weight.shape} do not fit {x.shape} in {group} groups")
    live = [w.live_taps(n) or range(w.taps) for w, n in zip(windows, x.shape[2:], strict=True)]
    weight = weight[(..., *(slice(taps.start, taps.stop) for taps in live))]
    windows = [
        w._replace(taps=len(taps), before=w.before - taps.start * w.dilation)
        for w, taps in zip(windows, live, strict=True)
    ]
    patches = _patches(x, windows)
    patches = patches.reshape(x.shape[0], group, weight.shape[1], *patches.shape[2:])
    filters = weight.reshape(group, weight.shape[0] // group, *weight.shape[1:])
    y = contracted(patches, filters, einsum.of_convolution(len(windows)))
    return y.reshape(x.shape[0], weight.shape[0], *y.shape[3:])


@operator("Conv")
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes = (),
    group: int = 1,
    kernel_shape: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Tensor:
    windows = _windows(x.shape[2:], weight.shape[2:], strides, dilations, pads, auto_pad)
    y = _convolved(x, weight, windows, group)
    return y + per_channel(bias, y) if bias else y


@operator("ConvTranspose")
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes = (),
    group: int = 1,
    kernel_shape: Sizes = (),
    output_padding: Sizes = (),
    output_shape: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Tensor:
    """A plain convolution with a set of filters for each phase of the strides, interleaved."""
    rank, (channels, outputs, *kernel) = x.rank - 2, weight.shape
    strides, pads = strides or [1] * rank, pads or [0] * 2 * rank
    weight = weight.reshape(group, channels // group, outputs, *kernel)
    weight = weight.moved(lambda a: a.swapaxes(1, 2)).reshape(group * outputs, -1, *kernel)
    windows, kept = [], []
    for k, (length, taps, stride) in enumerate(zip(x.shape[2:], kernel, strides, strict=True)):
        dilation = dilations[k] if dilations else 1
        span = (taps - 1) * dilation + 1
        full = (length - 1) * stride + span + (output_padding[k] if output_padding else 0)
        start, size = pads[k], full - pads[k] - pads[rank + k]
        if output_shape or auto_pad.startswith("SAME"):
            size = output_shape[k - rank] if output_shape else min(length * stride, full)
            start = (max(full - size, 0) + (auto_pad != "SAME_UPPER")) // 2
        if size < 1 or min(stride, dilation) < 1:
            raise ValueError("its padding leaves no output")
        weight = _by_phase(weight, 2 + k, stride, dilation)
        first, last = start // stride, (start + size - 1) // stride
        window = _Window(
            weight.shape[2 + k], 1, dilation if stride == 1 else 1, 0, last - first + 1
        )
        windows.append(window._replace(before=window.span - 1 - first))
        kept.append(slice(start % stride, start % stride + size))
    y = _convolved(x, weight, windows, group)
    y = y.reshape(x.shape[0], group * outputs, *strides, *y.shape[2:])
    y = y.transpose(0, 1, *(axis for k in range(2, 2 + rank) for axis in (k + rank, k)))
    lengths = (window.positions * stride for window, stride in zip(windows, strides, strict=True))
    y = y.reshape(*y.shape[:2], *lengths).stored()[(..., *kept)]
    return y + per_channel(bias, y) if bias else y


def _by_phase(weight: Tensor, axis: int, stride: int, dilation: int) -> Tensor:
    """Deals the taps along an axis out to `stride` filters for each one, and reverses them."""
    places = np.arange(taps := weight.shape[axis]) * (dilation if stride > 1 else 1)
    table = np.full(math.ceil((places[-1] + 1) / stride) * stride, taps)
    table[places] = range(taps)
    zeros = weight.like(np.zeros(with_length(weight.shape, axis, 1)))
    dealt = movement.concat(weight, zeros, axis=axis).moved(
        lambda a: np.moveaxis(a.take(table.reshape(-1, stride)[::-1], axis), axis + 1, 1)
    )
    return dealt.reshape(-1, *dealt.shape[2:])


@operator("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sizes,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes = (),
    pads: Sizes = (),
    storage_order: int = 0,
    strides: Sizes = (),
) -> Tensor:
    windows = _windows(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    least = -math.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    return _patches(x, windows, least).reduce(Op.AXIS_MAX, range(-len(windows), 0))


@operator("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Sizes,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Tensor:
    lengths, rank = x.shape[2:], x.rank - 2
    windows = _windows(lengths, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    counts = np.ones(())
    for k, (w, length) in enumerate(zip(windows, lengths, strict=True)):
        places = (
            np.arange(w.positions)[:, None] * w.stride + np.arange(w.taps) * w.dilation - w.before
        )
        after = w.after(length) if auto_pad.startswith("SAME") else pads[rank + k] if pads else 0
        low, high = (-w.before, length + after) if count_include_pad else (0, length)
        counts = np.multiply.outer(counts, ((low <= places) & (places < high)).sum(1))
    return _patches(x, windows).reduce(Op.AXIS_SUM, range(-rank, 0)) / x.like(counts)
