"""Reads a live PyTorch layer through its attributes, so that PyTorch is never imported."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from recurra.base.checks import Weights, as_weight
from recurra.cells import GRU, LSTM, RNN
from recurra.graph.cell import Cell
from recurra.stack.spec import Spec
from recurra.weights.state_dict import read_state_dict


def read_module(module: Any, overrides: Mapping[str, Any]) -> tuple[Spec, Weights]:
    if hasattr(module, "_forward_pre_hooks") and isinstance(getattr(module, "spec", None), Spec):
        weights = {name: as_weight(name, _current(module, name)) for name in module.spec.parameters}
        return replace(module.spec, **overrides), weights
    options: dict[str, Any] = {"cell": _cell(module)}
    if hasattr(module, "_flat_weights_names"):
        names = module._flat_weights_names
        options["layout"] = "batch_major" if module.batch_first else "time_major"
        options["dropout"] = module.dropout
    else:
        names = ["weight_ih", "weight_hh", *(["bias_ih", "bias_hh"] if module.bias else [])]
    options |= overrides
    cell = options.pop("cell")
    return read_state_dict({name: _current(module, name) for name in names}, "", cell, options)


def _cell(module: Any) -> Cell:
    bases = {c.__name__ for c in type(module).__mro__ if c.__module__ == "torch.nn.modules.rnn"}
    if bases & {"LSTM", "LSTMCell"}:
        return LSTM(proj_size=getattr(module, "proj_size", 0))
    if bases & {"GRU", "GRUCell"}:
        return GRU()
    if bases & {"RNN", "RNNCell"}:
        return RNN(module.nonlinearity)
    raise TypeError(
        "module must be a torch.nn.RNN, LSTM or GRU, one of their Cell modules, or a "
        f"recurra.torch.Recurrent; got {type(module).__module__}.{type(module).__name__}. "
        "A net is the recurrent layer alone: of a whole model, pass that part, as in model.lstm"
    )


def _current(module: Any, name: str) -> Any:
    """The weight that the next call would use. The attribute that a hook sets may be stale."""
    for hook in module._forward_pre_hooks.values():
        if getattr(hook, "_tensor_name", None) == name:  # torch.nn.utils.prune
            return hook.apply_mask(module)
        if getattr(hook, "name", None) == name and hasattr(hook, "compute_weight"):
            spectral = hasattr(hook, "n_power_iterations")  # or else weight_norm
            return hook.compute_weight(module, False) if spectral else hook.compute_weight(module)
    return getattr(module, name)
