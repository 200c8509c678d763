"""Recurra's kernels as PyTorch layers."""

import warnings

import torch

from recurra.torch import recurrences
from recurra.torch.cells import GRUCell, LSTMCell, RNNCell
from recurra.torch.dispatcher import disable, enable
from recurra.torch.execution.choice import explain
from recurra.torch.functional import gru, lstm, rnn_relu, rnn_tanh
from recurra.torch.layers import GRU, LSTM, RNN
from recurra.torch.recurrent import Recurrent
from recurra.torch.scanning.call import scan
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
    "disable",
    "enable",
    "explain",
    "gru",
    "lstm",
    "recurrences",
    "restore",
    "rnn_relu",
    "rnn_tanh",
    "scan",
]

# A trace warns of every check of a shape, though none enters the graph. PyTorch mutes its own too.
warnings.filterwarnings(
    "ignore", category=torch.jit._trace.TracerWarning, module=r"recurra\.torch\."
)
