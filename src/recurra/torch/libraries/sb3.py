"""Stable-Baselines3, and the RecurrentPPO of its sb3-contrib.

A recurrent policy steps its LSTM from Python whenever a batch holds the start of an episode. That
loop is its method `_process_sequence`, which we replace on the instance. The LSTM itself is
torch.nn's business. SB3 saves only classes and weights, so its files hold nothing of ours.
"""

import sys
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from recurra.torch.layers import LSTM
from recurra.torch.libraries.interface import Asked, CannotReplace, check_hook, is_instance

_POLICIES, _POLICY = "sb3_contrib.common.recurrent.policies", "RecurrentActorCriticPolicy"
_HOOK = "_process_sequence"


def owns(part: object) -> bool:
    return is_instance(part, "stable_baselines3.common.base_class", "BaseAlgorithm")


def children(part: Any) -> Iterable[tuple[str, object]]:
    return [("policy", part.policy)] if hasattr(part, "policy") else []


def is_recurrent(part: object) -> bool:
    return is_instance(part, _POLICIES, _POLICY)


def accelerate(part: Any, asked: Asked) -> bool:
    if vars(part).get(_HOOK) is process_sequence:
        return False
    check_hook(_stock(), _HOOK, "features, lstm_states, episode_starts, lstm")
    if getattr(part, _HOOK) is not getattr(_stock(), _HOOK):
        raise CannotReplace(f"it has its own {_HOOK}; its LSTMs are accelerated by themselves")
    setattr(part, _HOOK, process_sequence)
    return True


def restore(part: Any) -> bool:
    if is_ours := vars(part).get(_HOOK) is process_sequence:
        delattr(part, _HOOK)
    return is_ours


def process_sequence(
    features: Tensor, lstm_states: tuple[Tensor, Tensor], episode_starts: Tensor, lstm: Any
) -> Any:
    """One call of `lstm` for sequences that lie one after another in `features`."""
    if getattr(lstm.forward, "__func__", None) is not LSTM.forward:  # it may not take `reset`
        return getattr(_stock(), _HOOK)(features, lstm_states, episode_starts, lstm)
    rows = lstm_states[0].shape[1]
    x = features.reshape(rows, -1, lstm.input_size).transpose(0, 1)
    if not episode_starts.any():
        y, final = lstm(x, lstm_states)
    elif (reset := episode_starts.reshape(rows, -1).T != 0)[1:].any():
        y, final = lstm(x, lstm_states, reset=reset)
    else:  # as in SB3's own batches, which it cuts at each start; cuDNN can take this form too
        y, final = lstm(x, tuple(s.masked_fill(reset[0, :, None], 0) for s in lstm_states))
    return y.transpose(0, 1).flatten(0, 1), final


def _stock() -> Any:
    return getattr(sys.modules[_POLICIES], _POLICY)
