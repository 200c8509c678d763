"""transformers' recurrent functions in terms of ours, with their arguments, layouts and dtypes.

Each has just the parameters of the function that it stands for. `chunk_size`, `use_mambapy` and
`use_associative_scan` only choose how stock computes the same result. Of the other keywords that a
model passes along, stock reads `seq_idx` and `cu_seqlens`, to refuse them, and drops the rest.
"""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from recurra.torch import recurrences

# Each raises CannotRun where it would run a Python loop: stock's is then the one to run.
_convolution, _selective_scan, _mamba2, _delta_rule, _rwkv4 = (
    functools.partial(getattr(recurrences, name), backend="cpu")
    for name in ("causal_convolution", "selective_scan", "mamba2", "gated_delta_rule", "rwkv4")
)
_LEAST_STATE = 32768  # numbers, at which one step of ours draws level with stock's


class Declined(Exception):
    """A call is left to the stock function. The message is the reason."""


def causal_conv1d_fn(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **kwargs: Any,
) -> Any:
    x = hidden_states.mT
    options = {"activation": _activation(activation), "reset": _starts(x, kwargs)}
    return _convolution(x, weight, bias, dilation=dilation, **options)[0].mT


def causal_conv1d_update(
    hidden_states: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Any:
    y, state = _convolution(
        hidden_states.mT, weight, bias, activation=_activation(activation), state=conv_state
    )
    conv_state.copy_(state)
    return y.mT


def mamba_selective_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    use_mambapy: bool = False,
    use_associative_scan: bool = False,
    **kwargs: Any,
) -> Any:
    dtypes = [tensor.dtype for tensor in (hidden_states, D, z) if tensor is not None]
    x = hidden_states.mT.to(functools.reduce(torch.promote_types, dtypes))
    options = {"dt_bias": delta_bias, "dt_softplus": delta_softplus, "reset": _starts(x, kwargs)}
    z = None if z is None else z.mT
    y, state = _selective_scan(x, dt.mT, A, B.mT, C.mT, D, z=z, **options)
    return (y.mT, state) if return_last_state else y.mT


def mamba_selective_state_update(
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    z: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    x, dt, B, C = (t.unsqueeze(1) for t in (hidden_states, dt, B, C))
    z = None if z is None else z.unsqueeze(1)
    _starts(x, kwargs, state)
    y, new = _selective_scan(
        x, dt, A, B, C, D, z=z, dt_bias=dt_bias, dt_softplus=dt_softplus, state=state
    )
    state.copy_(new)
    return y.squeeze(1)


def mamba2_chunk_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    **kwargs: Any,
) -> Any:
    x, state = hidden_states.float(), initial_states
    options = {"dt_bias": dt_bias, "dt_softplus": dt_softplus, "dt_limit": dt_limit}
    reset = _starts(x, kwargs, state)
    y, state = _mamba2(x, dt, A, B, C, D, state=state, reset=reset, **options)
    return (y, state) if return_final_states else y


def mamba2_selective_state_update(
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    z: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    if z is not None:
        raise Declined("it is given a gate z")
    x, dt, B, C = (t.unsqueeze(1) for t in (hidden_states, _for_each_head(dt, 2), B, C))
    A = _for_each_head(A, 1)
    D, dt_bias = (None if t is None else _for_each_head(t, 1) for t in (D, dt_bias))
    _starts(x, kwargs, state)
    y, new = _mamba2(x, dt, A, B, C, D, dt_bias=dt_bias, dt_softplus=dt_softplus, state=state)
    state.copy_(new)
    return y.squeeze(1)


def chunk_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **kwargs: Any,
) -> Any:
    options = initial_state, output_final_state, use_qk_l2norm_in_kernel
    return recurrent_delta_rule(query, key, value, g, beta, *options, **kwargs)


def recurrent_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **kwargs: Any,
) -> Any:
    options = {"state": initial_state, "reset": _starts(query, kwargs, initial_state)}
    y, state = _delta_rule(query, key, value, g, beta, normalize=use_qk_l2norm_in_kernel, **options)
    return y.to(query.dtype), state if output_final_state else None


