"""Any cell as a layer, against the equations in NumPy and against finite differences."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import oracles
import recurra
from own_cells import augru
from recurra import cells
from recurra.torch import Recurrent
from torch_models import WIDTH, assert_close, assert_same_training, flat, random, twins

CELLS = [
    cells.LayerNormLSTM(),
    cells.LayerNormGRU(),
    cells.SLSTM(),
    cells.MinGRU(),
    cells.IndRNN("tanh"),
    cells.GRU(reset="before"),
    cells.LSTM(peepholes=True),
]
LENGTHS = [4, 0, 3]
RESET = torch.tensor([[1, 0, 0], [0, 1, 1], [1, 0, 0], [0, 0, 1]]).bool()


def arrays(layer):
    return {name: weight.numpy() for name, weight in layer.state_dict().items()}


def gradcheck(layer, call, *tensors):
    """`call(run, *tensors)`, checked for the tensors and for the layer's parameters."""
    names = [name for name, _ in layer.named_parameters()]

    def function(*given):
        weights = dict(zip(names, given[len(tensors) :], strict=True))

        def run(*args, **kwargs):
            return torch.func.functional_call(layer, weights, args, kwargs)

        return tuple(flat(call(run, *given[: len(tensors)])))

    return torch.autograd.gradcheck(function, (*tensors, *layer.parameters()), fast_mode=True)


@pytest.mark.parametrize("cell", CELLS, ids=repr)
def test_shipped_cells(cell):
    layer = Recurrent(cell, WIDTH, WIDTH, 2, direction="bidirectional", merge="sum").double()
    x = random(4, 3, WIDTH)
    results = layer(x, lengths=LENGTHS, reset=RESET)
    expected = oracles.run(
        layer.spec, arrays(layer), x.detach().numpy(), lengths=LENGTHS, reset=RESET.numpy()
    )
    assert isinstance(results[1], tuple) == (len(cell.states) > 1)
    assert_close(results, [torch.from_numpy(array) for array in flat(expected)])
    hx = [random(4, 3, WIDTH).exp() for _ in cell.states]
    assert gradcheck(layer, lambda run, x, *hx: run(x, hx, lengths=[4, 0, 3]), x, *hx)


def test_a_stock_cell_makes_the_stock_layer():
    stock, _ = twins("LSTM", 2, bidirectional=True, batch_first=True)
    torch.manual_seed(0)
    options = {"bidirectional": True, "batch_first": True, "dtype": torch.float64}
    ours = Recurrent(cells.LSTM(), WIDTH, WIDTH, 2, **options)
    assert list(ours.state_dict()) == list(stock.state_dict())
    assert_same_training(ours, stock, random(3, 5, WIDTH))


def test_declared_initial_values_of_parameters():
    layer = Recurrent(cells.LayerNormGRU(), 3, 4)
    assert layer.gain_hh_l0.eq(1).all() and layer.bias_hh_l0.eq(0).all()
    assert 0.4 < layer.weight_hh_l0.abs().max() <= 0.5
    assert repr(layer) == "Recurrent(LayerNormGRU(), 3, 4)"


def test_a_trained_layer_becomes_a_net():
    layer = Recurrent(cells.MinGRU(), WIDTH, WIDTH, batch_first=True).double()
    x = random(3, 5, WIDTH).detach()
    y, _ = recurra.Net(layer.spec, arrays(layer))(x.numpy())
    assert_close(layer(x)[0], torch.from_numpy(y))


def test_further_inputs():
    layer = Recurrent(augru, WIDTH, WIDTH, 2, batch_first=True).double()
    x, attention = random(3, 4, WIDTH), random(3, 4, 1)

    def padded(run, x, attention):
        return run(x, inputs={"attention": attention}, lengths=[2, 4, 3], reset=RESET.T)

    def pack(tensor):
        return pack_padded_sequence(tensor, [2, 4, 3], batch_first=True, enforce_sorted=False)

    assert gradcheck(layer, padded, x, attention)
    y, h = layer(pack(x), inputs={"attention": pack(attention)}, reset=pack(RESET.T))
    assert_close((pad_packed_sequence(y, batch_first=True)[0], h), padded(layer, x, attention))
    other = pack_padded_sequence(attention, [4, 3, 2], batch_first=True)
    for given, inputs, message in [
        (x, None, r"inputs must be a dict of \['attention'\]"),
        (x, {"attention": random(3, 4, 2)}, r"inputs\['attention'\] has shape"),
        (pack(x), {"attention": other}, "not packed with the lengths and order of input"),
    ]:
        with pytest.raises(ValueError, match=message):
            layer(given, inputs=inputs)


def test_every_state_at_every_step():
    stock, ours = twins("LSTM", 2, batch_first=True)
    x = random(3, 4, WIDTH)
    y, _, (hs, cs) = ours(x, all_states=True)
    for t in range(4):
        h, c = stock(x[:, : t + 1])[1]
        assert_close((hs[:, t], cs[:, t]), (h.transpose(0, 1), c.transpose(0, 1)))
    assert_close(y, hs[:, :, -1])
    assert ours(x[0], all_states=True)[2][1].shape == (4, 2, WIDTH)
    assert ours(x, lengths=LENGTHS, all_states=True)[2][1][1].eq(0).all()
    packed = pack_padded_sequence(x, [4, 4, 4], batch_first=True)
    assert_close(pad_packed_sequence(ours(packed, all_states=True)[2][1], True)[0], cs)
    assert gradcheck(ours, lambda run, x: run(x, lengths=LENGTHS, all_states=True), x)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies(clone):
    layer = Recurrent(augru, WIDTH, WIDTH).double()
    x, inputs = random(4, 3, WIDTH), {"attention": random(4, 3, 1)}
    before, other = layer(x, inputs=inputs), clone(layer)
    nn.init.zeros_(layer.weight_ih_l0)
    assert_close(other(x, inputs=inputs), before)


def test_cells_of_one_name_are_told_apart():
    def scaled(factor):
        return recurra.cell()(lambda p, x, h: h + factor * x)

    x = random(4, 3, WIDTH)
    for factor in 2, 3:
        y, _ = Recurrent(scaled(factor), WIDTH, WIDTH)(x)
        np.testing.assert_allclose(y.detach(), factor * x.detach().cumsum(0), rtol=1e-12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bidirectional": True, "direction": "reverse"}, "contradicts"),
        ({"layout": "packed"}, "pass a PackedSequence"),
        ({"zoneout": 2}, "zoneout must be a number from 0 to 1"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        Recurrent(cells.MinGRU(), 3, 4, **options)
