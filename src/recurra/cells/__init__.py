"""The cells that ship with Recurra, written in the same language as a user's own."""

from recurra.cells.classic import GRU, LSTM, RNN
from recurra.cells.variants import SLSTM, IndRNN, LayerNormGRU, LayerNormLSTM, MinGRU

__all__ = ["GRU", "LSTM", "RNN", "SLSTM", "IndRNN", "LayerNormGRU", "LayerNormLSTM", "MinGRU"]
