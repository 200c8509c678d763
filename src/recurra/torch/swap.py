"""`accelerate` and `restore`. Only a module's class changes, so all that it holds is kept."""

import functools
import logging
import warnings
from typing import Any, TypeVar

from torch import nn
from torch.nn.utils import parametrize

from recurra.torch.cells import GRUCell, LSTMCell, RNNCell
from recurra.torch.execution.description import forced
from recurra.torch.execution.scripting import NOISE_OPTIONS
from recurra.torch.layers import GRU, LSTM, RNN
from recurra.torch.recurrent import Recurrent

logger = logging.getLogger("recurra")
Model = TypeVar("Model", bound=nn.Module)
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


def accelerate(model: Model, *, backend: str | None = None, algorithm: str | None = None) -> Model:
    """Makes every recurrent layer and cell of torch.nn in `model` run on Recurra, in place.

    A `backend` or an `algorithm` is set on all of Recurra's layers in it, earlier ones included.
    """
    forced("auto" if backend is None else backend, "auto" if algorithm is None else algorithm)
    modules = _named(model)
    if not any(isinstance(module, (Recurrent, *_OURS)) for _, module in modules):
        logger.warning(
            "accelerate: found no recurrent layer or cell of torch.nn in %s; "
            "those in scripted, traced or quantised modules cannot be replaced",
            type(model).__name__,
        )
    for name, module in modules:
        stock = next((kind for kind in _OURS if isinstance(module, kind)), None)
        if stock is None or isinstance(module, _OURS[stock]):
            continue
        if getattr(module.forward, "__func__", None) is not stock.forward:
            logger.warning(
                "accelerate: left %s, which has a forward of its own; "
                "to speed that up, derive its class from recurra.torch.%s",
                name,
                stock.__name__,
            )
            continue
        _set_class(module, _accelerated(parametrize.type_before_parametrizations(module), stock))
        logger.info("accelerate: replaced %s", name)
    if backend or algorithm:
        for module in model.modules():
            if isinstance(module, (Recurrent, *_STOCK)):
                _force(module, backend, algorithm)
    return model


def restore(model: Model) -> Model:
    """Turns Recurra's layers and cells in `model` back into torch.nn's, in place."""
    for name, module in _named(model):
        if not isinstance(module, tuple(_STOCK)):
            continue
        kind: Any = parametrize.type_before_parametrizations(module)
        original = _STOCK.get(kind) or vars(kind).get("_original_class")
        options = [option for option in NOISE_OPTIONS if getattr(module, option, 0)]
        if original is None or options:
            reason = f"torch.nn has no {options[0]}" if options else "its class is not Recurra's"
            warnings.warn(f"restore: left {name}, as {reason}", stacklevel=2)
            continue
        _set_class(module, original)
        vars(module).pop("_choice", None)
        logger.info("restore: replaced %s", name)
    return model


def _named(model: nn.Module) -> list[tuple[str, nn.Module]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    return [(f"{name or 'the model'} ({type(m).__name__})", m) for name, m in model.named_modules()]


def _force(module: Any, backend: str | None, algorithm: str | None) -> None:
    choice = backend or module._choice[0], algorithm or module._choice[1]
    if isinstance(module, Recurrent):
        module._force(choice)
    else:
        module._choice = choice


def _set_class(module: nn.Module, kind: Class) -> None:
    if parametrize.is_parametrized(module):
        # Its generated class holds the parametrized weights, and copies of it share that class.
        kind = type(type(module).__name__, (kind,), dict(vars(type(module))))
    module.__class__ = kind


@functools.cache
def _accelerated(kind: Class, stock: Class) -> Class:
    """Our class; for a user's subclass, a class that derives from both."""
    if kind is stock:
        return _OURS[stock]

    def reduce(module: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (kind, stock), module.__getstate__()

    members = {"_original_class": kind, "__reduce_ex__": reduce, "__module__": kind.__module__}
    return type(kind.__name__, (kind, _OURS[stock]), members)


def _blank(kind: Class, stock: Class) -> nn.Module:
    module: nn.Module = object.__new__(_accelerated(kind, stock))
    return module
