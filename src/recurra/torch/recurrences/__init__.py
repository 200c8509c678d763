"""The recurrences of today's language models, as functions of whole sequences.

Sequences are `[batch, steps, ...]`, and each function returns `(y, state)`. All share these:

    state: the state before the first step, as an earlier call returned it. None starts afresh.
    reset: booleans, `[batch, steps]`. Where one is true, that row starts afresh at that step.
    backend: as for `recurra.torch.scan`.

The work and the state are in float32, or in float64 if any tensor is. `y` has the dtype of `x` or
`v`. The equations are in `steps`.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from recurra.base.limits import checked_choice, checked_size
from recurra.torch.execution.errors import ArgumentError
from recurra.torch.recurrences import steps
from recurra.torch.recurrences.running import run

__all__ = [
    "causal_convolution",
    "gated_delta_rule",
    "mamba2",
    "mlstm",
    "rwkv4",
    "rwkv7",
    "selective_scan",
]

Triple = tuple[Tensor, Tensor, Tensor]


def causal_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    dilation: int = 1,
    activation: str | None = None,
    state: Tensor | None = None,
    reset: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Convolves each channel with its own past. `activation` is None or "silu".

    `x` is `[batch, steps, channels]`, and `weight` is `[channels, width]`, with the present step
    last. The state is the last inputs, `[batch, channels, (width - 1) * dilation]` or longer.
    """
    if not isinstance(weight, Tensor):
        raise TypeError(f"weight must be a tensor, got {type(weight).__name__}")
    if activation is not None:
        checked_choice("activation", activation, ("silu",))
    dilation = checked_size("dilation", dilation)
    if weight.ndim != 2 or not weight.shape[1]:
        raise ArgumentError(f"weight has shape {tuple(weight.shape)}; expected (channels, width)")
    past = max((weight.shape[1] - 1) * dilation, 1)
    if isinstance(state, Tensor) and state.ndim:
        past = max(past, state.shape[-1])
    tensors, options = (state, x, weight, bias), (dilation, activation)
    y, state = run(steps.causal_convolution, tensors, options, reset, backend, (("past", past),))
    return y, state


def selective_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    *,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state: Tensor | None = None,
    reset: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Mamba's: `h = exp(dt * A) * h + dt * outer(x, B)`, and `y = (h @ C + D * x) * silu(z)`.

    `x`, `dt` and `z` are `[batch, steps, channels]`, and `B` and `C` `[batch, steps, n]`. `A` is
    `[channels, n]`, `D` and `dt_bias` are `[channels]`, and the state is `[batch, channels, n]`.
    """
    tensors = state, x, dt, B, C, z, A, D, dt_bias
    y, state = run(steps.selective_scan, tensors, (bool(dt_softplus),), reset, backend)
    return y, state


def mamba2(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    *,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: Sequence[float] | None = None,
    state: Tensor | None = None,
    reset: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Mamba-2's: the selective scan with one `dt`, `A` and `D` for each head.

    `x` is `[batch, steps, heads, size]`, `dt` `[batch, steps, heads]`, and `B` and `C` `[batch,
    steps, groups, n]`. The state is `[batch, heads, size, n]`. `dt_limit` clamps `dt`, last of all.
    """
    if dt_limit is not None and len(dt_limit := tuple(map(float, dt_limit))) != 2:
        raise ArgumentError(f"dt_limit must be a pair (low, high), got {dt_limit}")
    tensors = state, x, dt, B, C, A, D, dt_bias
    y, state = run(steps.mamba2, tensors, (bool(dt_softplus), dt_limit), reset, backend)
    return y, state


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    normalize: bool = False,
    state: Tensor | None = None,
    reset: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """`S *= exp(g)`, `S += beta * outer(k, v - k @ S)`, and `y = q @ S / sqrt(key)`.

    `q` and `k` are `[batch, steps, groups, key]`, and `normalize` scales them to unit length. `v`
    is `[batch, steps, heads, value]`, `beta` `[batch, steps, heads]`, and the state `[batch, heads,
    key, value]`. `g` is like `beta`; with one more axis, `key`, this is Kimi delta attention (KDA).
    """
    step = steps.kda if isinstance(g, Tensor) and g.ndim > 3 else steps.gated_delta_rule
    y, state = run(step, (state, q, k, v, g, beta), (bool(normalize),), reset, backend)
    return y, state


def rwkv4(
    k: Tensor,
    v: Tensor,
    decay: Tensor,
    bonus: Tensor,
    *,
    state: Sequence[Tensor] | None = None,
    reset: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Triple]:
    """RWKV-4's WKV: the mean of `v` so far, weighted by `exp(k - age * exp(decay))`.

    The step before has age 0, and the present step has the weight `exp(k + bonus)`. `k` and `v` are
    `[batch, steps, channels]`. The state is a numerator, a denominator and the logarithm of their
    common scale, each `[batch, channels]`.
    """
    y, a, b, c = run(steps.rwkv4, (*_three(state), k, v, decay, bonus), (), reset, backend)
    return y, (a, b, c)


def rwkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    *,
    state: Tensor | None = None,
    reset: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """RWKV-7's: `S = exp(w)[:, None] * S + outer(b, a @ S) + outer(k, v)`, and `y = r @ S`.

    `v` is `[batch, steps, heads, value]`, and the other inputs `[batch, steps, heads, key]`. The
    state is `[batch, heads, key, value]`.
    """
    y, state = run(steps.rwkv7, (state, r, w, k, v, a, b), (), reset, backend)
    return y, state


def mlstm(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    i: Tensor,
    f: Tensor,
    *,
    state: Sequence[Tensor] | None = None,
    reset: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Triple]:
    """xLSTM's matrix memory, with an input gate `exp(i)` and a forget gate `sigmoid(f)`.

    `q` and `k` are `[batch, steps, heads, key]`, `v` `[batch, steps, heads, value]`, and the gates
    `[batch, steps, heads]`. The state is the memory `[batch, heads, key, value]`, the normaliser
    `[batch, heads, key]` and the logarithm of their common scale, `[batch, heads]`.
    """
    y, a, b, c = run(steps.mlstm, (*_three(state), q, k, v, i, f), (), reset, backend)
    return y, (a, b, c)


def _three(state: Any) -> Sequence[Any]:
    if state is not None and not (isinstance(state, tuple | list) and len(state) == 3):
        raise TypeError(f"state must be three tensors, got {type(state).__name__}")
    return state or (None,) * 3
