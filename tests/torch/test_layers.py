"""RNN, LSTM and GRU against torch.nn's, in results and in gradients."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import recurra.torch
from torch_models import (
    STOCK,
    WIDTH,
    assert_close,
    assert_same_training,
    flat,
    loss,
    random,
    random_state,
    twins,
    with_gradients,
)


@pytest.mark.parametrize("kind", STOCK)
def test_a_new_layer_is_a_stock_one_with_the_same_weights(kind):
    stock, _ = twins(kind, 2, bidirectional=True)
    torch.manual_seed(0)
    ours = getattr(recurra.torch, type(stock).__name__)(
        WIDTH, WIDTH, 2, bidirectional=True, dtype=torch.float64, **STOCK[kind][1]
    )
    assert isinstance(ours, type(stock))
    assert repr(ours) == repr(stock)
    assert vars(ours).keys() == vars(stock).keys()
    assert list(ours.state_dict()) == list(stock.state_dict())
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", STOCK)
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("rows", [(), (3,)])
@pytest.mark.parametrize("given", [False, True])
def test_padded(kind, batch_first, rows, given):
    stock, ours = twins(kind, 2, batch_first=batch_first, bidirectional=kind == "projected")
    x = random(*rows, 5, WIDTH) if batch_first else random(5, *rows, WIDTH)
    hx = random_state(stock, *rows) if given else None
    assert_same_training(ours, stock, x, hx)
    with torch.inference_mode():
        assert_close(ours(x, hx), stock(x, hx))
    if rows:
        assert ours(x, hx)[0].stride() == stock(x, hx)[0].stride()


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize("lengths", [[5, 3, 3, 1], [2, 5, 1, 4]])
def test_packed(kind, lengths):
    stock, ours = twins(kind, 2, bidirectional=True, batch_first=True)
    x = pack_padded_sequence(random(5, 4, WIDTH), lengths, enforce_sorted=lengths[0] == 5)
    assert_same_training(ours, stock, x, random_state(stock, 4))
    assert_same_training(ours, stock, x)
    assert_close(pad_packed_sequence(ours(x)[0])[0], pad_packed_sequence(stock(x)[0])[0])


def test_float32_without_biases():
    stock, ours = twins("GRU", dtype=torch.float32, bias=False)
    assert_same_training(ours, stock, random(5, 3, WIDTH, dtype=torch.float32))


def test_any_strides():
    stock, ours = twins()
    for layer in stock, ours:
        layer.weight_hh_l0.data = layer.weight_hh_l0.data.T.contiguous().T
    x = random(WIDTH * 2, 3, 5)[::2].permute(2, 1, 0)
    hx = random(1, 1, WIDTH).expand(1, 3, WIDTH), random(1, 1, 1).expand(1, 3, WIDTH)
    assert_same_training(ours, stock, x, hx)
    assert_close(*(torch.autograd.grad(layer(x)[0].sum(), x) for layer in (ours, stock)))


@pytest.mark.parametrize("used", range(3))
def test_a_loss_on_one_result(used):
    x = random(5, 3, WIDTH)
    assert_close(*(with_gradients(flat(layer(x))[used], x, layer) for layer in twins()))


@pytest.mark.parametrize("frozen", [["weight_hh_l0"], ["weight_ih_l0", "bias_hh_l1"]])
def test_frozen_parameters_and_input(frozen):
    stock, ours = twins("tanh", 2)
    for name in frozen:
        stock.get_parameter(name).requires_grad_(False)
        ours.get_parameter(name).requires_grad_(False)
    assert_same_training(ours, stock, random(5, 3, WIDTH).detach())


def test_tied_weights():
    stock, ours = twins()
    stock.weight_hh_l0, ours.weight_hh_l0 = stock.weight_ih_l0, ours.weight_ih_l0
    assert_same_training(ours, stock, random(5, 3, WIDTH))


def test_graphs_that_overlap_keep_their_own_tapes():
    xs = [random(400, 8, WIDTH) for _ in range(3)]
    found = []
    for layer in twins():
        first, second = loss(layer(xs[0])), loss(layer(xs[1]))
        once = torch.autograd.grad(first, xs[0], retain_graph=True)
        third = loss(layer(xs[2]))
        found.append([*once, *torch.autograd.grad(first + second + third, xs)])
    assert_close(*found)


def test_the_input_can_still_be_resized():
    _, ours = twins()
    x, hx = random(5, 3, WIDTH).detach(), [torch.zeros(1, 3, WIDTH).double() for _ in "hc"]
    loss(ours(x, hx)).backward()
    for tensor in x, *hx, ours.weight_ih_l0:
        assert tensor.untyped_storage().resizable()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies(clone):
    layer = recurra.torch.LSTM(WIDTH, WIDTH, zoneout=(0.1, 0.2)).double().eval()
    x = random(5, 3, WIDTH)
    before, other = layer(x), clone(layer)
    nn.init.zeros_(layer.weight_ih_l0)
    assert type(other) is recurra.torch.LSTM
    assert_close(other(x), before)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_computed_in_float32(dtype):
    _, ours = twins(dtype=dtype)
    stock = recurra.torch.restore(copy.deepcopy(ours)).float()
    x = random(5, 3, WIDTH, dtype=dtype)
    y = ours(x)[0]
    torch.testing.assert_close(y, stock(x.float())[0].to(dtype))
    y.sum().backward()
    assert ours.weight_hh_l0.grad.dtype is dtype


def test_attributes_are_read_at_every_call():
    stock, ours = twins("tanh", 2)
    x = random(5, 3, WIDTH)
    ours(x)
    for layer in stock, ours:
        layer.batch_first, layer.dropout = True, 1.0
    assert_close(ours(x), stock(x))


@pytest.mark.parametrize(("kind", "stock_runs"), [("tanh", True), ("LSTM", False), ("GRU", False)])
def test_training_a_single_step(kind, stock_runs, unreported, caplog):
    stock, ours = twins(kind, 2)
    with caplog.at_level("INFO", "recurra"):
        assert_same_training(ours, stock, random(1, 3, WIDTH), random_state(stock, 3))
    assert ("the slower for one step with gradients" in caplog.text) == stock_runs


@torch.no_grad()
def test_views_that_are_negated_or_zero_only_by_a_flag():
    stock, ours = twins("GRU")
    x, h = torch._neg_view(random(5, 3, WIDTH)), torch._efficientzerotensor(1, 3, WIDTH).double()
    for layer in stock, ours:
        layer.weight_hh_l0 = nn.Parameter(torch._neg_view(layer.weight_hh_l0))
    assert_close(ours(x, h), stock(x))
