"""Every attribute and optional input, in the session and the back end, against two oracles."""

import ml_dtypes
import numpy as np
import onnxruntime
import pytest

from onnx_graphs import Case, assert_agree, ours, stock
from onnx_oracle import FUNCTIONS, USUAL
from recurra.onnx import backend

OPTIONAL = ["B", "sequence_lens", "initial_h", "initial_c", "P", "Y", "Y_c"]
SEEDS = [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 24)) for seed in range(120)]


def random_case(seed):
    """Also whether ONNX Runtime computes it, and by the standard."""
    random, op_type = np.random.default_rng(seed), ["RNN", "GRU", "LSTM"][seed % 3]
    attributes = {"direction": str(random.choice(["forward", "reverse", "bidirectional"]))}
    directions, trusted = 1 + (attributes["direction"] == "bidirectional"), True
    if random.random() < 0.7:
        names = random.choice(list(FUNCTIONS), len(USUAL[op_type]) * directions).tolist()
        attributes["activations"], defaults = names, random.random() < 0.25
        for k, part in enumerate(["alpha", "beta"]):
            count = sum(len(FUNCTIONS[name][1]) > k for name in names)
            if count and not defaults:
                attributes[f"activation_{part}"] = (random.integers(1, 8, count) / 8).tolist()
            # Its defaults are its own, and its RNN reads a value for each direction.
            trusted &= not count or not (defaults or (op_type == "RNN" and count < directions))
    if random.random() < 0.4:
        attributes["clip"] = 0.75
    if op_type != "RNN":
        flag = "linear_before_reset" if op_type == "GRU" else "input_forget"
        attributes[flag] = int(random.integers(2))
    if random.random() < 0.25:
        attributes["layout"], trusted = 1, False
    absent = [name for name in OPTIONAL if random.random() < 0.3]
    return Case(op_type, attributes, absent, opset=int(random.choice([14, 22]))), trusted


@pytest.mark.parametrize("seed", SEEDS)
def test_random_nodes(seed):
    case, trusted = random_case(seed)
    model, feed = case.model(), case.feed(seed=seed)
    expected = case.expected(feed)
    assert_agree(ours(model).run(None, feed), expected)
    assert_agree(backend.run_model(model, feed), expected)
    if trusted:
        assert_agree(stock(model).run(None, feed), expected, 2e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-13), (np.float16, 1e-3)])
@pytest.mark.parametrize("layout", [0, 1])
def test_other_types(dtype, tolerance, layout):
    case = Case("LSTM", {"direction": "bidirectional", "layout": layout}, ["P"], dtype)
    model, feed = case.model(), case.feed()
    for got in ours(model).run(None, feed), backend.run_model(model, feed):
        assert {array.dtype for array in got} == {np.dtype(dtype)}
        assert_agree(got, case.expected(feed), tolerance)


def test_bfloat16():
    case = Case("GRU", dtype=ml_dtypes.bfloat16, opset=22)
    model, feed = case.model(), case.feed()
    got = backend.run_model(model, feed)
    assert got[0].dtype == ml_dtypes.bfloat16
    assert_agree(got, case.expected(feed), 2**-8)

    wrap, bfloat16 = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type, 16
    results = [np.zeros_like(array) for array in got]
    binding = (session := ours(model)).io_binding()
    for name, array in feed.items():
        binding.bind_ortvalue_input(name, wrap(array.view(np.uint16), bfloat16))
    for name, array in zip(case.outputs, results, strict=True):
        binding.bind_ortvalue_output(name, wrap(array.view(np.uint16), bfloat16))
    session.run_with_iobinding(binding)
    assert_agree(results, case.expected(feed), 2**-8)


@pytest.mark.parametrize("threads", [2, 3, 5])
@pytest.mark.parametrize("attributes", [{}, {"direction": "bidirectional", "layout": 1}], ids=str)
def test_results_do_not_depend_on_the_threads(threads, attributes):
    """The sizes reach plans that split units, directions and rows, and rows in several groups."""
    case = Case("LSTM", attributes, ["P"], input_size=32, hidden_size=192)
    one, many = ours(case.model()), ours(case.model(), threads)
    for steps, batch in (1, 1), (9, 1), (7, 5), (3, 31), (2, 230):
        feed = case.feed(steps, batch)
        for lengths in feed["sequence_lens"], np.full(batch, steps, np.int32):
            feed["sequence_lens"] = lengths
            assert_agree(got := many.run(None, feed), one.run(None, feed), 0)
        assert_agree(got, case.expected(feed))
