"""The inputs on which other libraries fail their users."""

import concurrent.futures

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import recurra.torch
from platforms import needs_posix
from processes import run_python
from recurra.backends import dispatch
from recurra.backends.cpu import abi, plan
from recurra.backends.cpu.runtime.launch import Launch
from torch_models import (
    WIDTH,
    assert_close,
    assert_same_training,
    flat,
    random,
    random_state,
    twins,
    with_gradients,
)

KINDS = pytest.mark.parametrize("kind", ["LSTM", "GRU"])


def rows_alone(stock, x, hx, lengths):
    """Each row through the stock layer by itself."""
    outputs, finals = [], []
    for row, length in enumerate(lengths):
        state = [each[:, row] for each in flat(hx)]
        y = x.new_zeros(0, WIDTH * (1 + stock.bidirectional))
        if length:
            y, *state = flat(stock(x[:length, row], state if len(state) > 1 else state[0]))
        outputs.append(nn.functional.pad(y, (0, 0, 0, len(x) - length)))
        finals.append(state)
    return [torch.stack(each, 1) for each in (outputs, *zip(*finals, strict=True))]


@KINDS
@pytest.mark.parametrize("lengths", [[0, 5, 3], [2, 3, 1], [0, 0, 0]])
@pytest.mark.parametrize("padding", [1.0, float("nan"), float("inf")])
def test_lengths_whatever_is_in_the_padding(kind, lengths, padding):
    stock, ours = twins(kind, 2, bidirectional=True)
    x, hx = random(5, 3, WIDTH), random_state(stock, 3)
    x.data[torch.arange(5)[:, None] >= torch.tensor(lengths)] = padding
    assert_close(
        with_gradients(ours(x, hx, lengths=lengths), x, hx, ours),
        with_gradients(rows_alone(stock, x, hx, lengths), x, hx, stock),
    )


@KINDS
@pytest.mark.parametrize(("steps", "batch"), [(0, 3), (5, 0), (0, 0)])
def test_no_steps_or_no_rows(kind, steps, batch):
    _, ours = twins(kind, 2)
    x, hx = random(steps, batch, WIDTH), random_state(ours, batch)
    assert_close(with_gradients(ours(x, hx), x, hx, ours), with_gradients((x * 1, hx), x, hx, ours))


@KINDS
def test_a_nan_stays_in_its_row_until_a_reset(kind):
    _, ours = twins(kind)
    x, reset = random(6, 3, WIDTH).detach(), torch.zeros(6, 3, dtype=torch.bool)
    x[1, 2, 0], reset[4, 2] = float("nan"), True
    expected = torch.zeros(6, 3, WIDTH, dtype=torch.bool)
    expected[1:4, 2] = True
    assert ours(x, reset=reset)[0].isnan().equal(expected)


def test_subnormals_are_flushed_inside_the_kernels_only():
    layer = recurra.torch.RNN(WIDTH, WIDTH, nonlinearity="relu", bias=False)
    layer.weight_hh_l0.data = torch.eye(WIDTH) / 2
    h = random(1, 1, WIDTH, dtype=torch.float32).abs()
    y, last = layer(torch.zeros(140, 1, WIDTH), h)
    (gradient,) = torch.autograd.grad(last.sum(), h)
    tiny = torch.finfo(torch.float32).tiny
    assert not ((y > 0) & (y < tiny)).any() and gradient.eq(0).all()
    assert torch.tensor(tiny) / 4 > 0


def test_padding_takes_no_tape():
    _, ours = twins()
    x = random(400, 8, WIDTH)
    packed = pack_padded_sequence(x, [400] * 7 + [399])
    results = ours(x)[0], ours(packed)[0].data, ours(x, lengths=[400] + [1] * 7)[0]
    full, one_shorter, ragged = (y.grad_fn.saved_tensors[0].numel() for y in results)
    assert 7 * ragged < one_shorter < full


def test_tiny_and_huge_inputs():
    stock, ours = twins("GRU", dtype=torch.float32, bias=False)
    stock, x = stock.double(), random(5, 3, WIDTH, dtype=torch.float32)
    for scale in 1e-6, 1e30:
        expected = stock(scale * x.double())[0]
        assert (ours(scale * x)[0] - expected).abs().max() < 2e-6 * expected.abs().max()


