"""A user's own PyTorch modules, and how a stored module is put to use.

The pickles in tests/compatibility name this module and its members, so none may move.
"""

import torch
from torch import nn

X = torch.arange(24.0).sin().reshape(4, 2, 3)


class OwnLSTM(nn.LSTM):
    def describe(self):
        return "a subclass"


class OwnGRUCell(nn.GRUCell):
    pass


class Tagger(nn.Module):
    def __init__(self, layer, lengths=None):
        super().__init__()
        self.layer, self.head = layer, nn.Linear(4, 2)
        self.register_buffer("lengths", lengths)

    def forward(self, x):
        options = {} if self.lengths is None else {"lengths": self.lengths}
        return self.head(self.layer(x, **options)[0])


def results(module, gradients=True):
    """The outputs, then the gradients of the input and the parameters, as arrays."""
    x = (X[0] if isinstance(module, nn.RNNCellBase) else X).clone().requires_grad_()
    tensors = torch.utils._pytree.tree_leaves(module(x))
    if gradients:
        loss = sum(tensor.sin().sum() for tensor in tensors)
        tensors += torch.autograd.grad(loss, [x, *module.parameters()])
    return [tensor.detach().double().numpy() for tensor in tensors]