def rwkv_linear_attention(
    time_decay: Tensor,
    time_first: Tensor,
    key: Tensor,
    value: Tensor,
    state: Sequence[Tensor] | None = None,
    return_state: bool = False,
) -> Any:
    y, final = _rwkv4(key, value, time_decay, time_first, state=state)
    return y.to(key.dtype), [*final] if return_state or state is not None else None


# By the stock functions' names. The two that fuse a whole layer do nothing on a CPU.
HOOKS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": causal_conv1d_fn,
    "causal_conv1d_update": causal_conv1d_update,
    "mamba_selective_scan": mamba_selective_scan,
    "mamba_selective_state_update": mamba_selective_state_update,
    "mamba2_chunk_scan": mamba2_chunk_scan,
    "mamba2_selective_state_update": mamba2_selective_state_update,
    "torch_chunk_gated_delta_rule": chunk_delta_rule,
    "torch_recurrent_gated_delta_rule": recurrent_delta_rule,
    "chunk_kimi_delta_attention": chunk_delta_rule,
    "recurrent_kimi_delta_attention": recurrent_delta_rule,
    "rwkv_linear_attention": rwkv_linear_attention,
}


def reluctance(name: str, args: tuple[Any, ...]) -> str | None:
    """Why stock would be faster at a call, if it would."""
    if name.endswith("state_update") and args[0].numel() < _LEAST_STATE:
        return "one step of so small a state is too little work"
    if name == "causal_conv1d_fn" and args[0].stride(1) > 1:
        return "its input lies channel by channel, as PyTorch's convolution likes it"
    return None


def stands_for(name: str, stock: inspect.Signature) -> bool:
    """Whether our function has the stock one's parameters, and each of its defaults."""
    own = inspect.signature(HOOKS[name]).parameters.values()
    theirs = [p for p in stock.parameters.values() if p.name != "self"]
    return [(p.name, p.kind) for p in own] == [(p.name, p.kind) for p in theirs] and all(
        b.default is b.empty or a.default == b.default for a, b in zip(own, theirs, strict=True)
    )


def _activation(name: str | None) -> str | None:
    if name not in (None, "silu", "swish"):
        raise Declined(f"its activation is {name!r}")
    return name and "silu"


def _for_each_head(tensor: Tensor, axes: int) -> Tensor:
    """Undoes the expansion of a head's number along all but the first `axes` axes."""
    shape, strides = tensor.shape, tensor.stride()
    if len(shape) - axes not in (1, 2) or any(
        stride and n > 1 for n, stride in zip(shape[axes:], strides[axes:], strict=True)
    ):
        raise Declined("its dt, A or D varies within a head")
    return tensor[..., 0] if len(shape) == axes + 1 else tensor[..., 0, 0]


def _starts(x: Tensor, keywords: dict[str, Any], state: Tensor | None = None) -> Tensor | None:
    """Where each of the packed sequences in `x`, which is `[batch, steps, ...]`, begins."""
    if (numbers := keywords.get("seq_idx")) is None and keywords.get("cu_seqlens") is None:
        return None
    starts = torch.zeros(x.shape[:2], dtype=torch.bool)
    if state is not None:
        raise Declined("its packed sequences go on from a cached state")
    if numbers is not None:
        if numbers.shape != starts.shape:
            raise Declined(f"its seq_idx is not of shape {tuple(starts.shape)}")
        starts[:, 1:] = numbers[:, 1:] != numbers[:, :-1]
        return starts
    steps, edges = starts.shape[1], keywords["cu_seqlens"]
    if len(x) > 1 or edges.ndim != 1 or edges[[0, -1]].tolist() != [0, steps]:
        raise Declined(f"its cu_seqlens does not divide one row of {steps} steps")
    if (edges.diff() < 0).any():
        raise Declined("its cu_seqlens is not in order")
    starts[0, edges[edges < steps].long()] = True
    return starts
