"""`scan` with autograd's finer points, and under PyTorch's modes and transforms."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import recurra.torch
from real_steps import STEPS, ClippedGradient, FastSigmoidSpike
from recurra.torch import scan
from scan_oracle import assert_same, check, loop, normal, tensors_of

pytestmark = pytest.mark.usefixtures("float64", "scan_on_numpy")


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.exp())
        return y

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


class Swap(torch.autograd.Function):
    """Two outputs, an input that is no tensor, and a gradient that is to be summed."""

    @staticmethod
    def forward(ctx, a, scale, b):
        ctx.scale = scale
        return a + b, (a * scale)[:, :2]

    @staticmethod
    def backward(ctx, first, second):
        return first * second.sum(1, keepdim=True), None, first.abs() * ctx.scale


def clamped_without_autograd(h):
    h = h * 1
    with torch.no_grad():
        h.clamp_(-0.5, 0.5)
    return h


def clamped_through_data(h):
    h = h + 1
    h.data[:, 1:].clamp_(-0.5, 0.5)
    return h


def operand_that_is_then_changed(h):
    scale = torch.ones(3)
    first = h + scale
    scale *= 3
    return first * scale


def detached_and_then_joined(h):
    fresh = (h * 2).detach()
    fresh[:, 0] += h[:, 1]
    return fresh


def passed_through(h):
    return ClippedGradient.apply(h)[:, :1] * 5 + h * ClippedGradient.apply(ClippedGradient.apply(h))


BIAS = torch.tensor([0.1, 0.2, 0.3], dtype=torch.float64, requires_grad=True)
PARTS = [
    clamped_without_autograd,
    clamped_through_data,
    operand_that_is_then_changed,
    detached_and_then_joined,
    passed_through,
    lambda h: h.data * h,
    lambda h: h + (h.round() - h).detach(),
    lambda h: h * torch.no_grad()(lambda: h[:, :1] * BIAS)(),
    lambda h: BIAS.repeat(2, 1).add_(h),
    lambda h: Exp.apply(Exp.apply(-h * h)),
    lambda h: FastSigmoidSpike.apply(h, 2.0).mul_(3),
    lambda h: h * FastSigmoidSpike.apply(BIAS, 2.0),
    lambda h: torch.cat(Swap.apply(h, 1.5, BIAS), 1)[:, 2:],
    lambda h: Swap.apply(h, 1.5, BIAS * 2)[0],
    lambda h: checkpoint(torch.sin, h, use_reentrant=False),
    lambda h: torch.mul(h.detach(), 2, out=torch.empty(2, 3)) * h,
    lambda h: h + torch.vmap(torch.func.jacrev(lambda v: v.sin() * v.sum()))(h)[:, 0],
]


@pytest.mark.parametrize("part", PARTS)
def test_gradients_go_where_the_loop_sends_them(part):
    def step(h, x):
        h = torch.tanh(part(h + x))
        return h, h

    check(step, torch.zeros(2, 3), normal(4, 2, 3), [BIAS])


@pytest.mark.parametrize("unused", ["output", "carry"])
def test_an_unused_result_with_an_infinite_slope_adds_no_nan(unused):
    rate, rain = normal(3), normal(4, 2, 3)
    init, wet = (torch.zeros(2, 3), torch.zeros(2, 3)), torch.tensor([1.0, 0, 1])

    def step(carry, x):
        store = (carry[0] * rate + x).square() * wet
        total, flux = (store.sqrt(), x) if unused == "carry" else (x, store.sqrt())
        return (store.tanh(), carry[1] + total), (store, flux)

    got, expected = (
        torch.autograd.grad(run(step, init, rain)[1][0].sum(), [rate, rain]) for run in (scan, loop)
    )
    torch.testing.assert_close(got, expected)


def test_a_changed_number_in_a_custom_backward_takes_effect():
    h, xs = normal(2, 3), normal(4, 2, 3)
    for slope in 1.0, 25.0:
        check(lambda h, x: (FastSigmoidSpike.apply(h + x, slope), h), h, xs)  # noqa: B023


def custom_exp():
    return (lambda h, x: (Exp.apply(-h * x * x), h)), normal(2, 3).abs(), normal(4, 2, 3), []


@pytest.mark.parametrize(
    "make",
    [
        custom_exp,
        STEPS["stacked_cells_with_dropout"],
        STEPS["adaptive_spiking_neurons"],
        STEPS["greedy_decoder_with_attention"],
    ],
)
def test_second_derivatives(make):
    step, init, xs, parameters = make()
    wrt = [t for t in tensors_of([init, xs, parameters]) if t.requires_grad]

    @torch.enable_grad()
    def slopes(run):
        results = [r for r in tensors_of(run(step, init, xs)) if r.requires_grad]
        return torch.autograd.grad(sum(r.sin().sum() for r in results), wrt, create_graph=True)

    assert_same(lambda: slopes(scan), lambda: slopes(loop), wrt)


def test_second_derivatives_with_lengths():
    def run(h, xs):
        return scan(lambda h, x: ((h * x).sin(), h), h, xs, lengths=[1, 3], reverse=True)

    assert torch.autograd.gradgradcheck(run, (normal(2), normal(3, 2)), fast_mode=True)


@pytest.fixture
def gru():
    return STEPS["gru_cell_with_a_norm_and_a_head"]()


def test_a_vectorised_jacobian(gru):
    step, h, xs, _ = gru
    found = [
        torch.autograd.functional.jacobian(lambda h, f=f: f(step, h, xs)[1], h, vectorize=True)
        for f in (scan, loop)
    ]
    torch.testing.assert_close(*found)


def test_backward_twice_and_results_changed_in_place(gru):
    step, h, xs, _ = gru
    total = scan(step, h, xs, backend="cpu")[1].mul_(2).sum()
    first = torch.autograd.grad(total, h, retain_graph=True)
    torch.testing.assert_close(first, torch.autograd.grad(total, h))
    torch.testing.assert_close(first, torch.autograd.grad(2 * loop(step, h, xs)[1].sum(), h))


def test_a_weight_that_changes_before_the_backward_pass_is_an_error(gru):
    step, h, xs, parameters = gru
    _, ys = scan(step, h, xs)
    with torch.no_grad():
        parameters[0].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        ys.sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_inside_a_checkpoint(reentrant):
    weight, h, xs = normal(3, 3), normal(2, 3), normal(4, 2, 3)

    def run(scan, h):
        return scan(lambda h, x: ((h @ weight.exp() + x).sin(), h), h, xs)[1].sum()

    checkpoint(run, scan, h, use_reentrant=reentrant).backward()
    torch.testing.assert_close(weight.grad, torch.autograd.grad(run(loop, h), weight)[0])


@pytest.mark.parametrize("name", ["stacked_cells_with_dropout", "gaussian_world_model", "viterbi"])
def test_inference_mode(name):
    step, init, xs, _ = STEPS[name]()
    with torch.inference_mode():
        assert_same(lambda: scan(step, init, xs, backend="cpu"), lambda: loop(step, init, xs), [])


@pytest.mark.parametrize("switched", [False, True])
def test_our_own_layers_within_a_step(switched):
    kinds = nn if switched else recurra.torch
    cell, layer, h, xs = kinds.GRUCell(3, 3), kinds.GRU(3, 3), normal(2, 3), normal(4, 2, 3)

    def step(h, x):
        return cell(x, h), layer(x[None], h[None])[0]

    with recurra.torch.enable() if switched else torch.enable_grad():
        check(step, h, xs, [*cell.parameters(), *layer.parameters()])


@pytest.mark.filterwarnings("ignore:scan runs as a Python loop")
def test_autocast():
    torch.set_default_dtype(torch.float32)
    step, h, xs, parameters = STEPS["gru_cell_with_a_norm_and_a_head"]()
    with torch.autocast("cpu", torch.bfloat16):
        check(step, h, xs, parameters, backend="auto", tolerance=0)
        check(lambda h, x: (h.tanh() + x[:, :1], h), h, xs, tolerance=1e-5)


@pytest.mark.parametrize("transform", [torch.func.jacrev, torch.func.jacfwd, torch.vmap])
def test_function_transforms(transform):
    def run(scan):
        return transform(lambda h: scan(lambda h, x: ((h * x).sin(), h), h, torch.ones(3))[1])

    h = torch.randn(2)
    with pytest.warns(RuntimeWarning, match="tracer or a transform"):
        torch.testing.assert_close(run(scan)(h), run(loop)(h))


@pytest.mark.slow
@pytest.mark.filterwarnings("error:scan runs")
@pytest.mark.parametrize("fullgraph", [False, True])
def test_torch_compile(fullgraph, gru):
    step, h, xs, parameters = gru
    torch.compiler.reset()
    options = {"backend": "auto" if fullgraph else "cpu"}
    model = torch.compile(
        lambda: scan(step, h * 2, xs, **options)[1].sin(), backend="aot_eager", fullgraph=fullgraph
    )
    assert_same(model, lambda: loop(step, h * 2, xs)[1].sin(), [h, xs, parameters])
