"""A tensor that has escaped from `torch.func.grad` is a dead wrapper, which stock PyTorch takes."""

import pytest
import torch
from torch import func, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import recurra.torch
from recurra.torch import recurrences
from scan_oracle import assert_same, loop
from torch_models import WIDTH, assert_close, escaped, random, random_state, twins, with_gradients

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("which", ["x", "h", "weight"])
def test_an_operand_of_a_layer(which, training, depth):
    stock, ours = twins("GRU")
    given = {"x": random(40, 3, WIDTH), "h": random_state(stock, 3), "weight": random(18, WIDTH)}

    def run(layer, x, h, weight):
        with torch.set_grad_enabled(training):
            results = func.functional_call(layer, {"weight_hh_l0": weight}, (x, h))
        return with_gradients(results, [*given.values()]) if training else results

    wrapped = given | {which: escaped(given[which], depth)}
    assert_close(run(ours, **wrapped), run(stock, **given))


def test_the_only_tensor_that_needs_a_gradient():
    stock, ours = (layer.requires_grad_(False) for layer in twins("GRU"))
    x = random(40, 3, WIDTH)
    assert_close(with_gradients(ours(escaped(x)), x), with_gradients(stock(x), x))


def test_a_cotangent():
    stock, ours = twins("GRU")
    x, seed = random(40, 3, WIDTH), torch.randn(40, 3, WIDTH)
    found = torch.autograd.grad(ours(x)[0], x, escaped(seed))
    assert_close(found, torch.autograd.grad(stock(x)[0], x, seed))


def test_lengths_resets_and_packed_input():
    stock, ours = twins("GRU")
    x, lengths, reset = random(40, 3, WIDTH), torch.tensor([7, 40, 2]), torch.rand(40, 3) < 0.2
    found = ours(x, lengths=escaped(lengths), reset=escaped(reset))
    assert_close(found, ours(x, lengths=lengths, reset=reset))
    packed = pack_padded_sequence(x, lengths, enforce_sorted=False)
    assert_close(ours(PackedSequence(*map(escaped, packed))), stock(packed))


def test_a_cell():
    cell, x, h = nn.GRUCell(WIDTH, WIDTH), random(3, WIDTH), random(3, WIDTH)
    with torch.no_grad():
        expected = cell(x, h)
        assert_close(recurra.torch.accelerate(cell)(escaped(x), escaped(h)), expected)


def test_scan():
    plain = random(3, WIDTH), random(5, 3, WIDTH), random(WIDTH)

    def run(scan, h, xs, gain, **options):
        return scan(lambda h, x: ((h * gain + x).tanh(), (h, gain)), h, xs, **options)

    wrapped = [*map(escaped, plain)]
    assert_same(
        lambda: run(recurra.torch.scan, *wrapped, backend="cpu"), lambda: run(loop, *plain), plain
    )
    seed, found = torch.randn(3, WIDTH), run(recurra.torch.scan, *plain, backend="cpu")[0]
    expected = torch.autograd.grad(run(loop, *plain)[0], plain, seed)
    assert_close(torch.autograd.grad(found, plain, escaped(seed)), expected)


def test_a_recurrence_of_a_language_model():
    plain = random(2, 5, WIDTH), random(WIDTH, 3)
    convolve = recurrences.causal_convolution
    assert_same(lambda: convolve(*map(escaped, plain)), lambda: convolve(*plain), plain)
