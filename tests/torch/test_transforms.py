"""torch.func, against loops over the stock layer."""

import pytest
import torch
from torch import func

from torch_models import (
    WIDTH,
    Model,
    assert_close,
    flat,
    loss,
    random,
    random_state,
    twins,
    with_gradients,
)

KERNELS_ONLY = pytest.mark.filterwarnings("error:.*plain PyTorch operations")
SLOW_ROUTE = pytest.mark.filterwarnings("ignore:.*plain PyTorch operations")


def stacked(samples):
    return [torch.stack(each) for each in zip(*map(flat, samples), strict=True)]


def objective(layer):
    return lambda weights, x: loss(func.functional_call(layer, weights, x))


@KERNELS_ONLY
def test_grad_runs_on_the_kernels(unreported):
    stock, ours = twins("LSTM", 2)
    x = random(5, 3, WIDTH)
    weights, dx = func.grad(objective(ours), (0, 1))(dict(ours.named_parameters()), x)
    assert_close([dx, *weights.values()], with_gradients(stock(x), x, stock)[3:])


@pytest.mark.parametrize("rows", [(), (3,)])
def test_vmap_over_inputs(rows):
    stock, ours = twins("LSTM", 2)
    xs, hx = random(5, 4, *rows, WIDTH), random_state(stock, *rows)
    assert_close(
        with_gradients(func.vmap(ours, (1, None))(xs, hx), xs, hx, ours),
        with_gradients(stacked(stock(x, hx) for x in xs.unbind(1)), xs, hx, stock),
    )


def test_vmap_over_lengths_and_resets():
    _, ours = twins()
    x, lengths, resets = random(5, 3, WIDTH), torch.randint(6, (3, 4)), torch.rand(4, 5, 3) < 0.3

    def run(lengths, reset):
        return ours(x, lengths=lengths, reset=reset)

    assert_close(func.vmap(run, (1, 0))(lengths, resets), stacked(map(run, lengths.T, resets)))


def test_vmap_over_weights():
    stock, ours = twins()
    x, weights = random(5, 3, WIDTH), random(3, 4 * WIDTH, WIDTH)

    def run(layer):
        return lambda weight: func.functional_call(layer, {"weight_hh_l0": weight}, x)

    assert_close(
        with_gradients(func.vmap(run(ours))(weights), x, weights),
        with_gradients(stacked(map(run(stock), weights)), x, weights),
    )


@KERNELS_ONLY
def test_per_sample_gradients(unreported):
    stock, ours = twins("GRU")
    xs = random(4, 5, WIDTH)
    found = func.vmap(func.grad(objective(ours)), (None, 0))(dict(ours.named_parameters()), xs)
    assert_close(list(found.values()), stacked(with_gradients(stock(x), stock)[2:] for x in xs))


def test_grad_of_vmap():
    stock, ours = twins("GRU")
    xs = random(4, 5, WIDTH)
    found = func.grad(lambda xs: loss(func.vmap(ours)(xs)))(xs)
    assert_close(found, with_gradients([stock(x) for x in xs], xs)[-1])


@pytest.mark.parametrize("mode", [func.jacrev, pytest.param(func.jacfwd, marks=SLOW_ROUTE)])
def test_jacobians(mode):
    stock, ours = map(Model, twins())
    x = random(3, 2, WIDTH)
    assert_close(mode(ours)(x), torch.autograd.functional.jacobian(stock, x))


@SLOW_ROUTE
def test_hessians():
    stock, ours = (lambda x, layer=layer: loss(layer(x)) for layer in twins("GRU"))
    x = random(3, 1, WIDTH)
    expected = torch.autograd.functional.hessian(stock, x)
    assert_close(func.hessian(ours)(x), expected)
    assert_close(func.jacrev(func.grad(ours))(x), expected)
    assert_close(torch.autograd.functional.hessian(ours, x, vectorize=True), expected)


@SLOW_ROUTE
def test_functionalize():
    stock, ours = twins()
    x = random(3, 2, WIDTH)
    assert_close(func.functionalize(ours)(x), stock(x))


def test_hooks_on_saved_tensors():
    stock, ours = twins()
    x = random(5, 3, WIDTH)

    def scattered(tensor):
        return torch.stack([tensor, tensor], -1)[..., 0]

    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach(), scattered):
        results = ours(x)
    assert_close(with_gradients(results, x, ours), with_gradients(stock(x), x, stock))
