"""CUDA tensors on Recurra's kernels, end to end, with the emulator in the GPU's place."""

import copy
from functools import partial

import pytest
import torch
import torch.utils.checkpoint
from torch.nn.utils.rnn import pack_padded_sequence
from torch.overrides import TorchFunctionMode

from emulated_gpu import emulated_gpu, on_host
from recurra import cells
from recurra.backends.dispatch import gpu, record
from recurra.backends.interface import CannotRun
from recurra.torch import Recurrent, accelerate, explain
from recurra.torch.execution import operators, route
from torch_models import (
    WIDTH,
    RaggedModel,
    assert_close,
    assert_same_training,
    escaped,
    random_state,
    twins,
    with_gradients,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*plain PyTorch operations")
LENGTHS = torch.tensor([2, 4, 0])
RESET = torch.tensor([[1, 0, 0], [0, 1, 1], [1, 0, 0], [0, 0, 1]]).bool()


@pytest.fixture(autouse=True)
def launcher(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with emulated_gpu() as launcher:
        yield launcher


def random(*shape):
    return torch.randn(shape, requires_grad=True)


def forced(kind="GRU", *args, **options):
    stock, ours = twins(kind, *args, dtype=torch.float32, **options)
    return stock, accelerate(ours, backend="cuda")


def assert_as_plain_operations(layer, x, *more, **options):
    def run(layer):
        torch.manual_seed(1)
        return with_gradients(layer(x, **options), x, *more, layer)

    assert_close(run(layer), run(accelerate(copy.deepcopy(layer), backend="torch_ops")))


def test_tensors_that_have_escaped_from_a_transform():
    stock, ours = forced()
    x, seed = random(4, 3, WIDTH), torch.randn(4, 3, WIDTH)
    found = torch.autograd.grad(ours(escaped(x))[0], x, escaped(seed))
    assert_close(found, torch.autograd.grad(stock(x)[0], x, seed))


@pytest.mark.parametrize("form", ["padded", "unbatched", "packed", "no gradients"])
def test_a_stock_layer(form):
    stock, ours = forced(batch_first=True)
    x, hx = random(3, 4, WIDTH), random_state(stock, 3)
    if form == "unbatched":
        x, hx = x[0], hx[:, 0]
    if form == "packed":
        x = pack_padded_sequence(x, [2, 4, 1], batch_first=True, enforce_sorted=False)
    if form == "no gradients":
        with torch.no_grad():
            assert_close(ours(x, hx), stock(x, hx))
    else:
        assert_same_training(ours, stock, x, hx)


@pytest.mark.slow
def test_a_stack_of_two_directions_and_two_states():
    stock, ours = forced("projected", 2, bidirectional=True)
    assert_same_training(ours, stock, random(4, 3, WIDTH), random_state(stock, 3))


@pytest.mark.parametrize("lengths", [LENGTHS, LENGTHS.int(), on_host(LENGTHS.clone())])
def test_lengths_on_either_side_and_resets(lengths):
    x = random(4, 3, WIDTH)
    x.data[:, 2] = torch.nan
    assert_as_plain_operations(forced()[1], x, lengths=lengths, reset=RESET)


@pytest.mark.parametrize("lengths", [torch.tensor([5, 1, 1]), on_host(torch.tensor([-1, 1, 1]))])
def test_lengths_out_of_range(lengths):
    for backend in "cuda", "vendor", "torch_ops":
        with pytest.raises(
            (ValueError, RuntimeError), match=r"lengths must be between|lengths\[0\] is"
        ):
            accelerate(forced()[1], backend=backend)(random(4, 3, WIDTH), lengths=lengths)


@pytest.mark.slow
def test_masks_further_inputs_histories_and_a_short_output():
    options = {"input_dropout": 0.3, "zoneout": 0.3, "output_len": 2, "fill": 5.0}
    layer = Recurrent(cells.AUGRU(), WIDTH, WIDTH, backend="cuda", **options)
    attention = random(4, 3, 1)
    given = {"lengths": LENGTHS, "inputs": {"attention": attention}, "all_states": True}
    assert_as_plain_operations(layer, random(4, 3, WIDTH), attention, **given)


@pytest.mark.parametrize("shape", [(0, 3), (4, 0)])
def test_empty_input(shape):
    ours, x = forced()[1], random(*shape, WIDTH)
    hx = random_state(ours, shape[1])
    y, h = ours(x, hx)
    assert y.shape == (*shape, WIDTH) and h.equal(hx)
    assert torch.autograd.grad(h.sum(), hx)[0].eq(1).all()


def test_an_unused_output_and_a_broadcast_gradient():
    (stock, ours), x = forced(), random(4, 3, WIDTH)
    for k in 0, 1:
        assert_close(*(torch.autograd.grad(layer(x)[k].sum(), x) for layer in (ours, stock)))


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float16, 4e-3), pytest.param(torch.bfloat16, 3e-2, marks=pytest.mark.slow)],
)
def test_16_bit_tensors_and_autocast(dtype, tolerance):
    (stock, ours), x = forced(), random(4, 3, WIDTH)
    expected = with_gradients(stock(x), x, stock)
    with torch.autocast("cpu", dtype):
        cast = ours(x)
    narrow = copy.deepcopy(ours).to(dtype)
    assert all(
        a.equal(b) and a.dtype is dtype for a, b in zip(cast, narrow(x.to(dtype)), strict=True)
    )
    for found, right in zip(with_gradients(cast, x, ours), expected, strict=True):
        assert (found - right).norm() < 4 * tolerance * right.norm()