@KINDS
@pytest.mark.parametrize(("leading", "rows"), [((5, 3), (2,)), ((5, 3), (4,)), ((5,), (1,))])
@pytest.mark.parametrize("grad", [False, True])
def test_a_state_with_the_wrong_rows(kind, leading, rows, grad):
    _, ours = twins(kind)
    with torch.set_grad_enabled(grad), pytest.raises(RuntimeError) as caught:
        ours(random(*leading, WIDTH), random_state(ours, *rows))
    assert str((1, *rows, WIDTH)) in str(caught.value)
    assert str((*leading, WIDTH)) in str(caught.value)


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("rows", [2, 4])
def test_a_state_with_the_wrong_rows_for_packed_input(is_sorted, rows):
    _, ours = twins()
    x = pack_padded_sequence(random(5, 3, WIDTH), [5, 2, 2], enforce_sorted=is_sorted)
    with pytest.raises(RuntimeError, match=rf"\(1, {rows}, 6\); expected \(1, 3, 6\)"):
        ours(x, random_state(ours, rows))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"lengths": [5, 7, 3]}, ValueError, r"lengths\[1\] is 7; expected 0 to 5"),
        ({"lengths": [5, 3, -1]}, ValueError, r"lengths\[2\] is -1"),
        ({"lengths": [5, 3]}, ValueError, r"lengths has shape \(2,\); expected \(3,\)"),
        ({"lengths": [5.0, 3, 1]}, TypeError, "lengths has dtype torch.float32"),
        ({"reset": torch.zeros(5, 3)}, TypeError, "reset has dtype torch.float32"),
        ({"reset": torch.zeros(3, 5).bool()}, ValueError, r"reset has shape \(3, 5\)"),
        ({"reset": torch.zeros(5, 3, device="meta").bool()}, ValueError, "reset has device meta"),
        ({"hx": torch.zeros(1, 3, WIDTH)}, ValueError, "hx must be a tuple of 2 tensors"),
        ({"hx": (None, None)}, TypeError, "hx must hold tensors"),
        ({"input": torch.zeros(5, 3, 7)}, RuntimeError, r"input has shape \(5, 3, 7\)"),
        ({"input": torch.zeros(WIDTH)}, ValueError, r"input has shape \(6,\)"),
        ({"input": torch.zeros(5, 3, WIDTH).long()}, ValueError, "torch.int64"),
        ({"input": torch.zeros(5, 3, WIDTH).numpy()}, TypeError, "got ndarray"),
        ({"input": torch.zeros(5, 3, WIDTH).double().to_sparse()}, TypeError, "(?i)sparse"),
    ],
)
@pytest.mark.parametrize("grad", [False, True])
def test_bad_arguments(arguments, error, message, grad):
    _, ours = twins()
    with torch.set_grad_enabled(grad), pytest.raises(error, match=message):
        ours(**{"input": random(5, 3, WIDTH)} | arguments)


def test_a_request_too_large_for_memory():
    _, ours = twins()
    with pytest.raises(MemoryError, match="GiB"):
        ours(random(1, 1, WIDTH).expand(10**7, 10**6, WIDTH))


def test_a_weight_replaced_before_the_backward():
    _, ours = twins()
    y = ours(random(5, 3, WIDTH))[0]
    ours.weight_hh_l0.data = torch.zeros(2, 2, dtype=torch.float64)
    with pytest.raises(RuntimeError, match=r"weight_hh_l0 has shape \(2, 2\)"):
        y.sum().backward()


@pytest.mark.parametrize("grad", [False, True])
def test_a_weight_whose_memory_was_freed(grad):
    _, ours = twins()
    ours.weight_hh_l0.untyped_storage().resize_(0)
    with (
        torch.set_grad_enabled(grad),
        pytest.raises(RuntimeError, match="weight_hh_l0 has no memory"),
    ):
        ours(random(5, 3, WIDTH))


def test_lengths_and_resets_may_be_reused_before_the_backward():
    _, ours = twins()
    x, lengths, reset = random(5, 3, WIDTH), torch.tensor([5, 2, 4]), torch.rand(5, 3) < 0.4
    results = ours(x, lengths=lengths, reset=reset)
    before = with_gradients(results, x, ours)
    lengths //= 2
    reset.logical_not_()
    assert_close(with_gradients(results, x, ours), before)


