"""Finds a module's weights at each call, where torch.nn's own `forward` would find them.

Parametrizations, pruning, weight drop and `functional_call` all replace weights between calls.
`getattr` on a module costs a microsecond, so each function first tries a quicker way that is sure
to give the same tensors.
"""

import functools
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.compiler import is_compiling
from torch.nn.utils import parametrize

_LOOKUP_HOOKS = "__getattr__", "__getattribute__", "_update_flat_weights", "_weights_have_changed"


def named_weights(module: nn.Module, names: Sequence[str]) -> list[Any]:
    """`getattr` of each name."""
    if is_compiling() or not _has_stock_lookup(module, names):
        return [getattr(module, name) for name in names]
    own = module._parameters
    return [own[name] if name in own else getattr(module, name) for name in names]


def flat_weights(layer: Any) -> list[Any]:
    """The layer's `_flat_weights`, brought up to date, which also flattens them for cuDNN."""
    names = layer._flat_weights_names
    if is_compiling():
        if type(layer)._update_flat_weights is nn.RNNBase._update_flat_weights:
            return _without_side_effects(layer, names)
        layer._update_flat_weights()
    elif not _has_stock_lookup(layer, names):
        layer._update_flat_weights()
    elif _any_replaced(layer, names):
        if parametrize.is_parametrized(layer) and layer._flat_weights[0].is_cpu:
            # Updating would compute each one four times, and a stored one prevents `deepcopy`.
            return named_weights(layer, names)
        layer._update_flat_weights()
    weights: list[Any] = layer._flat_weights
    return weights


def _any_replaced(layer: Any, names: Sequence[str]) -> bool:
    own = layer._parameters
    for name, reference in zip(names, layer._flat_weight_refs, strict=False):
        if reference is None or name not in own or reference() is not own[name]:
            return True
    return False


def _without_side_effects(layer: Any, names: Sequence[str]) -> list[Any]:
    """The weights for a compiler, which must see the parameters and no write to the module."""
    live, flat = [getattr(layer, name, None) for name in names], layer._flat_weights
    if all(a is b for a, b in zip(live, flat, strict=True)) or layer._weights_have_changed():
        return live
    return [a if a is b else b for a, b in zip(live, flat, strict=True)]


def _has_stock_lookup(module: Any, names: Sequence[str]) -> bool:
    attributes = module.__dict__.keys()
    return (
        _is_stock_class(type(module))  # type: ignore[arg-type]
        and attributes.isdisjoint(names)
        and "_update_flat_weights" not in attributes
    )


@functools.lru_cache(maxsize=256)
def _is_stock_class(kind: type) -> bool:
    base = nn.RNNBase if issubclass(kind, nn.RNNBase) else nn.Module
    return all(getattr(kind, hook, None) is getattr(base, hook, None) for hook in _LOOKUP_HOOKS)
