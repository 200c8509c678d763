"""The cells that ship with Recurra, written in the same language as a user's own."""

from recurra.cells.activations import Activation
from recurra.cells.classic import AUGRU, GRU, LSTM, RNN
from recurra.cells.variants import SLSTM, IndRNN, LayerNormGRU, LayerNormLSTM, MinGRU

__all__ = [
    "AUGRU",
    "GRU",
    "LSTM",
    "RNN",
    "SLSTM",
    "Activation",
    "IndRNN",
    "LayerNormGRU",
    "LayerNormLSTM",
    "MinGRU",
]
