"""torch.nn's layers and cells. Only a module's class changes, so all that it holds is kept."""

import functools
import inspect
import types
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from recurra.torch.cells import GRUCell, LSTMCell, RNNCell
from recurra.torch.execution.scripting import EXTRA_OPTIONS
from recurra.torch.layers import GRU, LSTM, RNN
from recurra.torch.libraries.interface import Asked, CannotReplace, function_of
from recurra.torch.recurrent import Recurrent

Class = Any  # a subclass of nn.Module
_OURS: dict[Class, Class] = {
    nn.RNN: RNN,
    nn.LSTM: LSTM,
    nn.GRU: GRU,
    nn.RNNCell: RNNCell,
    nn.LSTMCell: LSTMCell,
    nn.GRUCell: GRUCell,
}
_STOCK = {ours: stock for stock, ours in _OURS.items()}
_NAMES = {stock.__name__ for stock in _OURS}
# torch.nn's forward calls these, and ours does not.
_SKIPPED_HOOKS = (
    "permute_hidden",
    "check_input",
    "check_forward_args",
    "check_hidden_size",
    "get_expected_hidden_size",
    "get_expected_cell_size",
)


def owns(part: object) -> bool:
    return isinstance(part, nn.Module)


def children(part: nn.Module) -> Iterable[tuple[str, object]]:
    return part.named_children()


def is_recurrent(part: object) -> bool:
    return isinstance(part, (Recurrent, *_OURS)) or _sealed(part) is not None


def accelerate(part: Any, asked: Asked) -> bool:
    if reason := _sealed(part):
        raise CannotReplace(reason)
    if is_new := not isinstance(part, (Recurrent, *_STOCK)):
        kind: Class = parametrize.type_before_parametrizations(part)
        stock = next(base for base in kind.__mro__ if base in _OURS)
        if reason := _obstacle(part, kind, stock):
            raise CannotReplace(f"{reason}; {_advice(stock.__name__)}")
        try:
            _set_class(part, _accelerated(kind, stock))
        except Exception as error:  # a metaclass or an __init_subclass__ may raise anything
            reason = f"its class cannot be derived from ({error})"
            raise CannotReplace(f"{reason}; {_advice(stock.__name__)}") from error
    if (choice := asked.over(part._choice)) != part._choice:
        if isinstance(part, Recurrent):
            part._force(choice)
        else:
            part._choice = choice
    return is_new


def restore(part: Any) -> bool:
    if not issubclass(type(part), tuple(_STOCK)):
        return False
    kind: Class = parametrize.type_before_parametrizations(part)
    for option in EXTRA_OPTIONS:
        if getattr(part, option, 0) and hasattr(kind, option):  # our cells have no such options
            raise CannotReplace(f"torch.nn has no {option}")
    if (original := _STOCK.get(kind) or vars(kind).get("_original_class")) is None:
        raise CannotReplace("its class is not Recurra's")
    _set_class(part, original)
    vars(part).pop("_choice", None)
    return True


def blank(kind: Class, stock: Class) -> nn.Module:
    """An accelerated instance of a user's subclass, for pickle to fill."""
    module: nn.Module = object.__new__(_accelerated(kind, stock))
    return module


def _sealed(part: object) -> str | None:
    """For a layer or cell in a form that has no class to change: which form."""
    if isinstance(part, torch.jit.ScriptModule):
        name = getattr(part, "original_name", "")
        return f"it is TorchScript; {_advice(name)}" if name in _NAMES else None
    kind = type(part)
    if kind.__name__ in _NAMES and kind.__module__.startswith("torch.ao."):
        return "it is quantized; accelerate the model that it was made from"
    return None


def _advice(name: str) -> str:
    if name.endswith("Cell"):
        return f"recurra.torch.enable() would reach an nn.{name[:-4]} in place of its loop"
    return f"recurra.torch.enable() reaches PyTorch's {name} operator whatever calls it"


def _obstacle(module: nn.Module, kind: Class, stock: Class) -> str | None:
    """Why the module would not run on Recurra with another class, or would change its results."""
    for hook in _SKIPPED_HOOKS:
        theirs = getattr(stock, hook, None)
        if theirs and function_of(getattr(module, hook)) is not theirs:
            return f"it has its own {hook}, which Recurra's forward would skip"
    if "forward" in vars(module):
        return "its forward was replaced on the instance"
    if not _reaches_base(kind, stock):
        return "its forward does not call super().forward"
    if kind is not stock:
        for name in sorted(set(dir(_OURS[stock])) - set(dir(stock))):
            if not name.startswith("__") and hasattr(module, name):
                return f"its {name} would be taken for Recurra's attribute of that name"
    return None


def _reaches_base(kind: Class, stock: Class) -> bool:
    """Whether each `forward` above `stock` calls the next, going by the names in its code."""
    classes = kind.__mro__[: kind.__mro__.index(stock)]
    helpers = {n: f for base in classes[::-1] for n, f in vars(base).items() if n != "forward"}
    for k, base in enumerate(classes):
        if "forward" in vars(base):
            names = _names_in(vars(base)["forward"], helpers, set())
            parents = {later.__name__ for later in classes[k + 1 :]} - {stock.__name__}
            if "forward" not in names or not names & {"super", *parents}:
                return False
    return True


def _names_in(code: object, helpers: dict[str, object], seen: set[int]) -> set[str]:
    """The names that a function uses, with those of what it wraps and of the methods it calls."""
    if id(code) in seen:
        return set()
    seen.add(id(code))
    names: set[str] = set()
    inner: list[object] = []
    if isinstance(code, types.CodeType):
        names.update(code.co_names)
        inner += [*code.co_consts, *(helpers.get(name) for name in code.co_names)]
    elif isinstance(code, types.FunctionType):
        inner += [code.__code__, inspect.unwrap(code)]
        inner += inspect.getclosurevars(code).nonlocals.values()
    return names.union(*(_names_in(each, helpers, seen) for each in inner))


def _set_class(module: nn.Module, kind: Class) -> None:
    if parametrize.is_parametrized(module):
        # Its generated class holds the parametrized weights, and copies of it share that class.
        kind = type(type(module).__name__, (kind,), dict(vars(type(module))))
    module.__class__ = kind


@functools.cache
def _accelerated(kind: Class, stock: Class) -> Class:
    """Our class; for a user's subclass, one that puts ours between it and `stock`."""
    if kind is stock:
        return _OURS[stock]

    def reduce(module: Any, protocol: int) -> tuple[Any, ...]:
        return blank, (kind, stock), module.__getstate__()

    members = {"_original_class": kind, "__reduce_ex__": reduce, "__module__": kind.__module__}
    return type(kind.__name__, (kind, _OURS[stock]), members)
