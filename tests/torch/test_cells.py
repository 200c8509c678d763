"""The Cell modules against torch.nn's, on whichever kernels they choose."""

import copy
import itertools
import logging

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import recurra.torch
from recurra.torch import cells
from torch_models import WIDTH, Model, assert_close, assert_same_training, flat, random

KINDS = {
    "LSTM": (nn.LSTMCell, {}),
    "GRU": (nn.GRUCell, {}),
    "tanh": (nn.RNNCell, {}),
    "relu": (nn.RNNCell, {"nonlinearity": "relu", "bias": False}),
}


def twins(kind, dtype=torch.float64):
    stock = KINDS[kind][0](WIDTH, WIDTH, dtype=dtype, **KINDS[kind][1])
    return stock, recurra.torch.accelerate(copy.deepcopy(stock))


def random_state(kind, *rows):
    return (random(*rows, WIDTH), random(*rows, WIDTH)) if kind == "LSTM" else random(*rows, WIDTH)


def ran(module, *arguments):
    return [each.backend for each in recurra.torch.explain(module, *arguments)]


@pytest.fixture
def declined(caplog, unreported):
    caplog.set_level(logging.INFO, "recurra")
    return lambda: [message for message in caplog.messages if "PyTorch's own" in message]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rows", [(), (0,), (3,), (8000,)])
@pytest.mark.parametrize("given", [False, True])
def test_one_step(kind, rows, given):
    stock, ours = twins(kind)
    x, hx = random(*rows, WIDTH), random_state(kind, *rows) if given else None
    assert_same_training(ours, stock, x, hx)  # through our checks, to PyTorch's kernels
    with torch.no_grad():
        assert_close(ours(x, hx), stock(x, hx))
    recurra.torch.accelerate(ours, backend="cpu")
    assert ran(ours, x, hx) == ["cpu"]
    assert_same_training(ours, stock, x, hx)


@pytest.mark.parametrize(("kind", "rows"), [("LSTM", 1), ("GRU", 100), ("relu", 8000)])
@torch.no_grad()
def test_our_kernels_run_and_read_the_current_weights(kind, rows, declined):
    stock, ours = twins(kind)
    got = expected = None
    for x in random(4, WIDTH, rows).transpose(1, 2):
        got, expected = ours(x, got), stock(x, expected)
        for cell in stock, ours:
            cell.weight_hh.data.mul_(2)
    assert_close(got, expected)
    assert not declined()


def test_each_use_of_pytorchs_kernels_is_logged_once(declined):
    for _ in range(2):
        recurra.torch.GRUCell(4, 4)(torch.ones(4))
        with torch.no_grad():
            recurra.torch.RNNCell(4, 4)(torch.ones(4))
            recurra.torch.LSTMCell(256, 256)(torch.ones(64, 256))
    for message, reason in zip(declined(), ["gradients", "plain RNN", "many rows"], strict=True):
        assert reason in message


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(("rows", "state_rows"), [((3,), (2,)), ((), (1,)), ((1,), ())])
def test_a_state_of_the_wrong_shape(kind, grad, rows, state_rows):
    with torch.set_grad_enabled(grad), pytest.raises(RuntimeError) as caught:
        twins(kind)[1](random(*rows, WIDTH), random_state(kind, *state_rows))
    assert str((*rows, WIDTH)) in str(caught.value)
    assert str((*state_rows, WIDTH)) in str(caught.value)


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "tanh"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("mode", ["no_grad", "grad", "autocast", "trace"])
def test_no_wrong_shape_reaches_any_kernel(kind, mode, monkeypatch):
    """PyTorch's LSTM cell crashes on an unbatched input with batched states."""
    monkeypatch.setattr(cells, "_OPERATORS", {})
    monkeypatch.setattr(type(cell := twins(kind)[1]), "_stock_forward", None)
    shapes = [(), (3,), (WIDTH,), (3, 3), (3, WIDTH), (WIDTH, WIDTH), (1, 3, WIDTH)]
    managers = {"no_grad": torch.no_grad, "autocast": lambda: torch.autocast("cpu")}
    for x, h in itertools.product(shapes, shapes):
        if x != h or x[-1:] != (WIDTH,) or len(x) > 2:
            arguments = random(*x), (random(*h),) * 2 if kind == "LSTM" else random(*h)
            with (
                managers.get(mode, torch.enable_grad)(),
                pytest.raises(RuntimeError, match="shape"),
            ):
                torch.jit.trace(cell, arguments) if mode == "trace" else cell(*arguments)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("change", ["no units", "wider", "bias_ih", "bias_hh", "shadowed"])
def test_irregular_cells(change, grad, autocast):
    cell, x = nn.GRUCell(WIDTH, WIDTH * (change != "no units")), torch.randn(3, WIDTH)
    if change == "wider":
        cell.weight_ih, x = nn.Parameter(torch.randn(3 * WIDTH, 9)), torch.randn(3, 9)
    elif change == "shadowed":
        vars(cell)["weight_ih"] = torch.zeros(3 * WIDTH, WIDTH)
    elif "bias" in change:
        setattr(cell, change, None)
    expected = cell(x)
    with torch.set_grad_enabled(grad), torch.autocast("cpu", enabled=autocast):
        found = recurra.torch.accelerate(cell)(x).detach_()
    torch.testing.assert_close(found, expected.to(found.dtype))


@pytest.mark.parametrize(
    "weight", [torch.ones(2, 2).double(), torch.ones(18, 6), torch.ones(18, 5).double()]
)
@torch.no_grad()
def test_a_wrong_weight_never_reaches_native_code(weight):
    _, ours = twins("GRU")
    ours.weight_hh.data = weight
    with pytest.raises(RuntimeError):
        ours(random(3, WIDTH))


@torch.no_grad()
def test_a_parametrization_is_evaluated_once_a_call():
    stock, _ = twins("tanh")
    ours = recurra.torch.accelerate(copy.deepcopy(parametrizations.weight_norm(stock, "weight_hh")))
    calls, x = [], random(WIDTH)
    ours.parametrizations.weight_hh.register_forward_hook(lambda *_: calls.append(1))
    assert_close(ours(x), stock(x))
    assert len(calls) == 1


@pytest.mark.parametrize("kind", ["LSTM", "tanh"])
def test_autocast_follows_the_rule_of_the_layers(kind):
    stock, ours = twins(kind, torch.float32)
    x = torch.randn(3, WIDTH)
    with torch.autocast("cpu", torch.bfloat16):
        results = flat(ours(x))
    torch.testing.assert_close(results, [each.bfloat16() for each in flat(stock(x))])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("kind", ["LSTM", "relu"])
@pytest.mark.parametrize("grad", [False, True])
def test_graphs_and_transforms(kind, grad):
    stock, ours = map(Model, twins(kind))
    x, other = random(2, 3, WIDTH).detach()
    torch.compiler.reset()
    with torch.set_grad_enabled(grad):
        for captured in [
            torch.jit.script(ours),
            torch.jit.trace(ours, other),
            torch.fx.symbolic_trace(ours),
            torch.compile(ours, fullgraph=True, backend="eager"),
            torch.export.export(ours, (other,)).module(),
            lambda x: torch.vmap(ours)(x[None])[0],
        ]:
            assert_close(captured(x), stock(x))
