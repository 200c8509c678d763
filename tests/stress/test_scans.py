"""`recurra.torch.scan` under threads, `fork` and Ctrl-C, and at large sizes."""

import pytest

from platforms import needs_linux
from processes import run_python

pytestmark = needs_linux

PRELUDE = """
import os, resource, signal, sys, threading, time, warnings, torch
from recurra.torch import scan
from scan_oracle import loop
torch.set_num_threads(1)
"""


@pytest.mark.slow
def test_threads_share_one_step_and_children_are_forked_meanwhile():
    code = """
cell, xs, done = torch.nn.GRUCell(8, 16), torch.randn(9, 3, 8), []

def trained(run):
    ys = run(lambda h, x: (cell(x, h), h), torch.zeros(3, 16), xs)[1]
    return ys, torch.autograd.grad(ys.sum(), cell.weight_hh)

def work():
    for _ in range(20):
        torch.testing.assert_close(trained(scan), expected, rtol=1e-4, atol=1e-4)
    done.append(True)

expected, threads = trained(loop), [threading.Thread(target=work) for _ in range(4)]
warnings.simplefilter("error", RuntimeWarning)
sys.setswitchinterval(1e-5)
for thread in threads:
    thread.start()
with torch.no_grad():  # PyTorch's own backward pass does not survive a fork beside threads
    for _ in range(3):
        if not (child := os.fork()):
            signal.alarm(120)
            ys = scan(lambda h, x: (cell(x, h), h), torch.zeros(3, 16), xs)[1]
            os._exit(not ys.allclose(expected[0], atol=1e-5))
        assert os.waitpid(child, 0)[1] == 0
for thread in threads:
    thread.join()
assert len(done) == 4
"""
    run_python(PRELUDE + code)


def test_a_long_call_is_interrupted_and_an_endless_one_is_refused():
    code = """
import pytest
w, h = torch.randn(256, 256) / 32, torch.ones(2, 256)
step = lambda h, _: ((h @ w + 1).tanh(), None)
expected = scan(step, h, steps=9, backend="cpu")[0]
signal.signal(signal.SIGPROF, signal.default_int_handler)
signal.setitimer(signal.ITIMER_PROF, 0.1)
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 10,) * 2)
with pytest.raises(KeyboardInterrupt):
    scan(step, h, steps=10**8, backend="cpu")
with pytest.raises(MemoryError, match="1,125,899,906,842,624 steps"):
    scan(step, h, steps=2**50, backend="cpu")
assert scan(step, h, steps=9, backend="cpu")[0].equal(expected)
"""
    run_python(PRELUDE + code)


@pytest.mark.slow
def test_training_4096_steps_of_a_large_state_takes_under_500_mib():
    code = """
def step(s, x):
    q, k, v = x
    s = 0.9 * s + k[..., None] * (v - torch.einsum("bhk,bhkv->bhv", k, s))[..., None, :]
    return s, torch.einsum("bhk,bhkv->bhv", q, s)

def peak_after(steps):
    xs = [(0.05 * torch.randn(steps, 1, 8, 128)).requires_grad_() for _ in "qkv"]
    scan(step, torch.zeros(1, 8, 128, 128), xs, backend="cpu")[1].sum().backward()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

before = peak_after(4)
assert peak_after(4096) - before < 500 << 10
"""
    run_python(PRELUDE + code)
