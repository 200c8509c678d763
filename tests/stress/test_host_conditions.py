"""Calls that interrupt each other, exit handlers, a host's threads, and no executable memory."""

import itertools
import sys
from unittest import mock

import numpy as np
import pytest

import recurra
from gradients import assert_all_close, random_problem
from nets import SHIPPED, assert_same_bits, random_input, random_net
from platforms import needs_linux
from processes import run_python
from recurra.backends.cpu.runtime.process import runtime


@pytest.mark.parametrize("recompute", [None, 8])
def test_a_call_between_any_two_native_calls_spoils_nothing(recompute):
    spec = recurra.Spec(recurra.cells.GRU(), 48, 48, 2, dtype="float64")
    outer, inner = random_problem(spec, 16, 30), random_problem(spec, 20, 24)
    native = runtime().run

    def interrupted(*arguments):
        for own in False, True, False:
            with mock.patch.object(runtime(), "run", native):
                native(*arguments) if own else inner.gradients("cpu", recompute=recompute)

    with mock.patch("recurra.base.threads.current", recurra.base.threads.Threads(2)):
        expected = outer.gradients("cpu", recompute=recompute)
        with mock.patch.object(runtime(), "run", interrupted):
            assert_all_close(outer.gradients("cpu", recompute=recompute), expected, tolerance=0)


CHANGES = {
    "chunk": lambda stream, x: stream.step(x),
    "reset": lambda stream, x: stream.reset([1]),
    "assign": lambda stream, x: setattr(stream, "state", (x[:1], x[1:2])),
    "reorder": lambda stream, x: stream.reorder([1, 0]),
    "grow": lambda stream, x: stream.reorder([1, 0, 1]),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_ctrl_c_at_any_line_leaves_a_stream_in_its_old_or_its_new_state(change):
    net = random_net(SHIPPED["lstm"], "cpu", 11, 11)
    x, start = random_input(net, 3, 2), net.stream(2)
    start.step(x)
    change(changed := start.__copy__(), x)
    outcomes = [np.stack(stream.state).tobytes() for stream in (start, changed)]
    for count in itertools.count():
        stream, lines, before = start.__copy__(), itertools.count(), sys.gettrace()

        def interrupt(frame, event, _, lines=lines, count=count):
            if frame.f_code.co_filename.endswith("stream.py") and next(lines) == count:
                raise KeyboardInterrupt
            return interrupt

        sys.settrace(interrupt)
        try:
            change(stream, x)
            break
        except KeyboardInterrupt:
            assert np.stack(stream.state).tobytes() in outcomes
        finally:
            sys.settrace(before)
    assert count > 3
    assert_same_bits(stream.state, changed.state)


def test_an_exit_handler_may_wait_for_a_thread_that_compiles(tmp_path):
    code = """
        import atexit, faulthandler, threading
        exiting = threading.Event()
        atexit.register(lambda: (exiting.set(), thread.join()))
        from recurra.backends.cpu import hardware
        from recurra.jit import compiler

        def work():
            exiting.wait()
            print(bool(compiler.compile_object("", hardware.host().target)))

        (thread := threading.Thread(target=work, daemon=True)).start()
        faulthandler.dump_traceback_later(60, exit=True)
    """
    assert run_python(code).stdout == "True\n"


@needs_linux
@pytest.mark.slow
def test_steady_loops_make_no_thread_and_a_layers_memory_goes_with_it():
    code = """
        import os, torch, recurra.torch
        from recurra.base import memory

        layer, big = recurra.torch.GRU(37, 171), torch.zeros(1 << 20)
        for count in 2, 8, 32:
            torch.set_num_threads(count)
            seen = []
            for batch in 1, 1, 2, 4, 1:
                with torch.no_grad():
                    layer(torch.ones(20, batch, 37))
                big.add_(1)
                seen.append(set(os.listdir("/proc/self/task")))
            assert set.union(*seen) == seen[0], count

        torch.set_num_threads(1)
        layer = recurra.torch.GRU(37, 513)
        layer(torch.ones(60, 8, 37))
        def kept():
            return max(map(len, [*memory.scratch.idle.values(), *memory.buffers.idle.values(), ""]))
        assert kept() > 1 << 20
        del layer
        assert kept() <= 1 << 20
    """
    run_python(code, OMP_WAIT_POLICY="passive")


NO_EXECUTABLE_MEMORY = """
import ctypes, sys
if ctypes.CDLL(None).prctl(65, 1, 0, 0, 0):  # PR_SET_MDWE, as systemd's MemoryDenyWriteExecute
    sys.exit(print("unsupported"))
import numpy as np, pytest, recurra
spec, x = recurra.Spec(recurra.cells.GRU(), 4, 4), np.ones((3, 1, 4), np.float32)
weights = recurra.train.initial_weights(spec)
def falls_back():
    return pytest.warns(RuntimeWarning, match="no memory executable")
with falls_back():
    y = (net := recurra.Net(spec, weights))(x)[0]
"""
WAYS_IN = {
    "numpy": """
with falls_back():
    np.testing.assert_allclose(recurra.train.forward(spec, weights, x)[0], y, atol=1e-6)
with pytest.raises(recurra.CannotRun, match="no memory executable"):
    recurra.Net(spec, weights, backend="cpu")
""",
    "adapters": """
import torch, recurra.cli, recurra.onnx, recurra.torch
layer = recurra.torch.GRU(4, 4)
layer.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
with falls_back(), torch.no_grad():
    np.testing.assert_allclose(layer(torch.from_numpy(x))[0], y, atol=1e-6)
recurra.onnx.save(net, sys.argv[1])
with falls_back():
    assert not recurra.onnx.InferenceSession(sys.argv[1]).explain()[0].taken
import typer.testing
assert "no memory exec" in typer.testing.CliRunner().invoke(recurra.cli.app, "info --json").output
""",
}


@needs_linux
@pytest.mark.parametrize("way", ["numpy", pytest.param("adapters", marks=pytest.mark.slow)])
def test_without_executable_memory_calls_fall_back_with_a_warning(way, tmp_path):
    done = run_python(NO_EXECUTABLE_MEMORY + WAYS_IN[way], str(tmp_path / "net.onnx"))
    if "unsupported" in done.stdout:
        pytest.skip("PR_SET_MDWE needs Linux 6.3")
