"""Stable-Baselines3, and the RecurrentPPO of its sb3-contrib.

A recurrent policy steps its LSTM from Python whenever a batch holds the start of an episode. That
loop is its method `_process_sequence`, which we replace on the instance. About half of a training
batch is padding, so an algorithm's buffer is also made to pass on each sequence's length. The LSTM
itself is torch.nn's business. SB3 saves neither of those objects, so its files stay stock.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from recurra.torch.layers import LSTM
from recurra.torch.libraries.interface import (
    Asked,
    CannotReplace,
    check_hook,
    function_of,
    loaded_class,
)

_ALGORITHM = "stable_baselines3.common.base_class.BaseAlgorithm"
_EXTRACTOR = "stable_baselines3.common.torch_layers.MlpExtractor"
_POLICY = "sb3_contrib.common.recurrent.policies.RecurrentActorCriticPolicy"
_PPO = "sb3_contrib.ppo_recurrent.ppo_recurrent.RecurrentPPO"
_LOOP, _SAMPLES = "_process_sequence", "_get_samples"


def owns(part: object) -> bool:
    return isinstance(part, loaded_class(_ALGORITHM))


def children(part: Any) -> Iterable[tuple[str, object]]:
    return [("policy", part.policy)] if hasattr(part, "policy") else []


def is_recurrent(part: object) -> bool:
    return isinstance(part, loaded_class(_POLICY)) or _buffer_of(part) is not None


def accelerate(part: Any, asked: Asked) -> bool:
    if (buffer := _buffer_of(part)) is not None:
        if is_new := _SAMPLES not in vars(buffer) and _ignores_padding(part):
            check_hook(type(buffer), _SAMPLES, "self, batch_inds, env_change, env")
            setattr(buffer, _SAMPLES, _SamplesWithLengths(buffer))
        return is_new
    if vars(part).get(_LOOP) is process_sequence:
        return False
    stock = loaded_class(_POLICY)
    check_hook(stock, _LOOP, "features, lstm_states, episode_starts, lstm")
    if getattr(part, _LOOP) is not getattr(stock, _LOOP):
        raise CannotReplace(f"it has its own {_LOOP}; its LSTMs are accelerated by themselves")
    setattr(part, _LOOP, process_sequence)
    return True


def restore(part: Any) -> bool:
    holder, name = (part, _LOOP) if (buffer := _buffer_of(part)) is None else (buffer, _SAMPLES)
    hook = vars(holder).get(name)
    if is_ours := hook is process_sequence or isinstance(hook, _SamplesWithLengths):
        delattr(holder, name)
    return is_ours


def process_sequence(
    features: Tensor, lstm_states: tuple[Tensor, Tensor], episode_starts: Tensor, lstm: Any
) -> Any:
    """One call of `lstm` for sequences that lie one after another in `features`."""
    if function_of(lstm.forward) is not LSTM.forward:  # it may not take our keywords
        return getattr(loaded_class(_POLICY), _LOOP)(features, lstm_states, episode_starts, lstm)
    rows, reset = lstm_states[0].shape[1], None
    if episode_starts.any():
        starts = episode_starts.reshape(rows, -1).T != 0
        if starts[1:].any():
            reset = starts
        else:  # as in SB3's own batches, which it cuts at each start; cuDNN can take this form too
            h, c = (state.masked_fill(starts[0, :, None], 0) for state in lstm_states)
            lstm_states = h, c
    x = features.reshape(rows, -1, lstm.input_size).transpose(0, 1)
    lengths = getattr(episode_starts, "_sequence_lengths", None)
    y, final = lstm(x, lstm_states, lengths=lengths, reset=reset)
    return y.transpose(0, 1).flatten(0, 1), final


class _SamplesWithLengths:
    """A buffer's `_get_samples`. The lengths ride on the one tensor that reaches the loop as is."""

    def __init__(self, buffer: Any) -> None:
        self.buffer = buffer

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        samples = getattr(type(self.buffer), _SAMPLES)(self.buffer, *args, **kwargs)
        if samples.mask.is_cpu:  # on a GPU, packing would cost more than the padding does
            rows = samples.lstm_states.pi[0].shape[1]
            samples.episode_starts._sequence_lengths = (samples.mask.reshape(rows, -1) > 0).sum(1)
        return samples


def _buffer_of(part: object) -> Any:
    return getattr(part, "rollout_buffer", None) if isinstance(part, loaded_class(_PPO)) else None


def _ignores_padding(algorithm: Any) -> bool:
    """Whether all that reads the LSTM's outputs in training is SB3's own, which masks padding."""
    policy = algorithm.policy
    return (
        function_of(algorithm.train) is loaded_class(_PPO).train
        and function_of(policy.evaluate_actions) is loaded_class(_POLICY).evaluate_actions
        and type(policy.mlp_extractor) is loaded_class(_EXTRACTOR)
    )
