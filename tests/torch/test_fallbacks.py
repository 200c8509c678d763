"""The routes that do not use our kernels give the kernels' results, and say that they are taken."""

import logging

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence

import recurra
from own_cells import readout
from recurra import cells, math
from recurra.graph.nodes import ordered
from recurra.graph.operations import Op
from recurra.stack.spec import noisy_trace
from recurra.torch import Recurrent, accelerate
from torch_models import (
    STOCK,
    WIDTH,
    assert_close,
    flat,
    loss,
    random,
    random_state,
    twins,
    with_gradients,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*plain PyTorch operations")
RESET = torch.tensor([[1, 0, 0], [0, 1, 1], [1, 0, 0], [0, 0, 1]]).bool()


@recurra.cell()
def everything(p, x, h):
    """Uses each operation, and gives NaN on the zeros that padding would be."""
    a, b = (p.linear("ih", x / math.sqrt((x * x).sum()), 2) + p.linear("hh", h, 2)).split(2)
    low, high = math.minimum(a, b), math.maximum(a, -b)
    curved = math.log(math.exp(a) + 1) * math.log1p(abs(b)) - math.expm1(math.sigmoid(low))
    mixed = math.where(a < b, curved, high) + (a <= 0) * p.vector("v") + (low == a)
    mixed = mixed + math.sin(a) * math.cos(b) + math.erf(a) * math.atan(b) + math.floor(3 * b)
    return math.tanh(math.concat(*mixed.split(2)[::-1]))


def test_the_cell_above_uses_every_operation():
    trace = noisy_trace(recurra.Spec(everything, WIDTH, WIDTH), 0, False)
    assert {node.op for node in ordered(trace.roots)} >= {op for op in Op if op.is_elementwise}


@pytest.mark.parametrize(
    ("cell", "options"),
    [
        (everything, {"direction": "reverse"}),
        (readout, {}),
        (cells.SLSTM(), {"bidirectional": True, "merge": "sum"}),
        (cells.MinGRU(), {"bidirectional": True, "num_layers": 2, "dropout": 0.3, "zoneout": 0.3}),
        (cells.RNN(), {"input_dropout": 0.3, "recurrent_dropout": 0.3}),
    ],
    ids=lambda value: repr(value) if isinstance(value, recurra.Cell) else "",
)
@pytest.mark.parametrize("form", ["plain", "ragged", "packed", "empty"])
def test_plain_operations(cell, options, form):
    layer = Recurrent(cell, WIDTH, WIDTH, **options).double()
    x, arguments = random(0 if form == "empty" else 4, 3, WIDTH), {"all_states": True}
    given = x
    if form == "ragged":
        arguments |= {"lengths": [4, 0, 3], "reset": RESET}
        x.data[:, 1] = float("nan")
    if form == "packed":
        given, arguments["reset"] = (pack_padded_sequence(t, [4, 2, 1]) for t in (x, RESET))

    def run():
        torch.manual_seed(1)
        return with_gradients(layer(given, **arguments), x, layer)

    expected = run()
    accelerate(layer, backend="torch_ops")
    assert_close(run(), expected)


@pytest.mark.parametrize("kind", STOCK)
@pytest.mark.parametrize("form", ["plain", "ragged", "packed"])
def test_pytorchs_own_kernels(kind, form, unreported, caplog):
    _, layer = twins(kind, 2, bidirectional=kind == "projected")
    x, hx = random(4, 3, WIDTH), random_state(layer, 3) if form == "ragged" else None
    given = pack_padded_sequence(x, [2, 4, 1], enforce_sorted=False) if form == "packed" else x
    lengths = [2, 0, 3] if form == "ragged" else None

    def run():
        return with_gradients(layer(given, hx, lengths=lengths), x, hx, layer)

    expected = run()
    accelerate(layer, backend="vendor")
    with caplog.at_level(logging.INFO, "recurra"):
        assert_close(run(), expected)
    assert "runs on PyTorch's own kernels: it was asked for" in caplog.text


def test_another_device(unreported, caplog):
    layer, x = recurra.torch.GRU(3, 4, device="meta"), torch.empty(5, 2, 3, device="meta")
    with caplog.at_level(logging.INFO, "recurra"):
        assert layer(x)[0].shape == (5, 2, 4)
    assert "runs on PyTorch's own kernels: there are no kernels for meta" in caplog.text
    with pytest.warns(RuntimeWarning, match="plain PyTorch operations.*do not take reset"):
        y, _ = layer(x, reset=torch.empty(5, 2, dtype=torch.bool, device="meta"))
    assert y.is_meta and y.shape == (5, 2, 4)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize("masks", [False, True])
def test_second_derivatives_match_pytorchs(kind, masks, unreported, caplog):
    """A rate so small drops nothing, but PyTorch's own operator cannot replay our masks."""
    stock, ours = twins(kind, 2, bidirectional=True)
    ours.input_dropout = 1e-30 * masks
    x, hx = random(4, 3, WIDTH), random_state(stock, 3)

    def penalised(layer):
        packed = pack_padded_sequence(x, [2, 4, 1], enforce_sorted=False)
        first = with_gradients(layer(packed, hx), x, hx, layer, create_graph=True)
        return with_gradients(first, x, hx, layer)

    with caplog.at_level(logging.INFO, "recurra"):
        assert_close(penalised(ours), penalised(stock))
    route = "plain PyTorch operations: a second" if masks else "own kernels: its gradients are"
    assert route in caplog.text


def test_a_gradient_penalty_with_a_weight_that_also_makes_the_input():
    x = random(4, 3, 3 * WIDTH)

    def penalised(layer):
        y, _ = layer(x @ layer.weight_ih_l0)
        firsts = torch.autograd.grad(loss(y), [x, layer.weight_ih_l0], create_graph=True)
        return with_gradients(firsts, x, layer)

    assert_close(*map(penalised, twins("GRU")))


def test_third_derivatives():
    x = random(3, 2, WIDTH)

    def third(layer):
        value = flat(layer(x))
        for _ in range(3):
            value = torch.autograd.grad(loss(value), x, create_graph=True)
        return value

    assert_close(*map(third, twins("tanh")))


def test_gradcheck_in_every_mode():
    layer, x = Recurrent(cells.LayerNormLSTM(), WIDTH, WIDTH).double(), random(4, 3, WIDTH)

    def function(x, weight):
        options = {"lengths": [4, 0, 3], "reset": RESET}
        return tuple(flat(torch.func.functional_call(layer, {"weight_hh_l0": weight}, x, options)))

    tensors, modes = (x, layer.weight_hh_l0), {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(function, tensors, check_forward_ad=True, **modes)
    assert torch.autograd.gradgradcheck(function, tensors, check_fwd_over_rev=True, **modes)
