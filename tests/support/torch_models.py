"""Layers, inputs and comparisons for the PyTorch tests. Shared sizes share their compiled code."""

import copy

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import recurra.torch

WIDTH = 6
STOCK = {
    "LSTM": (nn.LSTM, {}),
    "GRU": (nn.GRU, {}),
    "tanh": (nn.RNN, {}),
    "relu": (nn.RNN, {"nonlinearity": "relu"}),
    "projected": (nn.LSTM, {"proj_size": 3}),
}


class Model(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)[0]


class RaggedModel(Model):
    def forward(self, x, lengths):
        return self.layer(x, lengths=lengths)[0]


class PackingModel(Model):
    def forward(self, x, lengths):
        packed = pack_padded_sequence(x, lengths, enforce_sorted=False)
        return pad_packed_sequence(self.layer(packed)[0], total_length=x.size(0))[0]


def twins(kind="LSTM", num_layers=1, dtype=torch.float64, **options):
    """A stock layer and an accelerated copy of it."""
    torch.manual_seed(0)
    stock_class, own = STOCK[kind]
    stock = stock_class(WIDTH, WIDTH, num_layers, dtype=dtype, **own, **options)
    return stock, recurra.torch.accelerate(copy.deepcopy(stock))


def random(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def random_state(layer, *rows):
    """Rows as given: none for unbatched input."""
    passes, dtype = layer.num_layers * (1 + layer.bidirectional), layer.weight_ih_l0.dtype
    h = random(passes, *rows, layer.proj_size or layer.hidden_size, dtype=dtype)
    return (h, random(passes, *rows, layer.hidden_size, dtype=dtype)) if layer.mode == "LSTM" else h


def escaped(tensor, depth=1):
    """The tensor as it is left by `depth` nested calls of `torch.func.grad` that have ended."""
    kept = []

    def inside(x, depth):
        if depth:
            return torch.func.grad(inside)(x, depth - 1) * x
        kept.append(tensor.clone())
        return x * x

    with torch.enable_grad():
        inside(torch.ones(()), depth)
    assert torch._C._functorch.is_dead_tensor_wrapper(kept[0])
    return kept[0]


def flat(value):
    if isinstance(value, PackedSequence):
        return [value.data]
    if isinstance(value, tuple | list):
        return [tensor for part in value for tensor in flat(part)]
    return [] if value is None else [value]


def loss(results):
    return sum((3 * tensor + 1).sin().sum() for tensor in flat(results))


def with_gradients(results, *sources, retain_graph=True, **options):
    """The results, then the gradients of a loss on them for the given tensors and modules."""
    leaves = [
        leaf
        for source in sources
        for leaf in (source.parameters() if isinstance(source, nn.Module) else flat(source))
        if leaf.requires_grad
    ]
    options |= {"retain_graph": retain_graph, "materialize_grads": True}
    return [*flat(results), *torch.autograd.grad(loss(results), leaves, **options)]


def assert_close(got, expected):
    got, expected = flat(got), flat(expected)
    tolerance = 1e-11 if expected[0].dtype is torch.float64 else 2e-5
    torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance)


def assert_same_training(ours, stock, *arguments, **options):
    assert_close(
        with_gradients(ours(*arguments), arguments, ours, **options),
        with_gradients(stock(*arguments), arguments, stock),
    )
