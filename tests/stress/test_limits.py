"""Each stated limit, from just inside and from far outside, under a cap on memory and CPU time."""

import pytest

from platforms import needs_linux
from processes import run_python

pytestmark = needs_linux

CAPPED = """
import resource, sys, numpy as np, nets, pytest, recurra
from recurra import Net, Spec, cells, train
from recurra.base import limits
from recurra.math import tanh

resource.setrlimit(resource.RLIMIT_AS, (3 << 30,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60,) * 2)
limits.system.memory_limit = lambda: 3 << 30
recurra.set_num_threads(1)
HUGE, LSTM = 1 << 50, cells.LSTM()

def ones(*shape, dtype=np.float32):
    return np.broadcast_to(np.ones(1, dtype), shape)

def lstm(backend="cpu", layers=1, **options):
    return nets.random_net(LSTM, backend, num_layers=layers, **options)

def trained(net, x, **options):
    y, _, tape = train.forward(net.spec, net.weights, x, **options)
    return y, tape.backward_data(y).x, tape.backward_weights()

def repeated(count, function):
    @recurra.cell()
    def cell(p, x, h):
        value = h + x
        for _ in range(count):
            value = function(value, h)
        return value
    return cell

def refused(error, words, call):
    with pytest.raises(error, match=words):
        call()
"""


def test_sizes_past_a_limit_are_refused():
    code = """
for over in 1, HUGE:
    for words, call in {
        "input_size .* 1048576": lambda: Spec(LSTM, limits.MAX_SIZE + over, 1),
        "hidden_size .* 1048576": lambda: Spec(LSTM, 1, limits.MAX_SIZE + over),
        "proj_size .* 1048576": lambda: cells.LSTM(proj_size=limits.MAX_SIZE + over),
        "num_layers .* 1024": lambda: Spec(LSTM, 1, 1, limits.MAX_LAYERS + over),
        "threads .* 256": lambda: recurra.set_num_threads(limits.MAX_THREADS + over),
        "output_len": lambda: Spec(LSTM, 1, 1, output_len=(1 << 40) + over),
        "batch": lambda: lstm().stream((1 << 40) + over),
        "steps": lambda: lstm().workspace_size((1 << 63) - 1 + over, 1),
    }.items():
        refused(ValueError, words, call)
for count in limits.MAX_NODES, 20 * limits.MAX_NODES:
    refused(recurra.TraceError, "2048", lambda: Spec(repeated(count, lambda v, h: v * h), 4, 4))
deep = cells.RNN(), "cpu", (1 << 14) + 1, 1
refused(ValueError, "16384", lambda: nets.random_net(*deep, weight_dtype="int8"))
"""
    run_python(CAPPED + code)


def test_what_cannot_fit_in_memory_is_refused_before_it_is_allocated():
    code = """
largest = Spec(LSTM, limits.MAX_SIZE, limits.MAX_SIZE, limits.MAX_LAYERS)
weights = {name: ones(*one.shape) for name, one in largest.parameters.items()}
net, short, packed = lstm(), lstm(layers=2, output_len=1), lstm(layout="packed")
for huge in 1 << 29, HUGE:
    for what, call in [
        ("the weights", lambda: Net(largest, weights)),
        ("the weights", lambda: train.initial_weights(largest)),
        ("the output", lambda: net(ones(huge, 1, 11))),
        ("the output", lambda: net(ones(1, huge, 11))),
        ("the output", lambda: net.stream().step(ones(huge, 1, 11))),
        ("the output", lambda: net(recurra.SeqData(ones(huge, 1, 1, 11)))),
        ("the state", lambda: net(ones(0, huge, 11))),
        ("the state", lambda: net.stream(1 << 40)),
        ("a copy of x", lambda: net(ones(huge, 1, 11, dtype=np.float16))),
        ("a layer's output", lambda: short(ones(huge, 1, 11))),
        ("lengths", lambda: net(ones(1, huge, 11), lengths=ones(huge, dtype=np.int32))),
        ("packed steps", lambda: packed(ones(huge, 11), lengths=[huge])),
        ("the tape", lambda: trained(net, ones(huge, 1, 11))),
        ("the tape", lambda: trained(net, ones(huge, 1, 11), recompute=4)),
    ]:
        refused(MemoryError, f"{what}.* needs .* but this machine has 3.0 GiB", call)
nets.run_checked(net, nets.random_input(net, 3, 2))
"""
    run_python(CAPPED + code)


def test_any_number_of_steps_of_no_rows_takes_no_time():
    code = """
x = ones(HUGE, 0, 11)
for backend in "cpu", "reference":
    net = lstm(backend, 2)
    assert net(x)[0].shape == net.stream(0).step(x).shape == x.shape
    for recompute in None, 4:
        y, dx, gradients = trained(net, x, backend=backend, recompute=recompute)
        assert y.shape == dx.shape == x.shape
        assert not any(gradient.any() for gradient in gradients.values())
"""
    run_python(CAPPED + code)


INSIDE = {
    "widest input": """
net = nets.random_net(cells.RNN(), "cpu", limits.MAX_SIZE, 1, dtype="float64")
nets.run_checked(net, nets.random_input(net, 3, 2))
""",
    "widest state": """
net = nets.random_net(cells.IndRNN(), "cpu", 1, limits.MAX_SIZE)
nets.run_checked(net, nets.random_input(net, 3, 2))
""",
    "most layers": """
net = lstm(layers=limits.MAX_LAYERS)
x = nets.random_input(net, 2, 2)
y, _, gradients = trained(net, x)
nets.assert_close(y, nets.run_checked(net, x)[0])
nets.assert_close(*(g["weight_hh_l1023"] for g in (gradients, trained(net, x, recompute=1)[2])))
""",
    "most operations": """
net = nets.random_net(repeated(limits.MAX_NODES - 3, lambda v, h: tanh(v)), "cpu", 1, 1)
x, h = nets.random_input(net, 2, 1), 0.0
for frame, y in zip(x, net(x)[0], strict=True):
    h += frame.item()
    for _ in range(limits.MAX_NODES - 3):
        h = np.tanh(h)
    assert abs(y.item() - h) < 1e-5
""",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", INSIDE)
def test_just_inside_a_limit(name):
    run_python(CAPPED + INSIDE[name])
