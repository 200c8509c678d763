"""Which calls go to PyTorch's bfloat16 products, on processors that are only described."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from levels import MATRIX_LEVELS
from recurra import Spec, cells
from recurra.backends.cpu.program import CpuProgram
from recurra.backends.dispatch import table
from recurra.backends.dispatch.request import Request, Rounding, Tensors
from recurra.stack import schedule
from recurra.torch import accelerate, enable, explain
from recurra.torch.execution import rounding
from recurra.torch.execution.stack import Stack
from torch_models import flat

LSTM, GRU = cells.LSTM(), cells.GRU()
AMX, ZEN_4, ARM = (Rounding("medium", True, name, "") for name in ("amx", "vdpbf16ps", "bfdot"))
MEDIUM = AMX._replace(casts=False)


@pytest.mark.parametrize(
    ("allowed", "cell", "sizes", "expected"),
    [
        (AMX, LSTM, (32, 64, 96, 64), "vendor"),
        (AMX, LSTM, (1024, 1024, 25, 32), "vendor"),
        (AMX, LSTM, (1024, 1024, 160, 4), "cpu"),
        (AMX, LSTM, (16, 32, 500, 32), "cpu"),
        (AMX, LSTM, (32, 64, 2, 64), "cpu"),
        (AMX, GRU, (40, 128, 100, 32), "cpu"),
        (AMX, GRU, (512, 512, 25, 64), "vendor"),
        (AMX, cells.LSTM(proj_size=64), (128, 128, 100, 32), "cpu"),
        (AMX, cells.LayerNormLSTM(), (512, 512, 25, 64), "cpu"),
        (AMX._replace(stock=""), LSTM, (256, 256, 50, 32), "cpu"),
        (AMX._replace(ours="amx"), LSTM, (256, 256, 50, 32), "cpu"),
        (AMX._replace(ours="amx"), LSTM, (512, 512, 1, 32), "vendor"),
        (AMX._replace(ours="vdpbf16ps"), LSTM, (256, 256, 50, 32), "vendor"),
        (ZEN_4, LSTM, (256, 256, 50, 32), "vendor"),
        (ZEN_4, LSTM, (32, 64, 96, 64), "cpu"),
        (ARM, LSTM, (256, 256, 50, 32), "cpu"),
        (ARM, GRU, (512, 512, 25, 64), "vendor"),
        (MEDIUM, LSTM, (512, 512, 25, 64), "cpu"),
        (MEDIUM, GRU, (512, 512, 25, 64), "vendor"),
        (MEDIUM._replace(precision="high"), GRU, (512, 512, 25, 64), "cpu"),
        (ZEN_4._replace(casts=False), GRU, (512, 512, 25, 64), "cpu"),
        (None, LSTM, (512, 512, 25, 64), "cpu"),
    ],
)
def test_the_rule(allowed, cell, sizes, expected):
    spec = Spec(cell, *sizes[:2])
    tensors = Tensors(spec, "float32", rounding=allowed)
    request = Request(schedule.inference(spec), size=sizes[2:], tensors=tensors)
    assert table.decide(request).backend == expected
    assert table.decide(request._replace(backend="cpu")).backend == "cpu"


@pytest.fixture
def amx(monkeypatch):
    """PyTorch's GRU and cells take bfloat16 on any processor, so they can really run."""
    monkeypatch.setattr(rounding, "_INSTRUCTION", "amx")
    monkeypatch.setattr(rounding, "_stock", lambda: "amx")
    monkeypatch.setattr(rounding, "_ours", lambda: "")


@contextlib.contextmanager
def precision(name):
    torch.set_float32_matmul_precision(name)
    try:
        yield
    finally:
        torch.backends.mkldnn.matmul.fp32_precision = "none"
        torch.backends.cuda.matmul.fp32_precision = "none"


WAYS = {
    "autocast": (torch.float32, lambda: torch.autocast("cpu", torch.bfloat16), torch.bfloat16),
    "module": (torch.bfloat16, contextlib.nullcontext, torch.bfloat16),
    "medium": (torch.float32, lambda: precision("medium"), torch.float32),
}


