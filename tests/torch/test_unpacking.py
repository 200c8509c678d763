"""Padding a packed output: PyTorch's results, from a graph that does not grow with the steps."""

import copy
import pickle

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, unpack_sequence

import recurra.torch


def packed_output(layers, lengths):
    torch.manual_seed(0)
    x = torch.randn(max(lengths), len(lengths), 3, dtype=torch.float64, requires_grad=True)
    sequence = pack_padded_sequence(x, lengths, enforce_sorted=False)
    for kind in layers:
        sequence = kind(3, 3).double()(sequence)[0]
    return x, sequence


def graph_size(function):
    return 1 + sum(graph_size(f) for f, _ in function.next_functions if f)


@pytest.mark.parametrize(
    "options", [{}, {"batch_first": True, "padding_value": -2.5}, {"total_length": 9}]
)
@pytest.mark.parametrize("second", [recurra.torch.GRU, torch.nn.GRU])
def test_results_and_gradients_are_pytorchs(second, options):
    results = []
    for layers in ([recurra.torch.GRU, second], [torch.nn.GRU] * 2):
        x, output = packed_output(layers, [2, 6, 1, 6, 4])
        y, lengths = pad_packed_sequence(output, **options)
        results.append([y, lengths, y.stride(), *torch.autograd.grad(y.relu_().sin().sum(), x)])
    torch.testing.assert_close(*results, rtol=0, atol=1e-13)
    assert [type(value) for value in results[0]] == [type(value) for value in results[1]]


def test_the_graph_does_not_grow_with_the_distinct_lengths():
    outputs = (packed_output([recurra.torch.GRU], list(range(1, n)))[1] for n in (3, 8))
    few, many = (graph_size(pad_packed_sequence(output)[0].grad_fn) for output in outputs)
    assert few == many


def test_batch_sizes_are_plain_to_everything_else():
    output = packed_output([recurra.torch.GRU], [2, 3])[1]
    sizes = output.batch_sizes
    for same in (sizes + 0, copy.deepcopy(sizes), pickle.loads(pickle.dumps(sizes))):
        assert type(same) is torch.Tensor
        assert same.tolist() == [2, 2, 1]
    assert [len(row) for row in unpack_sequence(output)] == [2, 3]
    with pytest.raises(ValueError, match="total_length"):
        pad_packed_sequence(output, total_length=2)
