"""Recurra's kernels as PyTorch layers."""

import torch._dynamo

from recurra.torch.cells import GRUCell, LSTMCell, RNNCell
from recurra.torch.functional import gru, lstm, rnn_relu, rnn_tanh
from recurra.torch.layers import GRU, LSTM, RNN
from recurra.torch.recurrent import Recurrent
from recurra.torch.swap import accelerate, restore

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "GRUCell",
    "LSTMCell",
    "RNNCell",
    "Recurrent",
    "accelerate",
    "gru",
    "lstm",
    "restore",
    "rnn_relu",
    "rnn_tanh",
]

# Without this, torch.compile refuses every subclass of nn.RNN, nn.LSTM and nn.GRU.
torch._dynamo.config.allow_rnn = True
