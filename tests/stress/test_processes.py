"""Processes that race on one cache, fork or spawn under load, and end in the middle of a call."""

import multiprocessing

import pytest

from platforms import needs_posix
from processes import run_python

pytestmark = needs_posix

RACE = """
import logging, multiprocessing, sys, nets, recurra
from recurra.jit import cache, compiler

class Fatal(logging.Handler):
    def emit(self, record):
        raise AssertionError(record.getMessage())

def compile_and_run(number):
    net = nets.random_net(nets.SHIPPED["rnn"], "cpu", 3, 3)
    nets.run_checked(net, nets.random_input(net, 4, 2))

def write_and_read(number):
    for turn in range(300):
        key = f"{(turn * 7 + number) % 23:064x}"
        data = key.encode() * 2000
        if (found := cache.read(key)) is None:
            cache.write(key, data)
        assert found in (None, data)

def racer(number):
    start.wait()
    globals()[sys.argv[1]](number)

logging.getLogger("recurra").addHandler(Fatal(logging.WARNING))
context = multiprocessing.get_context("fork")
start = context.Barrier(8)
racers = [context.Process(target=racer, args=(k,)) for k in range(8)]
for method in "start", "join":
    for one in racers:
        getattr(one, method)()
assert [one.exitcode for one in racers] == [0] * 8
"""

# Threads that keep the pool, the tracer and the compiler at work.
LOAD = """
import itertools, os, signal, sys, threading, time, nets, recurra
recurra.set_num_threads(2)
spec = recurra.Spec(nets.SHIPPED["lstm"], 47, 257)
rounds = {}

def keep(work):
    def loop():
        for rounds[work] in itertools.count():
            work(rounds[work])
    threading.Thread(target=loop, daemon=True).start()

def compiling(turn):
    nets.random_net(nets.SHIPPED["rnn"], "cpu", 5, 300 + turn % 100)

def running():
    net = recurra.Net(spec, nets.random_weights(spec))
    x, stream = nets.random_input(net, 20, 16), net.stream(16)
    keep(lambda _: (net(x), stream.step(x[0])))
    while not any(rounds.values()):
        time.sleep(0.01)
    return net, x

def await_llvm():
    while "recurra-compiler" not in [thread.name for thread in threading.enumerate()]:
        time.sleep(0.001)
"""


def test_eight_processes_race_on_an_empty_cache(tmp_path):
    run_python(RACE, "compile_and_run", RECURRA_CACHE_DIR=str(tmp_path))
    assert [path.suffix for path in tmp_path.iterdir()] == [".kernel"] * 2  # and the runtime


def test_eight_processes_evict_each_others_files(tmp_path):
    run_python(RACE, "write_and_read", RECURRA_CACHE_DIR=str(tmp_path), RECURRA_CACHE_MIB="1")
    files = list(tmp_path.iterdir())
    assert {path.suffix for path in files} == {".kernel"}
    assert len(files) <= 8 + 7  # each racer may add one that the others did not count


def test_a_fork_while_another_thread_imports_llvm():
    code = """
keep(compiling)
while "llvmlite.binding" not in sys.modules:
    time.sleep(0.001)
if not (child := os.fork()):
    signal.alarm(300)
    compiling(50)
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
"""
    run_python(LOAD + code, RECURRA_CACHE_MIB="0")


@pytest.mark.parametrize(
    ("method", "children"),
    [
        ("fork", 3),
        pytest.param("fork", 10, marks=pytest.mark.slow),
        pytest.param("spawn", 2, marks=pytest.mark.slow),
    ],
)
def test_children_start_under_load(method, children):
    assert method in multiprocessing.get_all_start_methods()
    code = f"""
import multiprocessing
net, x = running()
expected = net(x)
keep(compiling)
for _ in range({children}):
    with multiprocessing.get_context("{method}").Pool(1) as pool:
        nets.assert_same_bits(pool.apply_async(net, (x,)).get(300), expected)
nets.assert_same_bits(net(x), expected)
"""
    run_python(LOAD + code)


@pytest.mark.parametrize("ending", ["pass", "sys.exit()", "os._exit(0)"])
def test_exit_while_calls_run(ending):
    code = f"""
import numpy as np
net, x = running()
keep(lambda _: net(np.broadcast_to(x[0], (2000, 16, 47))))
keep(lambda _: recurra.train.forward(spec, net.weights, x))
time.sleep(0.5)
{ending}
"""
    assert "Traceback" not in run_python(LOAD + code).stderr


def test_exit_waits_for_llvm_and_later_handlers_can_still_compile():
    code = """
import atexit
def last():
    compiling(60)
    print("compiled")
atexit.register(last)
"""
    finaliser = """
import os, sys
from recurra.jit import worker
class Witness:  # LLVM must not be at work while its globals are destroyed
    def __del__(self, owned=worker._lock._is_owned, write=os.write):
        write(1, b"locked" if owned() else b"free")
sys.modules["witness"] = Witness()
"""
    code += LOAD + finaliser + "keep(compiling); await_llvm()"
    assert run_python(code, RECURRA_CACHE_MIB="0").stdout == "compiled\nlocked"