@pytest.mark.slow
@torch.no_grad()
def test_tf32_only_where_pytorch_allows_it():
    (stock, ours), x = forced(), random(4, 3, WIDTH)
    errors = []
    for torch.backends.cudnn.allow_tf32 in False, True:
        errors.append((ours(x)[0] - stock(x)[0]).abs().max())
    assert errors[0] < 1e-6 < 1e-5 < errors[1] < 3e-3


@pytest.mark.parametrize("lengths", [None, LENGTHS], ids=["fast path", "general route"])
@pytest.mark.parametrize(
    ("dtype", "cudnn", "matmul", "compute"),
    [
        (torch.float32, True, "ieee", "tf32"),
        (torch.float32, False, "tf32", "float32"),
        (torch.float16, True, "tf32", "float32"),
    ],
)
def test_large_products_have_cudnns_precision(
    dtype, cudnn, matmul, compute, lengths, launcher, monkeypatch, request
):
    settings = torch.backends.cuda.matmul
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", cudnn)
    request.addfinalizer(partial(setattr, settings, "fp32_precision", settings.fp32_precision))
    settings.fp32_precision = matmul
    layer, x = forced()[1].to(dtype), random(4, 3, WIDTH).to(dtype)
    with_gradients(layer(x, lengths=lengths), x, layer)
    assert launcher.cublas.products == [(compute, True)] * 4
    assert settings.fp32_precision == matmul and settings.allow_fp16_reduced_precision_reduction


@pytest.fixture
def only_the_fast_path(monkeypatch):
    monkeypatch.setattr(route, "run", None)


@pytest.mark.parametrize("batch_first", [False, True])
def test_calls_of_many_sizes_share_what_was_bound(batch_first, only_the_fast_path):
    stock, ours = forced(batch_first=batch_first)
    for steps, batch, given in (4, 3, True), (2, 3, False), (5, 4, True), (4, 3, False):
        x = random(*((batch, steps) if batch_first else (steps, batch)), WIDTH)
        assert_same_training(ours, stock, x, *[random_state(stock, batch)] * given)


def test_each_call_reads_the_weights_where_they_are_then(only_the_fast_path):
    (stock, ours), x = forced(), random(4, 3, WIDTH)
    for _ in range(2):
        assert_same_training(ours, stock, x)
        for theirs, mine in zip(stock.parameters(), ours.parameters(), strict=True):
            mine.data, theirs.data = mine.data * 0.5, theirs.data * 0.5


def test_unusual_tensors_leave_the_fast_path():
    (stock, ours), x = forced(), random(4, 3, WIDTH)
    ours.weight_hh_l0.data = ours.weight_hh_l0.data.T.contiguous().T
    assert_same_training(ours, stock, x)
    ours = accelerate(copy.deepcopy(stock), backend="cuda")
    assert_same_training(ours, stock, x, random(1, 3, 2 * WIDTH)[..., ::2])
    assert_close(ours(torch._neg_view(x)), stock(-x))
    with pytest.raises(ValueError, match=r"hx has shape \(1, 2, "):
        ours(x, random(1, 2, WIDTH))
    with pytest.raises(ValueError, match="input has shape"):
        ours(random(4, 3, WIDTH + 1))


