"""Forcing a back end and an algorithm, and `explain`."""

import copy
import pickle

import pytest
import torch
from torch import nn

import recurra.torch
from recurra import cells
from recurra.backends.interface import CannotRun
from recurra.torch import Recurrent, accelerate, explain, restore
from torch_models import WIDTH, Model, assert_close, assert_same_training, random, twins

X = torch.randn(5, 3, WIDTH, dtype=torch.float64)


def ran(model, *arguments, **options):
    return [(each.backend, each.algorithm) for each in explain(model, *arguments, **options)]


@pytest.mark.parametrize(
    ("backend", "algorithm"),
    [
        ("cpu", "standard"),
        ("cpu", "persistent_static"),
        ("cpu", "persistent_dynamic"),
        ("reference", "standard"),
        ("torch_ops", "standard"),
        ("vendor", "auto"),
    ],
)
def test_what_is_forced_runs_and_gives_the_same_results(backend, algorithm, two_threads):
    stock, ours = twins("GRU")
    accelerate(ours, backend=backend, algorithm=algorithm)
    assert_same_training(ours, stock, random(5, 3, WIDTH))
    assert ran(ours, X) == [(backend, algorithm)]
    with torch.no_grad():
        assert_close(ours(X), stock(X))
        assert ran(ours, X) == [(backend, algorithm)]


@pytest.mark.parametrize(
    ("backend", "node"), [("cpu", "Recurra"), ("vendor", "Stack"), ("torch_ops", "Cat")]
)
def test_autograd_bears_out_the_explanation(backend, node):
    layer = recurra.torch.GRU(WIDTH, WIDTH, backend=backend).double()
    assert type(layer(X)[0].grad_fn).__name__.startswith(node)


def test_explain_lists_each_call_of_a_model():
    layer, cell = recurra.torch.RNN(WIDTH, WIDTH).double(), recurra.torch.GRUCell(WIDTH, WIDTH)

    def model(x, *, last):
        return cell.double()(layer(x)[0][last])

    first, second = explain(model, X, last=-1)
    assert (first.backend, first.backend_reason) == ("cpu", "the data is on the CPU")
    assert list(first.others) == ["cuda", "vendor", "torch_ops", "reference"]
    assert "not cuda: the data is on cpu" in str(first).splitlines()
    assert second.backend == "vendor" and "one step with gradients" in second.backend_reason
    with torch.no_grad():
        assert ran(model, X, last=0) == [("cpu", "standard")] * 2
    assert explain(nn.GRU(WIDTH, WIDTH).double(), X) == []


def test_every_way_to_force():
    cell = accelerate(nn.GRUCell(WIDTH, WIDTH).double(), backend="reference")
    assert_same_training(cell, restore(copy.deepcopy(cell)), random(3, WIDTH))
    own = Recurrent(cells.MinGRU(), WIDTH, WIDTH, backend="reference").double()
    assert repr(own) == "Recurrent(MinGRU(), 6, 6, backend='reference')"
    layer = recurra.torch.GRU(WIDTH, WIDTH, backend="reference").double()
    assert repr(layer) == "GRU(6, 6, backend='reference')"
    functional = X, X[:1], list(layer.parameters()), True, 1, 0.0, False, False, False
    assert ran(recurra.torch.gru, *functional, backend="reference") == [("reference", "standard")]
    for module, x in (cell, X[0]), (own, X), (layer, X):
        kept = accelerate(pickle.loads(pickle.dumps(module)))
        assert ran(kept, x) == [("reference", "standard")]
        assert ran(accelerate(kept, backend="auto"), x) != [("reference", "standard")]
    assert ran(accelerate(restore(layer)), X) == [("cpu", "standard")]


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "cuda"}, "the cuda back end cannot run this"),
        ({"backend": "vendor", "algorithm": "standard"}, "'standard' cannot be forced on it"),
        ({"backend": "torch_ops", "algorithm": "persistent_static"}, "cannot be forced on it"),
        ({"backend": "cpu", "device": "meta"}, "the data is on meta"),
        ({"algorithm": "persistent_static", "device": "meta"}, "no back end can run this"),
        ({"backend": "cpu", "dtype": torch.complex64}, "no kernels for complex numbers"),
    ],
)
def test_a_forced_choice_that_cannot_run_is_an_error(options, message, gradients):
    layer = recurra.torch.RNN(WIDTH, WIDTH, **options)
    with torch.set_grad_enabled(gradients), pytest.raises(CannotRun, match=message):
        layer(X.to(layer.weight_ih_l0))


def test_forced_kernels_give_no_second_derivative():
    x = random(5, 3, WIDTH)
    y, _ = accelerate(twins("GRU")[1], backend="cpu")(x)
    (gradient,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    with pytest.raises(CannotRun, match="a second derivative was asked for"):
        gradient.sum().backward()


@pytest.mark.parametrize("options", [{"backend": "gpu"}, {"algorithm": "block"}, {"backend": 0}])
def test_unknown_names(options):
    stock = nn.GRU(3, 4)
    for make in (
        lambda: recurra.torch.GRU(3, 4, **options),
        lambda: Recurrent(cells.GRU(), 3, 4, **options),
        lambda: accelerate(stock, **options),
    ):
        with pytest.raises(ValueError, match="must be one of 'auto'"):
            make()
    assert type(stock) is nn.GRU


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_captured_graph_keeps_the_choice_or_is_refused():
    stock, ours = map(Model, twins("GRU"))
    accelerate(ours, backend="reference")
    graph = torch.export.export(ours, (X,), strict=True)
    assert "cpu reference auto" in str(graph.graph)
    assert_close(graph.module()(X), stock(X))
    for model in ours, accelerate(Model(nn.GRUCell(3, 4)), backend="reference"):
        with pytest.raises(RuntimeError, match="cannot express backend='reference'"):
            torch.jit.script(model)
