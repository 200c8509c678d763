"""The operators behind `torch.nn`'s layers: products, norms, convolutions, attention and LSTM."""

import math
from collections.abc import Sequence
from typing import Any

from recurra.graph.axes import einsum, formulas, functions
from recurra.graph.axes.index_maps import row_major
from recurra.torch.scanning.rules.activations import safe_softmax
from recurra.torch.scanning.rules.movement import gather, padded
from recurra.torch.scanning.rules.reductions import first_max, unrolled
from recurra.torch.scanning.rules.table import Context, rule
from recurra.torch.scanning.values import Axes, Operand, Value, concat, lifted, where

rule("mm bmm mv dot vdot", grows=True)(lambda a, b: a @ b)


@rule("addmm addmv baddbmm", grows=True)
def _add_product(x: Value, a: Value, b: Value, beta: Operand = 1, alpha: Operand = 1) -> Value:
    return (a @ b) * alpha + (x if beta == 1 else where(lifted(beta).eq(0), 0, x * beta))


def _scaled(x: Value, weight: Value | None, bias: Value | None, trailing: int = 0) -> Value:
    """`trailing` axes of `x` follow those that the weight and the bias have."""
    if weight is not None:
        x = x * weight.reshape((*weight.shape, *[1] * trailing))
    return x if bias is None else x + bias.reshape((*bias.shape, *[1] * trailing))


def _normalised(x: Value, axes: Axes, eps: Operand) -> tuple[Value, Value, Value]:
    return formulas.standardised(x, lambda value: value.mean(axes), eps)


@rule("native_layer_norm")
def _layer_norm(x: Value, shape: Sequence[int], weight: Any, bias: Any, eps: Operand) -> Any:
    y, *statistics = _normalised(x, range(-len(shape), 0), eps)
    return _scaled(y, weight, bias), *(value.detach() for value in statistics)