@needs_posix
def test_fork_after_a_run_on_two_threads():
    run_python("""
import os, signal, numpy, torch, recurra.torch
torch.set_num_threads(2)
layer, x = recurra.torch.GRU(64, 64), torch.randn(50, 64, 64)
def run():
    y = layer(x)[0]
    return [t.detach().numpy() for t in (y, *torch.autograd.grad(y, layer.weight_hh_l0, x))]
expected = run()
if not (child := os.fork()):
    signal.alarm(30)
    os._exit(not all(map(numpy.array_equal, run(), expected)))
assert os.waitpid(child, 0)[1] == 0
""")


def test_one_layer_called_from_four_threads(two_threads):
    stock, ours = twins()
    xs = [random(60 + k, 16, WIDTH) for k in range(16)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda x: with_gradients(ours(x), x, ours), xs))
    assert_close(found, [with_gradients(stock(x), x, stock) for x in xs])


def test_new_sizes_compile_nothing():
    _, ours = twins()
    with_gradients(ours(random(2, 2, WIDTH)), ours)
    before = dispatch._program.cache_info().misses
    for steps in range(1, 30):
        with_gradients(ours(random(steps, 1 + steps % 7, WIDTH)), ours)
    assert dispatch._program.cache_info().misses == before


def test_seventy_thousand_steps():
    stock, ours = twins(dtype=torch.float32)
    x = random(70_000, 1, WIDTH, dtype=torch.float32)
    assert_close(with_gradients(ours(x), x), with_gradients(stock(x), x))


@KINDS
def test_backward_in_eval_mode(kind):
    stock, ours = twins(kind, 2, dropout=0.5)
    assert_same_training(ours.eval(), stock.eval(), random(5, 3, WIDTH))


@KINDS
@pytest.mark.parametrize("batch_first", [False, True])
def test_in_place_relu_on_the_results(kind, batch_first):
    stock, ours = twins(kind, batch_first=batch_first)
    x = random(5, 3, WIDTH)
    assert_close(
        with_gradients([result.relu_() for result in flat(ours(x))], x, ours),
        with_gradients([result.relu() for result in flat(stock(x))], x, stock),
    )


@KINDS
def test_weights_changed_through_data(kind):
    stock, ours = twins(kind)
    x = random(5, 3, WIDTH)
    for _ in range(2):
        with torch.no_grad():
            assert_close(ours(x), stock(x))
        assert_same_training(ours, stock, x)
        for layer in stock, ours:
            layer.weight_hh_l0.data.mul_(2)


def test_weight_drop():
    stock, ours = twins()
    x, raw = random(5, 3, WIDTH), random(4 * WIDTH, WIDTH)
    del stock._parameters["weight_hh_l0"], ours._parameters["weight_hh_l0"]
    for _ in range(2):
        stock.weight_hh_l0 = ours.weight_hh_l0 = nn.functional.dropout(raw, 0.5)
        assert_close(with_gradients(ours(x), raw), with_gradients(stock(x), raw))


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "tanh"])
@pytest.mark.parametrize("given", [torch.float32, torch.bfloat16])
def test_autocast(kind, given):
    stock, ours = twins(kind, dtype=torch.float32)
    x = random(5, 3, WIDTH, dtype=given)
    with torch.autocast("cpu", torch.bfloat16):
        results = flat(ours(x))
        ours(x, tuple(results[1:]))  # the state is taken back as it came
    expected = [each.bfloat16() for each in flat(stock(x.float()))]
    torch.testing.assert_close(results, expected)
    assert_close(
        torch.autograd.grad(results[0].sum(), list(ours.parameters())),
        torch.autograd.grad(expected[0].sum(), list(stock.parameters())),
    )


def test_autocast_leaves_float64_alone():
    stock, ours = twins()
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_training(ours, stock, random(5, 3, WIDTH))


def test_a_call_in_pieces_packs_its_weights_once(monkeypatch):
    monkeypatch.setattr(plan, "_WORK_PER_RETURN", 50_000)
    headers = []

    def recorded(self, lengths, pieces=Launch.pieces):
        headers.extend(found := list(pieces(self, lengths)))
        return found

    monkeypatch.setattr(Launch, "pieces", recorded)
    (stock, ours), x = twins("GRU", 2, bidirectional=True), random(41, 7, WIDTH)
    assert_close(ours(x), stock(x))
    packs = [
        np.frombuffer(header, np.int64)[abi.Call.fields.index("packs")] for header, _ in headers
    ]
    assert sum(packs) == 2 < len(packs)