def explained(model, x):
    results = []
    (explanation,) = explain(lambda: results.extend(flat(model(x))))
    return explanation, results


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", ["padded", "packed", "cell"])
@torch.no_grad()
def test_a_large_call_is_stocks_own(amx, kind, way):
    dtype, manager, result_dtype = WAYS[way]
    stock = (nn.LSTMCell if kind == "cell" else nn.GRU)(256, 256, dtype=dtype)
    x = torch.randn(2, 32, 256, dtype=dtype)
    x = {"padded": x, "packed": pack_padded_sequence(x, [2] * 32), "cell": x[0]}[kind]
    ours = accelerate(copy.deepcopy(stock))
    with manager():
        expected = flat(stock(x))
        explanation, results = explained(ours, x)
        assert explanation.backend == "vendor"
        if kind != "cell" or way == "autocast":  # a large cell is PyTorch's on any processor
            assert "(amx)" in explanation.backend_reason
        for got in results, flat(ours(x)):
            torch.testing.assert_close(got, [t.to(result_dtype) for t in expected], rtol=0, atol=0)
        if kind != "cell":
            with enable():
                explanation, results = explained(stock, x)
            assert explanation.backend == "vendor"
            torch.testing.assert_close(results, expected, rtol=0, atol=0)


def test_gradients_come_through_stocks_autocast(amx):
    stock, x = nn.GRU(256, 256), torch.randn(2, 24, 256)
    gradients = []
    for layer in stock, accelerate(copy.deepcopy(stock)):
        with torch.autocast("cpu", torch.bfloat16):
            total = layer(x)[0].float().sum()
        gradients.append(torch.autograd.grad(total, list(layer.parameters())))
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.slow
def test_a_compiled_graph_casts_stocks_operands(amx):
    stock, x = nn.GRU(256, 256), torch.randn(2, 24, 256)
    ours = torch.compile(accelerate(copy.deepcopy(stock)), backend="aot_eager", fullgraph=True)
    with torch.autocast("cpu", torch.bfloat16):
        y = ours(x)[0]
    expected = stock.bfloat16()(x.bfloat16())[0]
    torch.testing.assert_close(y, expected, rtol=0, atol=0)
    got, want = (
        torch.autograd.grad(r.sum(), list(m.parameters()))
        for r, m in ((y, ours), (expected, stock))
    )
    torch.testing.assert_close([each.bfloat16() for each in got], list(want))


@torch.no_grad()
def test_other_calls_stay(amx):
    layer, x = accelerate(nn.GRU(256, 256)), torch.randn(2, 32, 256)
    assert explained(layer, x)[0].backend == "cpu"
    with torch.autocast("cpu", torch.float16):
        assert explained(layer, x)[0].backend == "cpu"
    with torch.autocast("cpu", torch.bfloat16):
        assert explained(layer, x[:, :4])[0].backend == "cpu"
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
            assert explained(layer, x)[0].backend == "cpu"


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("accelerated", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_our_own_products_serve_each_way_in(monkeypatch, way, accelerated):
    """On AMX or its twins. An input just above 1 cancels against 1 only if it is rounded."""
    monkeypatch.setattr(rounding, "_INSTRUCTION", "amx")
    monkeypatch.setattr(rounding, "_ours", lambda: "amx")
    programs = []

    def program(_, schedule):
        programs.append(schedule.matmul_precision)
        return CpuProgram(schedule, MATRIX_LEVELS["amx"])

    monkeypatch.setattr(Stack, "program", program)
    dtype, manager, result_dtype = WAYS[way]
    layer = nn.RNN(16, 16, nonlinearity="relu", bias=False, dtype=dtype)
    with torch.no_grad():
        layer.weight_hh_l0.zero_()
        layer.weight_ih_l0.zero_()[:, :2] = torch.tensor([1.0, -1.0])
        x = torch.ones(5, 8, 16)
        x[..., 0] += 2.0**-10
        x[..., 0, 0] = 3
    with manager(), contextlib.nullcontext() if accelerated else enable():
        y, _ = (accelerate(layer) if accelerated else layer)(x.to(dtype))
    y.sum().backward()
    assert y.dtype is result_dtype and set(programs) == {"medium"}
    assert (y[:, 0] == 2).all() and not y[:, 1:].any()
    assert (layer.weight_ih_l0.grad[:, 0] == 15).all()
