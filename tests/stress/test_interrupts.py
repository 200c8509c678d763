"""Ctrl-C in each kind of long call."""

import signal
import subprocess
import sys

import pytest

from platforms import needs_posix
from processes import run_python

pytestmark = needs_posix

# The signal comes after some CPU time, so a busy machine does not make it come too early.
PRELUDE = """
import dataclasses, resource, signal, time, numpy as np, nets, recurra
from recurra import train
signal.signal(signal.SIGPROF, signal.default_int_handler)
recurra.set_num_threads(2)

def interrupt(call, seconds=0.05):
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        call()
    except KeyboardInterrupt:
        return
    raise AssertionError("the call ran to its end")
"""


def test_inference_of_every_kind():
    code = """
spec = recurra.Spec(nets.SHIPPED["lstm"], 11, 64, output_len=1)
kinds = [(None, "standard"), (None, "persistent_static"), (None, "persistent_dynamic")]
for weight_dtype, algorithm in *kinds, ("float16", "auto"), ("int8", "auto"):
    own = dataclasses.replace(spec, weight_dtype=weight_dtype)
    net = recurra.Net(own, nets.random_weights(spec), algorithm=algorithm)
    expected = net(x := nets.random_input(net, 3, 2))
    endless, stream = np.broadcast_to(x[0], (1 << 50, 2, 11)), net.stream(2)
    stream.step(x)
    interrupt(lambda: net(endless))
    interrupt(lambda: stream.step(endless))
    nets.assert_same_bits((net(x), stream.state), (expected, expected[1]))
"""
    run_python(PRELUDE + code)


def test_a_forced_team_that_does_little_but_wait():
    code = """
recurra.set_num_threads(256)
spec = recurra.Spec(nets.SHIPPED["lstm"], 11, 64, output_len=1)
net = recurra.Net(spec, nets.random_weights(spec), algorithm="persistent_static")
net(x := nets.random_input(net, 1, 1))
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 10,) * 2)
interrupt(lambda: net(np.broadcast_to(x, (1 << 50, 1, 11))))
"""
    run_python(PRELUDE + code)


@pytest.mark.slow
@pytest.mark.parametrize("recompute", [None, 500])
def test_each_step_of_training_is_cut_short_and_can_be_taken_again(recompute):
    code = f"""
spec = recurra.Spec(nets.SHIPPED["rnn"], 1024, 1024)
weights, x = nets.random_weights(spec), np.broadcast_to(np.float32(0.1), (1000, 8, 1024))
y, dx = np.zeros((2, *x.shape), np.float32)
def forward(steps, **options):
    return train.forward(spec, weights, x[:steps], recompute={recompute}, **options)[2]
warm = forward(9)
warm.backward_data(x[:9]), warm.backward_weights()

buffer = np.ones(train.tape_size(spec, 1000, 8, recompute={recompute}), np.float32)
interrupt(lambda: forward(1000, out=y, buffer=buffer), 0.1)
assert not y[-1].any()
tape = forward(1000, buffer=buffer)
expected = tape.backward_data(x).x, *tape.backward_weights().values()
interrupt(lambda: tape.backward_data(x, out=(dx, None, None)))
assert not dx[0].any()
try:
    tape.backward_weights()
    raise AssertionError("half a backward run was taken for a whole one")
except RuntimeError:
    again = tape.backward_data(x).x
if not {recompute}:  # otherwise it has next to nothing to do
    interrupt(tape.backward_weights)
nets.assert_same_bits((again, *tape.backward_weights().values()), expected)
"""
    run_python(PRELUDE + code)


COMPILE = """
import os, signal, threading, time, numpy as np, recurra
signal.signal(signal.SIGINT, signal.default_int_handler)

@recurra.cell()
def long(p, x, h):
    for _ in range(150):
        h = recurra.math.tanh(h + x)
    return h

def llvm_at_work():
    return "recurra-compiler" in [thread.name for thread in threading.enumerate()]

def interrupt():
    while not llvm_at_work():
        time.sleep(0.001)
    os.kill(os.getpid(), signal.SIGINT)

recurra.Net(recurra.Spec(recurra.cells.IndRNN(), 1, 1, bias="none"),
            {"weight_ih_l0": [[1.0]], "weight_hh_l0": [1.0]})  # compiles the runtime
while llvm_at_work():
    time.sleep(0.001)
threading.Thread(target=interrupt, daemon=True).start()
try:
    recurra.Net(recurra.Spec(long, 40, 40), {})
except KeyboardInterrupt:
    print("midway" if llvm_at_work() else "too late", flush=True)
"""


def test_a_compile_is_interrupted_and_the_next_one_works():
    code = """
    net = recurra.Net(recurra.Spec(long, 1, 1), {})
    assert abs(net([[1.0]])[0].item() - 0.96118) < 1e-5  # h = tanh(h + 1)
"""
    assert run_python(COMPILE + code, RECURRA_CACHE_MIB="0").stdout == "midway\n"


def test_a_script_that_is_interrupted_in_a_compile_dies_by_the_signal(monkeypatch):
    monkeypatch.setenv("RECURRA_CACHE_MIB", "0")
    done = subprocess.run([sys.executable, "-c", COMPILE + "    raise"], capture_output=True)
    assert (done.stdout, done.returncode) == (b"midway\n", -signal.SIGINT)
