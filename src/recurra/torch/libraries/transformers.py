"""Hugging Face transformers: Mamba, Mamba-2, the gated delta rule, KDA, RWKV, short convolutions.

Its layers call module-level functions. With the `kernels` package, a layer keeps a small module for
each in `_kernel_funcs`, whose `forward` runs in the function's place; we set that on the instance,
as `kernels.kernelize` does. That call itself would also reset the model's other kernels. RWKV has
no such hook, so its layer runs its own `forward` with our function among the globals.
"""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from recurra.backends.interface import CannotRun
from recurra.torch.execution import choice, context
from recurra.torch.execution.errors import ArgumentError
from recurra.torch.libraries.interface import Asked, CannotReplace, loaded_class
from recurra.torch.libraries.transformers_hooks import HOOKS, Declined, reluctance, stands_for

_RWKV, _WKV = "transformers.models.rwkv.modeling_rwkv.RwkvSelfAttention", "rwkv_linear_attention"
_CONVOLUTION, _DELTA = "causal_conv1d_fn", "torch_chunk_gated_delta_rule"
_LEAST_CHANNELS = 8192  # of RWKV, in the batch, for one step of ours to repay its Python
_BACKENDS, _ALGORITHMS = (None, "auto", "cpu", "vendor"), (None, "auto", "standard")


def owns(part: object) -> bool:
    return False  # its models are modules of torch.nn


def children(part: Any) -> Iterable[tuple[str, object]]:
    return []


def is_recurrent(part: object) -> bool:
    if not isinstance(part, nn.Module):
        return False
    return isinstance(part, loaded_class(_RWKV)) or bool(_holders(part)) or _lacks_hooks(part)


def accelerate(part: nn.Module, asked: Asked) -> bool:
    if asked.backend not in _BACKENDS or asked.algorithm not in _ALGORITHMS:
        raise CannotReplace("its recurrence runs only on the cpu back end's standard algorithm")
    if devices := [p.device for p in part.parameters() if not p.is_cpu]:
        raise CannotReplace(f"it is on {devices[0]}, and only the CPU's functions are replaced")
    is_rwkv = isinstance(part, loaded_class(_RWKV))
    holders = {_WKV: part} if is_rwkv else _holders(part)
    if not holders:
        raise CannotReplace(
            "transformers has hooks only if the kernels package was there when it was imported: "
            "pip install 'recurra[transformers]'"
        )
    for name, holder in holders.items():
        forward = type(holder).forward
        if not isinstance(vars(holder).get("forward"), _Hook | None):
            raise CannotReplace(f"its {name} has been replaced already")
        if is_rwkv and _WKV not in forward.__code__.co_names:
            raise CannotReplace(f"its forward does not call {_WKV}")
        stock = forward.__globals__.get(_WKV) if is_rwkv else forward
        if not stock or not stands_for(name, inspect.signature(stock)):
            raise CannotReplace(f"this version of its library has another {name}")
    is_new = False
    for name, holder in holders.items():
        if not isinstance(hook := vars(holder).get("forward"), _Hook):
            hook = _RwkvForward(holder, name) if is_rwkv else _Hook(holder, name, (*holders,))
            vars(holder)["forward"], is_new = hook, True
        hook.backend = asked.backend or hook.backend
    return is_new


def restore(part: nn.Module) -> bool:
    ours = [h for h in (part, *_holders(part).values()) if isinstance(h.forward, _Hook)]
    for holder in ours:
        del vars(holder)["forward"]
    return bool(ours)


def _holders(layer: nn.Module) -> dict[str, nn.Module]:
    """The modules that stand for the functions that we have, by those functions' names."""
    found: dict[str, nn.Module] = {}
    for holder in vars(layer).get("_kernel_funcs", {}).values():
        names = getattr(sys.modules.get(type(holder).__module__), "__dict__", {})
        found |= dict.fromkeys([n for n in HOOKS if type(names.get(n)) is type(holder)], holder)
    return found


def _lacks_hooks(layer: nn.Module) -> bool:
    """Whether it would have them, had `kernels` been installed. Each such layer convolves."""
    home = sys.modules.get(type(layer).__module__)
    return (
        type(layer).__module__.startswith("transformers.")
        and inspect.isfunction(getattr(home, _CONVOLUTION, None))
        and any(isinstance(c, nn.Conv1d) and c.groups == c.in_channels for c in layer.children())
    )


class _Hook:
    """The `forward` of a module that stands for a function. It can be copied and pickled."""

    def __init__(self, holder: nn.Module, name: str, siblings: tuple[str, ...] = ()) -> None:
        self.holder, self.name, self.siblings, self.backend = holder, name, siblings, "auto"

    @property
    def __func__(self) -> Callable[..., Any]:
        """What `kernels` runs under `torch.compile`. Stock's function keeps the graph whole."""
        return type(self.holder).forward

    @context.never_traced
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(functools.partial(self.__func__, self.holder), *args, **kwargs)

    def call(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # The gated delta rule is given these as cu_seqlens. The convolution needs them as well.
        if kwargs.get("cu_seq_lens_q") is not None and (_DELTA in self.siblings or self._is_alone):
            kwargs["cu_seqlens"] = kwargs["cu_seq_lens_q"]
        if not (reason := self._objection(args, kwargs)):
            try:
                return HOOKS[self.name](*args, **kwargs)
            except (Declined, ArgumentError, CannotRun) as refusal:
                reason = str(refusal)
        if self.backend == "cpu":
            raise CannotRun(f"{self.name} is left to stock: {reason}")
        choice.declined(self.name, reason)
        return stock(*args, **kwargs)

    def _objection(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> str | None:
        if self.backend == "vendor":
            return "it was asked for"
        if not args or not args[0].is_cpu:
            return "the data is not on the CPU"
        if not context.eager(args[:1]):
            return "it is under a tracer or a transform, or on a subclass of Tensor"
        if args[0].dtype is torch.float64:
            return "stock rounds parts of it from float64 to float32"
        if keywords.get("seq_idx") is not None:
            is_told = "mamba_selective_scan" not in self.siblings
        elif keywords.get("cu_seqlens") is not None:
            is_told = not self._is_alone
        else:
            return None if self.backend == "cpu" else reluctance(self.name, args)
        return None if is_told else "the rest of its layer would mix the packed sequences"

    @property
    def _is_alone(self) -> bool:
        """Qwen4's n-gram layers have one hook, and keep sequences apart only by `seq_idx`."""
        return self.siblings == (_CONVOLUTION,)


class _RwkvForward(_Hook):
    """The `forward` of an RWKV layer."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forward = type(self.holder).forward
        if torch.compiler.is_compiling():
            return forward(self.holder, *args, **kwargs)
        is_small = args and args[0].size(1) == 1 and args[0].numel() < _LEAST_CHANNELS
        if is_small and self.backend == "auto":
            choice.declined(_WKV, "one step of so few channels is too little work")
            return forward(self.holder, *args, **kwargs)
        names = forward.__globals__ | {
            _WKV: functools.partial(self.call, forward.__globals__[_WKV])
        }
        parts = forward.__name__, forward.__defaults__, forward.__closure__
        return types.FunctionType(forward.__code__, names, *parts)(self.holder, *args, **kwargs)
