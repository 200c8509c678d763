from torch import nn


class RNNCell(nn.RNNCell):
    pass


class LSTMCell(nn.LSTMCell):
    pass


class GRUCell(nn.GRUCell):
    pass