@rule("native_group_norm")
def _group_norm(x: Value, weight: Any, bias: Any, *sizes: Any) -> Any:
    batch, channels, _, groups, eps = sizes
    grouped = x.reshape((batch, groups, channels // groups, *x.shape[2:]))
    y, *statistics = _normalised(grouped, range(2, grouped.ndim), eps)
    return _scaled(y.reshape(x.shape), weight, bias, x.ndim - 2), *statistics


@rule("native_batch_norm")
def _batch_norm(x: Value, weight: Any, bias: Any, mean: Any, variance: Any, *options: Any) -> Any:
    training, _, eps = options
    if not training:
        y = _scaled(x, None, -mean, x.ndim - 2)
        y = _scaled(y, 1 / (variance + eps).sqrt(), None, x.ndim - 2)
    elif mean is None:
        y = _normalised(x, [0, *range(2, x.ndim)], eps)[0]
    else:
        raise NotImplementedError("in training, which changes its running statistics,")
    return _scaled(y, weight, bias, x.ndim - 2)


def _windows(x: Value, kernel: Any, stride: Any, padding: Any, dilation: Any, fill: float) -> Value:
    """The last axes of `x` become as many for the windows, and as many within a window."""
    count = len(kernel)
    stride, padding, dilation = ([*v] * (count // len(v)) for v in (stride, padding, dilation))
    x = padded(x, [n for n in reversed(padding) for _ in "ab"], fill)
    strides, lengths = row_major(x.shape), x.shape[-count:]
    each = list(zip(lengths, kernel, stride, dilation, strides[-count:], strict=True))
    windows = [(n - (k - 1) * d - 1) // s + 1 for n, k, s, d, _ in each]
    steps = [s * unit for _, _, s, _, unit in each] + [d * unit for *_, d, unit in each]
    return x.strided((*x.shape[:-count], *windows, *kernel), [*strides[:-count], *steps])


@rule("convolution")
def _convolution(x: Value, weight: Value, bias: Value | None, *options: Any) -> Value:
    stride, padding, dilation, transposed, _, groups = options
    if transposed:
        raise NotImplementedError("transposed")
    (batch, _, *space), (outputs, inputs, *kernel) = x.shape, weight.shape
    x = _windows(x.reshape((batch, groups, inputs, *space)), kernel, stride, padding, dilation, 0)
    weight = weight.reshape((groups, outputs // groups, inputs, *kernel))
    y = Value(functions.contract(x.shaped, weight.shaped, einsum.of_convolution(len(kernel))))
    return _scaled(y.reshape((batch, outputs, *y.shape[3:])), None, bias, len(kernel))


@rule("max_pool2d_with_indices", context=True)
def _max_pool(
    at: Context,
    x: Value,
    kernel: Any,
    stride: Any = (),
    padding: Any = (0,),
    dilation: Any = (1,),
    ceil_mode: bool = False,
) -> Value:
    if ceil_mode:
        raise NotImplementedError("with ceil_mode")
    windows = _windows(x, (kernel * 2)[:2], stride or kernel, padding, dilation, -math.inf)
    return first_max(at, windows.reshape((*windows.shape[:-2], windows.count([-2, -1]))), -1)[0]


@rule("avg_pool2d", context=True)
def _mean_pool(
    at: Context, x: Value, kernel: Any, stride: Any = (), padding: Any = (0,), *options: Any
) -> Value:
    if options != (False, True, None)[: len(options)] or not at.is_float:
        raise NotImplementedError("with such options")
    return _windows(x, (kernel * 2)[:2], stride or kernel, padding, [1], 0).mean([-2, -1])


@rule("_trilinear")
def _trilinear(a: Value, b: Value, c: Value, *axes: Any) -> Value:
    """`nn.Bilinear`. Each operand gets the new axes of its list; the fourth list is summed."""
    spread = []
    for value, new in zip((a, b, c), axes, strict=False):
        for axis in sorted(new):
            value = value.unsqueeze(axis)
        spread.append(value)
    early = [axis for axis in axes[3] if axis in axes[2]]
    inner = spread[0] * spread[1]
    return ((inner.sum(early) if early else inner) * spread[2]).sum(axes[3])


@rule("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    query: Value,
    key: Value,
    value: Value,
    dropout_p: float = 0,
    is_causal: bool = False,
    attn_mask: Value | None = None,
    scale: Operand | None = None,
) -> Value:
    if dropout_p or key.shape[1] != query.shape[1]:
        raise NotImplementedError("with dropout, or with fewer heads for the keys,")
    scores = (query @ key.mT) * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    if is_causal:
        scores = where(scores.positions(-1) <= scores.positions(-2), scores, -math.inf)
    return safe_softmax(scores if attn_mask is None else scores + attn_mask, -1) @ value


def _gates(z: Value, count: int) -> list[Value]:
    size = z.shape[-1] // count
    return [z.slice(-1, k * size, (k + 1) * size) for k in range(count)]


def _lstm_gates(z: Value, c: Value) -> tuple[Value, Value]:
    i, f, g, o = _gates(z, 4)
    c = f.apply("sigmoid") * c + i.apply("sigmoid") * g.apply("tanh")
    return o.apply("sigmoid") * c.apply("tanh"), c


@rule("_thnn_fused_lstm_cell")
def _lstm_cell(x: Value, r: Value, c: Value, x_bias: Any = None, r_bias: Any = None) -> Any:
    """`nn.LSTMCell` on a GPU, after its two products."""
    return _lstm_gates(_scaled(x, None, x_bias) + _scaled(r, None, r_bias), c)


@rule("_thnn_fused_gru_cell")
def _gru_cell(x: Value, r: Value, h: Value, x_bias: Any = None, r_bias: Any = None) -> Value:
    """`nn.GRUCell` on a GPU, after its two products."""
    (xr, xz, xn), (hr, hz, hn) = (
        _gates(_scaled(v, None, b), 3) for v, b in ((x, x_bias), (r, r_bias))
    )
    new = (xn + (xr + hr).apply("sigmoid") * hn).apply("tanh")
    return new + (xz + hz).apply("sigmoid") * (h - new)


@rule("mkldnn_rnn_layer")
def _lstm(xs: Value, *arguments: Any) -> tuple[Value, Value, Value]:
    """One layer and direction of `nn.LSTM`. Time comes first, whatever `batch_first` says."""
    w, r, w_bias, r_bias, h, c, reverse, _, _, _, _, has_biases, *_ = arguments
    ys = []
    for x in unrolled(xs, 0)[:: -1 if reverse else 1]:
        z = x @ w.mT + w_bias + (h @ r.mT + r_bias) if has_biases else x @ w.mT + h @ r.mT
        h, c = _lstm_gates(z, c)
        ys.append(h)
    return concat(ys[:: -1 if reverse else 1], 0), h, c


@rule("nll_loss_forward")
def _nll_loss(x: Value, target: Value, weight: Any, reduction: int, ignored: int) -> Any:
    is_ignored = target.eq(ignored).unsqueeze(-1)
    target = where(is_ignored, 0, target.unsqueeze(-1))
    share = 1 if weight is None else gather(weight.expand(x.shape), -1, target)
    share = where(is_ignored, 0, share)
    losses = where(is_ignored, 0, -gather(x, -1, target) * share)
    return [losses, losses.sum() / share.sum(), losses.sum()][reduction], share.sum().detach()
