"""A net leaves its process in order: threads, fork, Ctrl-C, memory and compiles."""

import copy
import logging
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import recurra
from nets import (
    SHIPPED,
    assert_same_bits,
    random_input,
    random_net,
    random_weights,
    run_checked,
)
from platforms import needs_posix
from processes import run_python


def test_a_net_is_immutable(backend):
    spec = recurra.Spec(SHIPPED["lstm"], 11, 11)
    weights = random_weights(spec)
    net = recurra.Net(spec, weights, backend=backend)
    x = random_input(net, 4, 2)
    expected = net(x)
    weights["weight_hh_l0"] *= 2
    with pytest.raises(ValueError, match="read-only"):
        net.weights["weight_hh_l0"][0] = 0
    with pytest.raises(AttributeError):
        net.spec = spec
    net(-x)  # must not write to the arrays of an earlier result
    for same in net, copy.deepcopy(net), pickle.loads(pickle.dumps(net)):
        assert same.spec == spec
        assert_same_bits(same(x), expected)


@pytest.mark.parametrize("direction", ["forward", "bidirectional"])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("lstm", "float32"), ("gru-before", "float32"), ("layernorm-lstm", "float64")],
)
def test_results_do_not_depend_on_the_thread_count(name, dtype, direction, set_threads):
    net = random_net(SHIPPED[name], "cpu", 47, 257, 2, direction=direction, dtype=dtype)
    for steps, batch, ragged in (60, 1, 0), (20, 3, 0), (1, 200, 0), (12, 37, 0), (12, 37, 1):
        x = random_input(net, steps, batch)
        lengths = np.arange(batch) * 5 % (steps + 1) if ragged else None
        set_threads(1)
        expected = run_checked(net, x, lengths=lengths)
        for count in 2, 3, 8:
            set_threads(count)
            assert_same_bits(net(x, lengths=lengths), expected)


def test_one_net_called_from_four_threads(backend, set_threads):
    set_threads(2)
    net = random_net(SHIPPED["lstm"], backend, 47, 257, 2)
    xs = [random_input(net, 3 + k, 1 + 5 * k, seed=k) for k in range(4)]

    def work(x):
        stream = net.stream(x.shape[1])
        return net(x), tuple(stream.step(frame) for frame in x)

    expected = tuple(map(work, xs))
    with ThreadPoolExecutor(4) as pool:
        assert_same_bits(tuple(pool.map(work, xs * 10)), expected * 10)


def test_four_threads_make_the_same_new_net_at_once(backend):
    def work(_):
        net = random_net(SHIPPED["gru"], backend, 13, 9)
        return run_checked(net, random_input(net, 4, 2))

    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(work, range(4))
    assert_same_bits(tuple(others), (first,) * 3)


@needs_posix
def test_a_forked_child_runs_and_compiles(backend):
    code = """
        import os, signal, sys, nets, recurra
        recurra.set_num_threads(2)
        net = nets.random_net(nets.SHIPPED["lstm"], sys.argv[1], 47, 257)
        x = nets.random_input(net, 20, 32)
        expected = net(x)
        if not (child := os.fork()):
            signal.alarm(120)
            nets.assert_same_bits(net(x), expected)
            other = nets.random_net(nets.SHIPPED["rnn"], sys.argv[1], 47, 6)
            nets.run_checked(other, x)
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
        nets.assert_same_bits(net(x), expected)
    """
    run_python(code, backend)


@pytest.mark.parametrize(
    ("steps", "batch", "threads"),
    [(100_000, 1, 1), (100_000, 1, 2), (1000, 100, 2), (1, 30_000, 2)],
)
def test_ctrl_c_stops_a_long_call_midway(steps, batch, threads):
    """The signal comes from a Python thread, which can run only if the GIL is released."""
    code = f"""
        import os, signal, threading, time, numpy as np, nets, pytest, recurra
        signal.signal(signal.SIGINT, signal.default_int_handler)
        recurra.set_num_threads({threads})
        net = nets.random_net(recurra.cells.LSTM(proj_size=512), "cpu", 2048, 2048)
        small = nets.random_input(net, 3, 2)
        expected = net(small)
        x = np.broadcast_to(small[0, 0], ({steps}, {batch}, 2048))
        out = np.zeros(({steps}, {batch}, 512), np.float32)

        def interrupt():
            while not out[0, :, 0].any():
                time.sleep(0.01)
            signal.raise_signal(signal.SIGINT)

        threading.Thread(target=interrupt, daemon=True).start()
        with pytest.raises(KeyboardInterrupt):
            net(x, out=out)
        assert np.count_nonzero(out[..., 0]) < out[..., 0].size / 2
        nets.assert_same_bits(net(small), expected)
    """
    run_python(code)


@needs_posix
@pytest.mark.parametrize(("direction", "buffers"), [("forward", 0), ("bidirectional", 2)])
def test_scratch_does_not_grow_with_steps(direction, buffers):
    code = f"""
        import resource, sys, numpy as np, nets
        def peak():
            unit = 1 if sys.platform == "darwin" else 1024
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
        net = nets.random_net(nets.SHIPPED["lstm"], "cpu", num_layers=3, direction="{direction}")
        x = np.ones((100_000, 8, 11), np.float32)
        out = np.ones((100_000, 8, net.spec.output_size), np.float32)
        net(x[:1000], out=out[:1000])
        before = peak()
        for steps in *range(1, 300), len(x):
            net(x[:steps], out=out[:steps])
        print(peak() - before - {buffers} * out.nbytes)
    """
    assert int(run_python(code).stdout) < 4 << 20


def test_a_new_number_of_steps_never_compiles(caplog, monkeypatch, tmp_path):
    def compiles():
        return sum("compiled" in record.getMessage() for record in caplog.records)

    monkeypatch.setenv("RECURRA_CACHE_DIR", str(tmp_path))
    caplog.set_level(logging.DEBUG, "recurra")
    net = random_net(SHIPPED["gru"], "cpu", 19, 23, 2)
    for batch in 1, 9:
        net(random_input(net, 2, batch))
    assert (first := compiles()) > 0
    for steps in *range(70), 1000, 5000:
        for batch in 1, 9:
            net(random_input(net, steps, batch))
    assert compiles() == first


def test_import_loads_no_extra_and_no_llvm():
    loaded = run_python("import sys, recurra; print(*sys.modules)").stdout.split()
    assert "recurra.net.net" in loaded
    assert not {"torch", "llvmlite.binding", "typer", "rich", "onnx"} & set(loaded)
    assert not {f"recurra.{name}" for name in ("ops", "train", "loading", "export")} & set(loaded)
