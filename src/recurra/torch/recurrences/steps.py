"""One step of each recurrence, in ordinary PyTorch.

A step takes its state, one position of its inputs, its parameters and its options. It returns its
output, and then the next state. Any leading axes are the batch and the heads.
"""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, silu, softplus

from recurra.torch.recurrences.definition import defined

Results = tuple[Tensor, ...]


@defined(past="channels past", x="steps channels", weight="channels width", bias="channels ?")
def causal_convolution(
    past: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dilation: int,
    activation: str | None,
) -> Results:
    window = torch.cat([past, x[..., None]], -1)
    taps = window[..., -1 - (weight.shape[-1] - 1) * dilation :: dilation]
    y = _plus((taps * weight).sum(-1), bias)
    return silu(y) if activation else y, window[..., 1:]


@defined(
    h="channels n",
    x="steps channels",
    dt="steps channels",
    B="steps n",
    C="steps n",
    z="steps channels ?",
    A="channels n",
    D="channels ?",
    dt_bias="channels ?",
)
def selective_scan(
    h: Tensor,
    x: Tensor,
    dt: Tensor,
    B: Tensor,
    C: Tensor,
    z: Tensor | None,
    A: Tensor,
    D: Tensor | None,
    dt_bias: Tensor | None,
    dt_softplus: bool,
) -> Results:
    dt = _step_size(dt, dt_bias, dt_softplus)
    h = (dt[..., None] * A).exp() * h + _outer(dt * x, B)
    y = _plus((h * C[..., None, :]).sum(-1), None if D is None else D * x)
    return y if z is None else y * silu(z), h


@defined(
    h="heads size n",
    x="steps heads size",
    dt="steps heads",
    B="steps groups n",
    C="steps groups n",
    A="heads",
    D="heads ?",
    dt_bias="heads ?",
)
def mamba2(
    h: Tensor,
    x: Tensor,
    dt: Tensor,
    B: Tensor,
    C: Tensor,
    A: Tensor,
    D: Tensor | None,
    dt_bias: Tensor | None,
    dt_softplus: bool,
    dt_limit: tuple[float, float] | None,
) -> Results:
    dt = _step_size(dt, dt_bias, dt_softplus)
    dt = dt if dt_limit is None else dt.clamp(*dt_limit)
    h = (dt * A).exp()[..., None, None] * h + _outer(dt[..., None] * x, B)
    return _plus((h * C[..., None, :]).sum(-1), None if D is None else D[..., None] * x), h


@defined(
    S="heads key value",
    q="steps groups key",
    k="steps groups key",
    v="steps heads value",
    g="steps heads",
    beta="steps heads",
)
def gated_delta_rule(
    S: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, normalize: bool
) -> Results:
    q, k = (_unit(q), _unit(k)) if normalize else (q, k)
    decay = g.exp()[..., None]
    error = beta[..., None] * (v - decay * _read(S, k))
    S = decay[..., None] * S + _outer(k, error)
    return _read(S, q) * q.shape[-1] ** -0.5, S


@defined(
    S="heads key value",
    q="steps groups key",
    k="steps groups key",
    v="steps heads value",
    g="steps heads key",
    beta="steps heads",
)
def kda(
    S: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, normalize: bool
) -> Results:
    q, k = (_unit(q), _unit(k)) if normalize else (q, k)
    decay = g.exp()
    error = beta[..., None] * (v - _read(S, decay * k))
    S = decay[..., None] * S + _outer(k, error)
    return _read(S, q) * q.shape[-1] ** -0.5, S


@defined(
    initial=(0.0, 0.0, -1e38),
    top="channels",
    bottom="channels",
    scale="channels",
    k="steps channels",
    v="steps channels",
    decay="channels",
    bonus="channels",
)
def rwkv4(
    top: Tensor, bottom: Tensor, scale: Tensor, k: Tensor, v: Tensor, decay: Tensor, bonus: Tensor
) -> Results:
    old, new, _ = _rescaled(scale, k + bonus)
    y = (old * top + new * v) / (old * bottom + new)
    old, new, scale = _rescaled(scale - decay.exp(), k)
    return y, old * top + new * v, old * bottom + new, scale


@defined(
    S="heads key value",
    r="steps heads key",
    w="steps heads key",
    k="steps heads key",
    v="steps heads value",
    a="steps heads key",
    b="steps heads key",
)
def rwkv7(S: Tensor, r: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor) -> Results:
    S = w.exp()[..., None] * S + _outer(b, _read(S, a)) + _outer(k, v)
    return _read(S, r), S


@defined(
    initial=(0.0, 0.0, 0.0),
    C="heads key value",
    n="heads key",
    m="heads",
    q="steps heads key",
    k="steps heads key",
    v="steps heads value",
    i="steps heads",
    f="steps heads",
)
def mlstm(
    C: Tensor, n: Tensor, m: Tensor, q: Tensor, k: Tensor, v: Tensor, i: Tensor, f: Tensor
) -> Results:
    forget, write, m = _rescaled(logsigmoid(f) + m, i)
    q, k = q * q.shape[-1] ** -0.5, write[..., None] * k
    C, n = forget[..., None, None] * C + _outer(k, v), forget[..., None] * n + k
    norm = torch.maximum((n * q).sum(-1).abs(), (-m).exp()) + 1e-6
    return _read(C, q) / norm[..., None], C, n, m


def _plus(value: Tensor, term: Tensor | None) -> Tensor:
    return value if term is None else value + term


def _step_size(dt: Tensor, bias: Tensor | None, positive: bool) -> Tensor:
    return softplus(_plus(dt, bias)) if positive else _plus(dt, bias)


def _outer(rows: Tensor, columns: Tensor) -> Tensor:
    return rows[..., :, None] * columns[..., None, :]


def _read(memory: Tensor, key: Tensor) -> Tensor:
    """`key @ memory`, in a form that autocast leaves alone."""
    return (key[..., None] * memory).sum(-2)


def _unit(x: Tensor) -> Tensor:
    return x * ((x * x).sum(-1, keepdim=True) + 1e-6).rsqrt()


def _rescaled(a: Tensor, b: Tensor) -> Results:
    """`exp(a)` and `exp(b)` over the larger of the two, and the logarithm of that."""
    top = torch.maximum(a, b)
    return (a - top).exp(), (b - top).exp(), top