def test_what_changes_between_forward_and_backward_is_checked_again():
    (stock, ours), x = forced(), random(4, 3, WIDTH)
    y, _ = torch.utils.checkpoint.checkpoint(ours, x, use_reentrant=False)
    assert_close(*(torch.autograd.grad(each.sum(), x) for each in (y, stock(x)[0])))
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: t, lambda t: t[:-1] if t.dim() == 1 and len(t) > 100 else t
    ):
        y, _ = ours(x)
    with pytest.raises(ValueError, match="the tape is"):
        y.sum().backward()
    y, _ = ours(x)
    ours.weight_hh_l0.data = torch.zeros(2, 2)
    with pytest.raises(ValueError, match="weight_hh_l0 has shape"):
        y.sum().backward()


class NothingIsReadBack(TorchFunctionMode):
    READS = frozenset(
        {"item", "tolist", "numpy", "cpu", "__int__", "__bool__", "__index__", "nonzero", "equal"}
    )

    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function.__name__ not in self.READS
        return function(*args, **(kwargs or {}))


def test_no_value_is_read_back():
    layer = Recurrent(cells.RNN(), WIDTH, WIDTH, input_dropout=0.5, backend="cuda")
    x = random(4, 3, WIDTH)
    with NothingIsReadBack():
        with_gradients(layer(x, lengths=LENGTHS, reset=RESET), x, layer)
        with pytest.raises(AssertionError):
            accelerate(layer, backend="torch_ops")(x, lengths=LENGTHS)


def test_compiled_and_transformed():
    model, x = RaggedModel(forced()[1]), random(4, 3, WIDTH)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_training(compiled, model, x, LENGTHS, retain_graph=False)
    gradient = torch.func.grad(lambda x: model(x, LENGTHS).sum())(x)
    assert_close(gradient, torch.autograd.grad(model(x, LENGTHS).sum(), x))


def test_a_graph_captured_for_the_cpu_does_not_slip_past_the_record():
    layer = forced()[1]
    operands = [random(4, 3, WIDTH), *layer.parameters()]
    with pytest.raises(ValueError, match="this graph was captured for cpu"):
        operators.forward(layer._describe(), False, False, operands, None, None, None, None, 0)


def test_auto_follows_the_record(monkeypatch, tmp_path):
    monkeypatch.setenv("RECURRA_CACHE_DIR", str(tmp_path))
    stock, ours = twins("GRU", dtype=torch.float32)
    x, own = random(4, 3, WIDTH), Recurrent(cells.MinGRU(), WIDTH, WIDTH)
    with pytest.warns(RuntimeWarning, match="plain PyTorch operations.*run `recurra gpu-check`"):
        (first,), (second,) = explain(ours, x), explain(own, x)
    assert (first.backend, second.backend) == ("vendor", "torch_ops")
    assert "have not passed" in first.others["cuda"]

    race = record.Race("GRU", "float32", True, False, 1, 4, WIDTH, 3, 2.0)
    record.write(gpu.record_path(0), "emulated", {"float32": [race]})
    with emulated_gpu():
        (explanation,) = explain(ours, x)
        assert (explanation.backend, explanation.algorithm) == ("cuda", "persistent_static")
        assert "not stepwise" in explanation.algorithm_reason
        firsts = [with_gradients(m(x), x, create_graph=True) for m in (ours, stock)]
        assert_close(*(with_gradients(first, x) for first in firsts))


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["standard", "persistent_dynamic"])
def test_a_forced_algorithm(algorithm):
    (stock, ours), x = forced(), random(4, 3, WIDTH)
    assert_same_training(accelerate(ours, algorithm=algorithm), stock, x)
    assert explain(ours, x)[0].algorithm == algorithm


def test_refusals():
    with pytest.raises(CannotRun, match="do not take float64"):
        forced()[1].double()(random(4, 3, WIDTH).double())
    wide = Recurrent(cells.RNN(), WIDTH, WIDTH, compute_dtype="float64", backend="cuda")
    with pytest.raises(CannotRun, match="compute in float32, not float64"):
        wide(random(4, 3, WIDTH))
    large = Recurrent(cells.LSTM(), 1, 1024, backend="cuda", algorithm="persistent_static")
    with pytest.raises(CannotRun, match=r"'persistent_static' does not fit layer 0 \(block: "):
        large(random(4, 3, 1))
    with pytest.raises(CannotRun, match="the data is on cpu"):
        forced()[1](on_host(random(4, 3, WIDTH)))
    ours, x = forced()[1], random(4, 3, WIDTH)
    ours.weight_hh_l0.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="weight_hh_l0 has no memory"):
        ours(x)
